"""A test suite of the service, which passes only if `ortboot run` has reached it."""

import service


def test_options():
    assert ["1", str(2**30)] == service.SEEN
