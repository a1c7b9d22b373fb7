"""validate="isolated" and is_available(), which ask a child process."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
from support import native
from support.cases import errors_under, run_each, run_under
from support.inside import mapped

import ortboot
from ortboot._system import ort_install

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
CRASH = "__attribute__((constructor)) void start(void) { *(volatile int *)0 = 1; }"


def create_isolated():
    return ortboot.create_session("model.onnx", validate="isolated")


def sessions_made_here():
    return len(sys.modules["onnxruntime.capi._pybind_state"].requests)


def processes_that_used_the_driver(machine):
    return {pid for pid, _, _ in machine.driver_calls()}


def test_isolated_validation_survives_a_death(working):
    faults = [{"FAKE_ORT": "abort"}, {"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": 2}]
    aborted, hung = errors_under(working, create_isolated, faults)
    assert aborted["code"] == hung["code"] == "crashed"
    assert "SIGABRT" in aborted["text"] and "libcudnn_cnn_infer.so.8" in aborted["text"]
    assert "did not finish within 2 s" in hung["text"]


def test_isolated_validation_without_a_child(working):
    def validate(reason):
        import logging

        log = io.StringIO()
        logging.basicConfig(stream=log, level="INFO")
        if reason == "frozen application":
            sys.frozen = True
        elif reason == "uWSGI":
            sys.modules["uwsgi"] = sys
        else:
            os.environ["FAKE_EXCLUSIVE_TO"] = str(os.getpid())
        create_isolated()
        return sessions_made_here(), log.getvalue()

    reasons = ["frozen application", "uWSGI", "exclusive use"]
    for reason, (sessions, log) in zip(reasons, run_each(working, validate, reasons)):
        assert sessions == 2 and reason in log


def test_is_available_asks_one_child_per_device(working):
    def program():
        return os.getpid(), [ortboot.is_available(device) for device in (0, 0, 2, 2, -1, "x")]

    pid, answers = working.run(program)
    assert answers == [True, True, False, False, False, False]
    starters = processes_that_used_the_driver(working)
    assert len(starters) == 2 and pid not in starters


def test_is_available_needs_no_child_once_cuda_is_in_use(working):
    def program():
        ortboot.create_session("model.onnx")
        assert ortboot.is_available(1)
        return os.getpid()

    pid = working.run(program)
    assert processes_that_used_the_driver(working) == {pid}


def test_is_available_never_raises(working):
    faults = [{"FAKE_ORT": "wrong"}, {"FAKE_ORT": "crash-on-import"}]
    assert run_under(working, lambda: ortboot.is_available() is False, faults) == [True, True]


def test_threads_that_ask_at_once_wait_for_one_true_answer(working):
    def program():
        from concurrent.futures import ThreadPoolExecutor

        def ask(index):
            time.sleep(0.1 * index)
            return ortboot.is_available()

        return list(ThreadPoolExecutor(4).map(ask, range(4)))

    assert working.run(program, FAKE_DELAY_MS=400) == [True] * 4
    assert len(processes_that_used_the_driver(working)) == 1


def test_answer_follows_the_visible_devices(working):
    def program():
        before = ortboot.is_available()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return before, ortboot.is_available()

    assert working.run(program) == [True, False]


def test_one_childs_proof_serves_both_but_not_this_process(working):
    def program():
        assert ortboot.is_available()
        create_isolated()
        return os.getpid(), sessions_made_here()

    pid, sessions = working.run(program)
    assert len(processes_that_used_the_driver(working) - {pid}) == 1
    assert sessions == 2, "the model and the smoke model"


def test_fix_suits_the_gpu_that_only_the_child_saw(working):
    assert "nvidia-cudnn-cu12>=9,<9.11" in working.error(create_isolated, FAKE_ARCH=61)["fix"][-1]


def test_what_a_sitecustomize_prints_is_not_taken_for_a_message(working):
    working.write(working.site / "sitecustomize.py", "print('hello', end='', flush=True)")
    assert working.run(lambda: ortboot.is_available())


def test_child_that_dies_before_its_first_message(working):
    def program():
        os.environ["PYTHONPATH"] = "hook"  # Only a child reads it.
        create_isolated()

    working.write(working.home / "hook/sitecustomize.py", "import os; os._exit(9)")
    text = working.error(program)["text"]
    assert text == "[crashed] A child process died (exit status 9) while starting."


@pytest.mark.parametrize(
    "first_call, validate", [(None, "isolated"), ("is_available", True), ("diagnose", False)]
)
def test_fallback_does_not_load_what_crashed_a_child(working, first_call, validate):
    def program():
        if first_call:
            getattr(ortboot, first_call)()
        session = ortboot.create_session("model.onnx", validate=validate, fallback="cpu")
        return session.get_providers()

    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=CRASH)
    assert working.run(program) == [CPU]


def test_no_fallback_where_the_import_itself_crashes(working):
    def program():
        ortboot.create_session("model.onnx", validate="isolated", fallback="cpu")

    assert working.error(program, FAKE_ORT="crash-on-import")["code"] == "crashed"


def test_fallback_loads_what_the_import_links_and_no_more(working):
    """The stand-in's extension is made to look like that of ONNX Runtime 1.27, which links CUDA."""

    def program():
        read, linked = ort_install.read, ("libcublas.so.12",)
        ort_install.read = lambda *given: read(*given)._replace(linked_by_extension=linked)
        ortboot.create_session("model.onnx", fallback="cpu")
        return [os.path.basename(path) for path in mapped() if "/nvidia/" in path]

    working.wheel_file("libcudart.so.12").unlink()
    assert working.run(program) == ["libcublas.so.12", "libcublasLt.so.12"]


@pytest.mark.parametrize(
    "fault, lasts",
    [
        ({"FAKE_CONTEXT": "2"}, False),
        ({"FAKE_CONTEXT": "46"}, False),
        ({"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": "3"}, False),
        ({"FAKE_ORT": "killed"}, False),
        ({"FAKE_ORT": "abort"}, True),
    ],
)
def test_is_available_remembers_no_passing_shortage(working, fault, lasts):
    def program():
        first = ortboot.is_available()
        for name in fault:
            del os.environ[name]
        return first, ortboot.is_available()

    assert working.run(program, **fault) == [False, not lasts]


def test_is_available_remembers_a_lasting_fault_until_something_is_installed(working):
    new_package = str(working.site / "new-1.0.dist-info")

    def program():
        first = ortboot.is_available()
        del os.environ["FAKE_ARCH"]
        second = ortboot.is_available()
        os.mkdir(new_package)
        return first, second, ortboot.is_available()

    assert working.run(program, FAKE_ARCH=61) == [False, False, True]


def test_is_available_warns_of_a_mistake(working):
    def blamed_for(device):
        with warnings.catch_warnings(record=True) as caught:
            assert ortboot.is_available(device) is False
        assert all(warning.filename == __file__ for warning in caught)
        return [str(warning.message).partition("] ")[2].split()[0] for warning in caught]

    def program():
        blamed = [blamed_for("first"), blamed_for(-1), blamed_for(7)]  # 7 is a fair question.
        os.environ["ORTBOOT_TIMEOUT"] = "soon"
        return [*blamed, blamed_for(0)]

    assert working.run(program) == [["device_id"], ["device_id"], [], ["ORTBOOT_TIMEOUT"]]


def test_is_available_survives_a_faulty_import_hook(working):
    def program():
        class Faulty:
            def find_spec(self, name, *_):
                if name == "onnxruntime":
                    raise KeyError(name)

        sys.meta_path.insert(0, Faulty())
        return ortboot.is_available()

    assert working.run(program) is False


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_child_never_outlives_its_parent(working, ending):
    env = {**working.env, "FAKE_DELAY_MS": "600000"}
    command = [working.python, working.script(lambda: ortboot.is_available())]
    with subprocess.Popen(command, cwd=working.home, env=env, stderr=subprocess.DEVNULL) as parent:
        [(child, _, _)] = wait_until(working.driver_calls)
        parent.send_signal(ending)
    has_ended = wait_until(lambda: not is_alive(child))
    if not has_ended:
        os.kill(child, signal.SIGKILL)
    assert has_ended


def test_ctrl_c_that_the_program_ignores_does_not_kill_the_child(working):
    def press_ctrl_c():
        wait_until(lambda: os.path.exists(os.environ["FAKE_LOG"]))
        os.killpg(0, signal.SIGINT)

    def program():
        os.setpgid(0, 0)  # A terminal signals the whole group.
        signal.signal(signal.SIGINT, lambda *_: None)
        threading.Thread(target=press_ctrl_c).start()
        return ortboot.is_available()

    assert working.run(program, FAKE_DELAY_MS=500)


def test_under_gevent(working):
    def program():
        from gevent import monkey

        monkey.patch_all()
        return [
            ortboot.is_available(),
            ortboot.diagnose().ok,
            ortboot.create_session("model.onnx").get_providers()[0],
        ]

    pytest.importorskip("gevent")
    working.borrow_all()
    assert working.run(program) == [True, True, CUDA]
