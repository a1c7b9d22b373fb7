"""The table in support/README.md agrees with the sources, and the helpers fail when they should."""

import re
from pathlib import Path
from types import ModuleType

import pytest
from support.inside import override

SUPPORT = Path(__file__).with_name("support")
NAME = r"(?:FAKE|STUB)_[A-Z0-9_]+"


def test_table_has_each_variable_with_the_files_that_read_it():
    read = {
        (name, path.name)
        for path in (*SUPPORT.glob("*.c"), *SUPPORT.glob("*.py"))
        for name in re.findall(rf'(?:\(|environ\[)"({NAME})"', path.read_text("utf-8"))
    }
    readme = (SUPPORT / "README.md").read_text("utf-8")
    listed = {
        (name, file)
        for name, files in re.findall(rf"^\| `({NAME})` \|(.*?)\|", readme, re.M)
        for file in re.findall("`(.*?)`", files)
    }
    assert read and listed == read


def test_override_refuses_a_name_that_is_gone():
    module = ModuleType("settings")
    module.ROUNDS = 3
    override(module, ROUNDS=1)
    assert module.ROUNDS == 1
    with pytest.raises(AssertionError, match="settings has no TRIES"):
        override(module, TRIES=1)
