"""A driver that does not answer. Each of these would outlast the tests' own limit on a command."""

import pytest

SESSION = "ortboot.create_session('model.onnx')"
FOR_EVER = 2_000_000  # milliseconds


@pytest.mark.parametrize("where", ["FAKE_DELAY_MS", "FAKE_CONTEXT_DELAY_MS"])
@pytest.mark.parametrize(
    "env", [{}, {"FAKE_VERSION": 11080, "ORTBOOT_IGNORE": "driver-too-old"}], ids=["early", "late"]
)
def test_hang_becomes_an_error_and_the_cpu_still_works(working, where, env):
    problem, available, providers = working.run(
        f"""
        problem = attempt(lambda: {SESSION})
        os.environ["ORTBOOT_TIMEOUT"] = "2000"  # so that any second wait would show
        tell([problem, ortboot.is_available(), {SESSION[:-1]}, fallback="cpu").get_providers()])
        """,
        ORTBOOT_TIMEOUT=1,
        **{where: FOR_EVER},
        **env,
    )
    assert problem["code"] == "driver-broken" and "has not answered for 1 s" in problem["text"]
    assert (available, providers) == (False, ["CPUExecutionProvider"])


def test_driver_that_comes_back_is_used(working):
    code = f"""
        from ortboot._process import state
        first = attempt(lambda: {SESSION})
        os.environ.update(FAKE_DELAY_MS="0", ORTBOOT_TIMEOUT="100")
        for job in state.current().driver_jobs.jobs: job.wait()
        tell([first["code"], attempt(lambda: {SESSION})])
    """
    assert working.run(code, FAKE_DELAY_MS=8000, ORTBOOT_TIMEOUT=0.1) == ["driver-broken", None]


@pytest.mark.parametrize(
    "then, limit", [("", 2000), (f"{SESSION[:-1]}, validate='isolated', fallback='cpu')", 5)]
)
def test_exit_is_not_held_up(working, then, limit):
    code = f"ortboot.warm_up(); {then}"
    done = working.command(
        working.python, working.script(code), FAKE_DELAY_MS=FOR_EVER, ORTBOOT_TIMEOUT=limit
    )
    assert done.returncode == 0, done.stderr


def test_fork_is_held_up_once_and_its_child_is_told(working):
    assert working.run(
        f"""
        from ortboot._process import state
        state.FORK_PATIENCE = 0.5
        ortboot.warm_up()
        for _ in range(2):
            if not os.fork():
                tell([attempt(lambda: {SESSION})["code"], ortboot.is_available()])
                os._exit(0)
            assert os.wait()[1] == 0
            state.FORK_PATIENCE = 2000
        """,
        FAKE_DELAY_MS=FOR_EVER,
        ORTBOOT_TIMEOUT=2000,
    ) == ["forked", False]


@pytest.mark.parametrize("limit, code", [(" 30 ", None), ("1e3", None), ("0", "bad-option")])
def test_limit_as_people_type_it(working, limit, code):
    problem = working.run(f"tell(attempt(lambda: {SESSION}))", ORTBOOT_TIMEOUT=limit)
    assert (problem and problem["code"]) == code
