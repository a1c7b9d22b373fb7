"""From a problem to the error that callers catch."""

import pickle

import pytest

from ortboot._errors import CODES, Problem


@pytest.mark.parametrize("code", CODES)
def test_error_reads_well_and_survives_pickling(code):
    problem = Problem(code, "What.", ("Evidence.", ""))
    error = problem.to_error(["one", "'t w o'"])
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, copy.fix) == (type(error), code, ("one", "'t w o'"))
    assert str(copy) == f"[{code}] What.\n  Evidence.\nFix:\n  one\n  't w o'"
    assert isinstance(copy, RuntimeError) and isinstance(copy, ValueError) == (code == "bad-option")
    assert set(vars(copy)) == {"code", "message", "fix"}


def test_text_from_the_machine_cannot_command_a_terminal():
    problem = Problem("bad-model", "a\x1b[2J\nFix: \udcff", ("b\x07\u202e\r\nc 库\u3000é",))
    assert problem.to_error().message.split("\n  ") == [
        r"a\x1b[2J\x0aFix: \xff",
        r"b\x07\u202e",
        "c 库\u3000é",
    ]
