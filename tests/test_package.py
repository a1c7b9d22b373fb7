"""Importing the package, and its errors."""

import pickle
import subprocess
import sys

import pytest
from support import machine

from ortboot import _errors


def test_import_does_nothing():
    code = "import sys, ortboot; print(*sorted(m for m in sys.modules if 'ortboot' in m))"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=machine.REPO, text=True)
    assert modules.split() == ["ortboot", "ortboot._errors"]


@pytest.mark.parametrize("code", _errors.CODES)
def test_error_reads_well_and_survives_pickling(code):
    error = _errors.error(code, "What.", "Evidence.", fix=["one", "two"])
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, copy.fix) == (type(error), code, ("one", "two"))
    assert str(copy) == f"[{code}] What.\n  Evidence.\nFix:\n  one\n  two"
    assert isinstance(copy, RuntimeError) and isinstance(copy, ValueError) == (code == "bad-option")
