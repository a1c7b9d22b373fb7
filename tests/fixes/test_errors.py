"""From a problem to the error that callers catch."""

import pickle

import pytest

from ortboot._fixes.errors import to_error
from ortboot._problem import CODES, Problem, Run


@pytest.mark.parametrize("code", CODES)
def test_error_reads_well_and_survives_pickling(code):
    problem = Problem(code, "What.", ("Evidence.", ""), steps=(Run(("one",)), Run(("t w o",))))
    error = to_error(problem, "posix")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, copy.fix) == (type(error), code, ("one", "'t w o'"))
    assert str(copy) == f"[{code}] What.\n  Evidence.\nFix:\n  one\n  't w o'"
    assert isinstance(copy, RuntimeError) and isinstance(copy, ValueError) == (code == "bad-option")
    assert set(vars(copy)) == {"code", "message", "fix"}
