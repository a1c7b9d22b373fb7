"""The small parts of a fix: secrets, remembered targets, undoing a write, and signals."""

import signal

import pytest
from support import described

from ortboot._errors import Failure
from ortboot._fix import report, undo, verdict
from ortboot._fix.files.manifest import Manifest
from ortboot._fix.plan import Plan, Refusal, Write
from ortboot._fix.report import redact
from ortboot._gpu import names


@pytest.mark.parametrize(
    "template",
    [
        "--index-url https://{}@host/simple",
        "a @ git+https://{}@host/a.git@v1",
        "https://host/a.whl?x=1&access_token={}&y=2#sha256=ab",
        "https://host/a.whl?X-Amz-Signature={}",
        "https://conda.anaconda.org/t/{}/channel",
        'password = "{}"',
        "HF_TOKEN={} next",
        '{{"api-key": "{}"}}',
    ],
)
@pytest.mark.parametrize("secret", ["s3cr-et", "123456"])
def test_secret_is_hidden(template, secret):
    assert redact(template.format(secret)) == template.format("****")


@pytest.mark.parametrize("login", ["me:pw", "me@corp.com:p%40w", "me:p@w"])
def test_whole_login_of_a_url_is_hidden(login):
    assert redact(f'url = "https://{login}@host/simple"') == 'url = "https://****@host/simple"'


@pytest.mark.parametrize(
    "text",
    [
        "a @ git+ssh://git@host/a.git",
        "a @ git+https://host/a.git@v1",
        "tiktoken==0.7",
        'tiktoken = "^0.7"',
        'secret = ">=1.0"',
        'token = { version = "1" }',
        "onnxruntime-gpu>=1.19,<1.27; sys_platform == 'linux'",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


def test_json_has_no_content_for_a_file_with_a_secret():
    secret = "-i https://me:pw@host\n"
    writes = [Write("a", each) for each in (b"six", secret.encode(), secret.encode("utf-16"))]
    steps = report.plan_json(Plan(tuple(writes)), ())["steps"]
    assert [step["base64"] for step in steps] == ["c2l4", None, None]


def machine(gpu, driver):
    return gpu and names.read_gpu(gpu), driver and names.read_driver(driver)


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize(
    "content",
    [
        '[tool.ortboot]\ntargets = [{ gpu = "T4", driver = "535" }]',
        '[[tool.ortboot.targets]]\ngpu = "T4"\ndriver = 535',
        '[tool]\nortboot.targets = [{ gpu = "T4", driver = "535" }]',
        'tool = { ortboot = { targets = [{ gpu = "T4", driver = "535" }] } }',
    ],
)
def test_targets_are_found_above_the_environment_however_they_are_spelt(pyproject, content):
    pyproject.write_text(content)
    (pyproject.parent / "a").mkdir()
    (pyproject.parent / "a" / "pyproject.toml").write_text("[tool.ortboot]\n")
    found = verdict.find_targets(str(pyproject.parent / "a" / ".venv"))
    assert found == (str(pyproject), (machine("T4", "535"),))


def test_broken_manifest_that_names_no_targets_is_not_read(pyproject):
    pyproject.write_text("[project\n")
    assert verdict.find_targets(str(pyproject.parent / ".venv")) == ("", ())


@pytest.mark.parametrize(
    "table, words",
    [
        ("targets = [", "cannot be parsed"),
        ("target = []", "tool.ortboot.target is not a key"),
        ('targets = "T4"', "tool.ortboot.targets is not an array"),
        ('targets = ["T4"]', "tool.ortboot.targets[0] must be a table"),
        ('targets = [{ gpu = "T4" }, {}]', "tool.ortboot.targets[1] must be a table"),
        ('targets = [{ card = "T4" }]', "tool.ortboot.targets[0].card is not a key"),
        ('targets = [{ gpu = "RTX 4099" }]', "tool.ortboot.targets[0].gpu: "),
        ("targets = [{ driver = true }]", "tool.ortboot.targets[0].driver: "),
    ],
)
def test_malformed_targets_are_refused_with_the_key(pyproject, table, words):
    pyproject.write_text(f"[tool.ortboot]\n{table}\n")
    with pytest.raises(Failure) as caught:
        verdict.find_targets(str(pyproject.parent / ".venv"))
    problem = caught.value.problem
    assert problem.code == "bad-option"
    assert str(pyproject) in problem.message and words in problem.message


def test_remembered_targets_are_read_back_and_written_once(pyproject):
    machines = (machine("T4", "535.104.05"), machine("8.6", None), machine(None, "580"))
    pyproject.write_text("[project]  # ours\n")
    manifest = Manifest(str(pyproject))
    assert not verdict.remember_targets(manifest, ()) and verdict.remember_targets(
        manifest, machines
    )
    undo.write(*manifest.writes())
    again = Manifest(str(pyproject))
    assert verdict.read_targets(again) == machines and again.text.startswith("[project]  # ours\n")
    assert not verdict.remember_targets(again, machines) and again.writes() == []


BEFORE, FIXED = b"a\nb\nc\nd\n", b"a\nB\nours\nc\nd\n"


@pytest.fixture
def installation(tmp_path):
    return described.installation()._replace(prefix=str(tmp_path))


@pytest.mark.parametrize(
    "saved, expected",
    [
        (FIXED, BEFORE),
        (BEFORE, BEFORE),
        (FIXED + b"theirs\n", BEFORE + b"theirs\n"),
        (b"theirs\n" + FIXED[:-2], b"theirs\na\nb\nc\n"),
        (BEFORE + b"theirs\n", BEFORE + b"theirs\n"),  # Their editor never saw the fix.
        (FIXED.replace(b"ours", b"theirs"), None),
    ],
)
def test_edit_made_meanwhile_is_merged_or_else_left(pyproject, installation, saved, expected):
    pyproject.write_bytes(BEFORE)
    step = Write(str(pyproject), FIXED, BEFORE)
    undo.prepare(Plan((step,)), installation)
    undo.write(step)
    pyproject.write_bytes(saved)
    for _ in range(2):  # An undo that was cut short is repeated.
        assert undo.roll_back(installation) == ([] if expected else [str(pyproject)])
        assert pyproject.read_bytes() == (expected or saved)


@pytest.mark.parametrize("before", [None, b""])
def test_new_file_goes_and_an_empty_one_stays(tmp_path, installation, before):
    path = tmp_path / "file"
    if before is not None:
        path.touch()
    step = Write(str(path), FIXED, before)
    undo.prepare(Plan((step,)), installation)
    undo.write(step)
    assert undo.roll_back(installation) == []
    assert (path.read_bytes() if path.exists() else None) == before


def test_removed_file_comes_back_with_its_folder(tmp_path, installation):
    path = tmp_path / "wheels" / "file"
    step = Write(str(path), None, BEFORE)
    undo.write(Write(str(path), BEFORE))
    undo.prepare(Plan((step,)), installation)
    undo.write(step)
    assert not path.parent.exists()
    assert undo.roll_back(installation) == [] and path.read_bytes() == BEFORE


def test_file_that_was_edited_since_the_plan_is_not_overwritten(pyproject, installation):
    pyproject.write_bytes(BEFORE + b"theirs\n")
    step = Write(str(pyproject), FIXED, BEFORE)
    with pytest.raises(Refusal, match="has changed since the plan was made"):
        undo.prepare(Plan((step,)), installation)
    with pytest.raises(Refusal, match="has changed since the plan was made"):
        undo.write(step)
    assert pyproject.read_bytes() == BEFORE + b"theirs\n" and not undo.is_pending(installation)


def test_write_keeps_a_link_and_the_mode(tmp_path, pyproject):
    real = tmp_path / "real.toml"
    real.write_bytes(FIXED)
    real.chmod(0o640)
    pyproject.symlink_to(real)
    undo.write(Write(str(pyproject), BEFORE, FIXED))
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (BEFORE, 0o640)


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_first_signal_interrupts_a_fix_and_the_next_cannot_stop_the_undo(name):
    number = getattr(signal, name)
    usual = signal.getsignal(number)
    with undo.interrupt_once():
        assert callable(signal.getsignal(number)), "The signal would end this process."
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
        assert signal.getsignal(signal.SIGINT) == signal.getsignal(number) == signal.SIG_IGN
    assert signal.getsignal(number) == usual


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX signals")
def test_under_nohup_a_closed_terminal_does_not_interrupt():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with undo.interrupt_once():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, usual)
