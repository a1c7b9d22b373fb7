"""validate="isolated" and is_available(), which ask a child process."""

import pytest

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
