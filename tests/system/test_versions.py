"""Combining version specifiers, compared with trying every version."""

import functools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ortboot._system.packages import allows, intersect, overlap

# This has a version below, between and above any that the specifiers can name.
EVERY_VERSION = [
    Version(f"{major}.{minor}.{micro}{more}")
    for major in (0, 1, 2, 3, 9, 10)
    for minor in range(4)
    for micro in range(4)
    for more in ("", ".1")
]


def numbers(fewest, most):
    parts = st.tuples(st.sampled_from("129"), st.sampled_from("012"), st.sampled_from("012"))
    return st.builds(lambda each, count: ".".join(each[:count]), parts, st.integers(fewest, most))


CLAUSES = st.one_of(
    st.builds("{}{}".format, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), numbers(1, 3)),
    st.builds("{}{}.*".format, st.sampled_from(["==", "!="]), numbers(1, 3)),
    st.builds("~={}".format, numbers(2, 3)),
)
SPECIFIERS = st.lists(st.lists(CLAUSES, max_size=2).map(",".join), min_size=1, max_size=2)


@functools.lru_cache(maxsize=None)
def allowed_by(*specifiers):
    return set(SpecifierSet(",".join(specifiers)).filter(EVERY_VERSION))


@settings(deadline=None, derandomize=True)
@given(SPECIFIERS)
@example([">=1.1.1,!=1.1.1.*", "<1.2"])
@example(["==9.*", "!=9.0.*"])
def test_overlap_finds_any_common_version(specifiers):
    assert overlap(*specifiers) == bool(allowed_by(*specifiers))


@settings(deadline=None, derandomize=True, max_examples=50)
@given(SPECIFIERS)
@example([">=1.1,<2", "~=1.1.1"])
@example([">=9.1,<10", "==9.1.*"])
def test_intersection_allows_what_all_allow(specifiers):
    assert allowed_by(intersect(*specifiers)) == allowed_by(*specifiers)


def test_intersection_has_no_clause_that_adds_nothing():
    assert intersect(">=1.19, <1.27", "", ">=1.17,!=1.24.0,<2") == ">=1.19,<1.27,!=1.24.0"


@pytest.mark.parametrize(
    "version, is_allowed", [("1.2rc1", True), ("1.2+ortboot", True), ("", False), ("new", False)]
)
def test_any_real_version_can_be_allowed(version, is_allowed):
    assert allows(">=1", version) == is_allowed
