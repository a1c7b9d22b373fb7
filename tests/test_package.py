"""What each entry point imports, as start-up time is mostly that; and from where."""

import shutil
import subprocess
import sys

from support import machine

PRELOAD_IMPORTS = """
_errors _version _log _problem _text
_api _api.explain _api.preload
_binary _binary.elf _binary.file
_cuda _cuda.loader _cuda.loader.linux _cuda.loading
_facts _facts.libraries _facts.locations _facts.releases
_machine _machine.host _machine.ld_cache _machine.limits _machine.loader_path
_machine.modules _machine.ort_install
_plan _plan.candidates _plan.cudnn _plan.needs _plan.ort_problems
_plan.resolution _plan.resolver _plan.search
_process _process.gate _process.interrupts _process.jobs _process.libraries _process.state
"""
OURS = "tell([name[len('ortboot.'):] for name in sys.modules if name.startswith('ortboot.')])"


def test_import_does_nothing():
    code = "import sys, ortboot; print(*sorted(m for m in sys.modules if 'ortboot' in m))"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=machine.REPO, text=True)
    assert modules.split() == ["ortboot", "ortboot._errors", "ortboot._version"]


def test_what_preload_imports(working):
    assert sorted(working.run(f"ortboot.preload(); {OURS}")) == sorted(PRELOAD_IMPORTS.split())


def test_preload_imports_nothing_slow(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # which imports most of them
    slow = {"dataclasses", "inspect", "logging", "subprocess", "importlib.metadata", "packaging"}
    assert not slow & set(working.run("ortboot.preload(); tell(list(sys.modules))"))


def test_a_session_imports_no_commands_advice_or_child_processes(working):
    modules = working.run(f"ortboot.create_session('model.onnx'); {OURS}")
    unwanted = ("_cli", "_hooks", "_doctor", "_fixes", "_machine.packages", "_process.child")
    assert "_process.checks" in modules
    assert [name for name in modules if name.startswith(unwanted)] == []


def test_imported_from_a_zip(working):
    archive = shutil.make_archive(str(working.home / "app"), "zip", machine.REPO, "ortboot")
    working.without_ortboot()
    code = """
        ortboot.require_gpu(ortboot.create_session("model.onnx", validate="isolated"))
        tell([ortboot.__file__, ortboot.diagnose("model.onnx").ok])
    """
    assert working.run(code, PYTHONPATH=archive) == [f"{archive}/ortboot/__init__.py", True]
