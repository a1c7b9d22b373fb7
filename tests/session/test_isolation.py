"""validate="isolated" and is_available(), which ask a child process."""

import os
import signal
import subprocess
import time

import pytest
from support import native

SESSION = "ortboot.create_session('model.onnx')"
REQUESTS = "sys.modules['onnxruntime.capi._pybind_state'].requests"


@pytest.mark.parametrize(
    "env, words",
    [
        ({"FAKE_ORT": "abort"}, ["SIGABRT", "libcudnn_cnn_infer.so.8"]),
        ({"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": 2}, ["did not finish within 2 s"]),
    ],
)
def test_isolated_validation_survives_a_death(working, env, words):
    problem = working.error("ortboot.create_session('model.onnx', validate='isolated')", **env)
    assert problem["code"] == "crashed" and all(word in problem["text"] for word in words)


@pytest.mark.parametrize(
    "before, reason",
    [
        ("sys.frozen = True", "frozen application"),
        ("sys.modules['uwsgi'] = sys", "uWSGI"),
        ("os.environ['FAKE_EXCLUSIVE_TO'] = str(os.getpid())", "exclusive use"),
    ],
)
def test_isolated_validation_without_a_child(working, before, reason):
    script = working.script(f"""
        import logging
        logging.basicConfig(level="INFO")
        {before}
        ortboot.create_session("model.onnx", validate="isolated")
        tell(len({REQUESTS}))
    """)
    done = working.command(working.python, script)
    assert "TOLD 2" in done.stdout and reason in done.stderr


def test_is_available_asks_one_child_per_device(working):
    pid, answers = working.run(
        "tell([os.getpid(), [ortboot.is_available(n) for n in (0, 0, 2, 2, -1, 'x')]])"
    )
    assert answers == [True, True, False, False, False, False]
    starters = {who for who, _, _ in working.driver_calls()}
    assert len(starters) == 2 and pid not in starters


def test_is_available_needs_no_child_once_cuda_is_in_use(working):
    pid = working.run(f"{SESSION}; assert ortboot.is_available(1); tell(os.getpid())")
    assert {who for who, _, _ in working.driver_calls()} == {pid}


@pytest.mark.parametrize("fault", ["abort", "wrong", "crash-on-import"])
def test_is_available_never_raises(working, fault):
    assert working.run("tell(ortboot.is_available())", FAKE_ORT=fault) is False


def test_threads_that_ask_at_once_wait_for_one_true_answer(working):
    code = """
        import time
        from concurrent.futures import ThreadPoolExecutor
        def ask(index):
            time.sleep(0.1 * index)
            return ortboot.is_available()
        tell(list(ThreadPoolExecutor(4).map(ask, range(4))))
    """
    assert working.run(code, FAKE_DELAY_MS=400) == [True] * 4
    assert len({who for who, _, _ in working.driver_calls()}) == 1


def test_answer_follows_the_visible_devices(working):
    assert working.run("""
        answers = [ortboot.is_available()]
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        tell([*answers, ortboot.is_available()])
    """) == [True, False]


def test_one_childs_proof_serves_both_but_not_this_process(working):
    pid, sessions = working.run(f"""
        assert ortboot.is_available()
        ortboot.create_session("model.onnx", validate="isolated")
        tell([os.getpid(), len({REQUESTS})])
    """)
    assert len({who for who, _, _ in working.driver_calls()} - {pid}) == 1
    assert sessions == 2, "the model and the smoke model"


def test_fix_suits_the_gpu_that_only_the_child_saw(working):
    problem = working.error(
        "ortboot.create_session('model.onnx', validate='isolated')", FAKE_ARCH=61
    )
    assert "nvidia-cudnn-cu12>=9,<9.11" in problem["fix"][-1]


def test_what_a_sitecustomize_prints_is_not_taken_for_a_message(working):
    working.write(working.site / "sitecustomize.py", "print('hello', end='', flush=True)")
    assert working.run("tell(ortboot.is_available())")


def test_child_that_dies_before_its_first_message(working):
    hook = "import os, sys\nif sys.argv[0] == '-c': os._exit(9)"
    working.write(working.site / "sitecustomize.py", hook)
    problem = working.error("ortboot.create_session('model.onnx', validate='isolated')")
    assert problem["text"] == "[crashed] A child process died (exit status 9) while starting."


CRASH = "__attribute__((constructor)) void start(void) { *(volatile int *)0 = 1; }"


@pytest.mark.parametrize(
    "before, validate",
    [("", "isolated"), ("ortboot.is_available()", True), ("ortboot.diagnose()", False)],
)
def test_fallback_does_not_load_what_crashed_a_child(working, before, validate):
    native.library(working.wheel_file("libcurand.so.10").parent, "libcurand.so.10", source=CRASH)
    assert working.run(f"""
        {before}
        session = ortboot.create_session("model.onnx", validate={validate!r}, fallback="cpu")
        tell(session.get_providers())
    """) == ["CPUExecutionProvider"]


def test_no_fallback_where_the_import_itself_crashes(working):
    call = "ortboot.create_session('model.onnx', validate='isolated', fallback='cpu')"
    assert working.error(call, FAKE_ORT="crash-on-import")["code"] == "crashed"


def test_fallback_loads_what_the_import_links_and_no_more(working):
    """The stand-in's files say what those of 1.27 do."""
    names = working.run("""
        from ortboot._system import ort_install
        read = ort_install.read
        linked = ("libcublas.so.12",)
        ort_install.read = lambda *given: read(*given)._replace(linked_by_extension=linked)
        os.remove(ortboot.resolve().libraries[0].path)
        ortboot.create_session("model.onnx", fallback="cpu")
        tell([os.path.basename(path) for path in mapped() if "/nvidia/" in path])
    """)
    assert names == ["libcublas.so.12", "libcublasLt.so.12"]


@pytest.mark.parametrize(
    "fault, lasts",
    [
        ({"FAKE_CONTEXT": "2"}, False),
        ({"FAKE_CONTEXT": "46"}, False),
        ({"FAKE_ORT": "hang", "ORTBOOT_TIMEOUT": "3"}, False),
        ({"FAKE_ORT": "killed"}, False),
        ({"FAKE_ORT": "abort"}, True),
        ({"FAKE_ARCH": "61"}, True),
    ],
)
def test_is_available_remembers_no_passing_shortage(working, fault, lasts):
    assert working.run(f"""
        os.environ.update({fault})
        first = ortboot.is_available()
        for name in {fault}: del os.environ[name]
        tell([first, ortboot.is_available()])
    """) == [False, not lasts]


def test_is_available_asks_again_once_something_has_been_installed(working):
    code = f"""
        first = ortboot.is_available()
        del os.environ["FAKE_ARCH"]
        os.mkdir({str(working.site / "new-1.0.dist-info")!r})
        tell([first, ortboot.is_available()])
    """
    assert working.run(code, FAKE_ARCH=61) == [False, True]


@pytest.mark.parametrize(
    "argument, env, words",
    [
        ("'first'", {}, ["device_id"]),
        ("-1", {}, ["device_id"]),
        ("0", {"ORTBOOT_TIMEOUT": "soon"}, ["ORTBOOT_TIMEOUT"]),
        ("7", {}, []),  # a fair question
    ],
)
def test_is_available_warns_of_a_mistake(working, argument, env, words):
    code = f"""
        with warnings.catch_warnings(record=True) as caught:
            assert ortboot.is_available({argument}) is False
        assert all(warning.filename == __file__ for warning in caught)
        tell([str(warning.message).partition("] ")[2].split()[0] for warning in caught])
    """
    assert working.run(code, **env) == words


def test_is_available_survives_a_faulty_import_hook(working):
    assert working.run("""
        class Faulty:
            def find_spec(self, name, *_):
                if name == "onnxruntime": raise KeyError(name)
        sys.meta_path.insert(0, Faulty())
        tell(ortboot.is_available() is False)
    """)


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
    command = [working.python, working.script("ortboot.is_available()")]
    with subprocess.Popen(command, cwd=working.home, env=env, stderr=subprocess.DEVNULL) as parent:
        [(child, _, _)] = wait_until(working.driver_calls)
        parent.send_signal(ending)
    has_ended = wait_until(lambda: not is_alive(child))
    if not has_ended:
        os.kill(child, signal.SIGKILL)
    assert has_ended


def test_ctrl_c_that_the_program_ignores_does_not_kill_the_child(working):
    code = """
        import signal, threading, time
        os.setpgid(0, 0)  # a terminal signals the whole group
        signal.signal(signal.SIGINT, lambda *_: None)
        def press():
            while not os.path.exists(os.environ["FAKE_LOG"]): time.sleep(0.01)
            os.killpg(0, signal.SIGINT)
        threading.Thread(target=press).start()
        tell(ortboot.is_available())
    """
    assert working.run(code, FAKE_DELAY_MS=500)


def test_under_gevent(working):
    pytest.importorskip("gevent")
    working.borrow_all()
    assert working.run(f"""
        from gevent import monkey
        monkey.patch_all()
        tell([ortboot.is_available(), ortboot.diagnose().ok, {SESSION}.get_providers()[0]])
    """) == [True, True, "CUDAExecutionProvider"]
