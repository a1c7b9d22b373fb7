"""What each entry point imports and starts, as start-up time is mostly that."""

import shutil
import subprocess
import sys
import threading

from support import machine

import ortboot

PRELOAD_IMPORTS = """
_api _errors _explain _version
_binary _binary.elf _binary.file
_data _data.libraries _data.providers _data.releases
_libraries _libraries.candidates _libraries.cudnn _libraries.load _libraries.needs
_libraries.ort_problems _libraries.plan _libraries.resolver _libraries.search
_system _system.host _system.limits _system.loader _system.loader_path _system.modules
_system.ort_install _system.signals
"""
SLOW = {
    "dataclasses",
    "inspect",
    "logging",
    "subprocess",
    "importlib.metadata",
    "packaging",
}


def modules_and_threads_of(call):
    """Return ortboot's modules after a call, all the others, and the threads that it started."""
    started, start = [], threading.Thread.start
    threading.Thread.start = lambda thread: started.append(thread.name) or start(thread)
    call()
    own = [name[len("ortboot.") :] for name in sys.modules if name.startswith("ortboot.")]
    return sorted(own), list(sys.modules), started


def test_import_does_nothing():
    code = "import sys, ortboot; print(*sorted(m for m in sys.modules if 'ortboot' in m))"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=machine.REPO, text=True)
    assert modules.split() == ["ortboot", "ortboot._errors", "ortboot._version"]


def test_preload_imports_little_and_starts_no_thread(working):
    (working.site / "coverage.pth").unlink(missing_ok=True)  # That imports modules of its own.
    own, others, threads = working.run(lambda: modules_and_threads_of(ortboot.preload))
    assert own == sorted(PRELOAD_IMPORTS.split())
    assert not SLOW.intersection(others) and threads == []


def test_session_imports_no_commands_advice_or_child_processes(working):
    def program():
        return modules_and_threads_of(lambda: ortboot.create_session("model.onnx"))

    own, _, threads = working.run(program)
    unwanted = ("_cli", "_run", "_tune", "_doctor", "_advice", "_fix")
    unwanted += ("_system.packages", "_system.child")
    unwanted += ("_inference.tensors", "_inference.graph", "_gpu.streams")
    assert "_session.create" in own and [name for name in own if name.startswith(unwanted)] == []
    assert threads == [
        "ortboot driver",
        "ortboot libraries",
        "ortboot first use of libcublas.so.12",
        "ortboot first use of libcudnn.so.9",
        "ortboot smoke model",
    ]


def test_imported_from_a_zip(working):
    def program():
        ortboot.require_gpu(ortboot.create_session("model.onnx", validate="isolated"))
        return ortboot.__file__, ortboot.diagnose("model.onnx").ok

    archive = shutil.make_archive(str(working.home / "app"), "zip", machine.REPO, "ortboot")
    working.without_ortboot()
    assert working.run(program, PYTHONPATH=archive) == [f"{archive}/ortboot/__init__.py", True]
