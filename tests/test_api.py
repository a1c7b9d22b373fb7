"""The contract: names, signatures, codes. A change here breaks someone's program."""

import inspect
import pickle
import subprocess
import sys

import pytest
from support import machine

import ortboot
from ortboot import _errors

SIGNATURES = {
    "preload": "(*, search_paths=(), cudnn=True, tensorrt=False, strict=True)",
    "resolve": "(*, search_paths=(), cudnn=True, tensorrt=False)",
    "create_session": "(model, device_id=None, *, provider_options=None, providers=None, "
    "sess_options=None, fallback=None, validate=True, tensorrt=False, search_paths=())",
    "provider_options": "(device_id=0, **options)",
    "providers": "(device_id=0, **options)",
    "require_gpu": "(session, device_id=None)",
    "is_available": "(device_id=0)",
    "warm_up": "(device_id=0)",
    "patch": "(device_id=None, *, override_cpu=False)",
    "unpatch": "()",
    "diagnose": "(model=None, device_id=0)",
}


def test_public_names():
    expected = {*SIGNATURES, "OrtbootError", "FallbackWarning", "Plan", "Report"}
    assert set(ortboot.__all__) == expected and all(getattr(ortboot, name) for name in expected)
    assert {name for name in dir(ortboot) if name[0] != "_"} == expected
    assert ortboot.Plan._fields == ("libraries", "rejected", "notes", "problems")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(ortboot, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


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
