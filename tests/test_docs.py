"""The manual's examples run, and its tables agree with the code's."""

import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import machine, offline
from support.process import ask

from ortboot._data import providers
from ortboot._errors import CODES

CUDA = "CUDAExecutionProvider"
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [machine.REPO / "README.md", *sorted(machine.REPO.glob("docs/*.md"))]
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", "".join(PAGES.values()), re.M | re.S)


# An example that starts with a file's name needs more than to be run.
FILES = {code.split()[1]: code for code in blocks("python") if re.match(r"# \S+\.py\n", code)}
SNIPPETS = [code for code in blocks("python") if code not in FILES.values()]
COMMANDS = sorted(set(re.findall(r"^ortboot .*", "".join(blocks("sh")), re.M)))


def page(name):
    return PAGES[machine.REPO / "docs" / name]


@pytest.fixture
def recipes(working):
    working.borrow_all()
    for name, code in FILES.items():
        working.write(working.home / name, code)
    return working


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_snippet(working, code):
    done = working.command(working.python, "-W", "error::RuntimeWarning", "-c", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("line", COMMANDS)
def test_command(working, line):
    working.write(working.home / "app.py", "import onnxruntime")
    words = shlex.split(line, comments=True)[1:]
    done = working.tune_once(*words[1:]) if words[0] == "tune" else working.cli(*words)
    assert done.returncode == 0, done.stdout + done.stderr


def test_gunicorn(recipes):
    command = [recipes.python, "-m", "gunicorn", "--preload", "-b", "unix:socket", "service:app"]
    env = {**recipes.env, "HOME": str(recipes.home), "XDG_RUNTIME_DIR": str(recipes.home)}
    with subprocess.Popen(command, cwd=recipes.home, env=env) as server:
        try:
            assert ask(recipes.home / "socket", server).endswith(CUDA)
        finally:
            server.terminate()
    assert server.pid not in {pid for pid, _, _ in recipes.driver_calls()}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(recipes, method):
    choose = f"    multiprocessing.set_start_method({method!r})\n    ortboot.preload()"
    recipes.write(
        recipes.home / "pool.py", FILES["pool.py"].replace("    ortboot.preload()", choose)
    )
    assert recipes.command(recipes.python, "pool.py").stdout == f"{[CUDA] * 4}\n"


def test_error_in_a_pools_worker_reaches_the_parent(recipes):
    failed = recipes.command(recipes.python, "pool.py", CUDA_VISIBLE_DEVICES="")
    assert failed.stderr.endswith("Fix:\n  unset CUDA_VISIBLE_DEVICES\n")


def test_one_worker_for_each_gpu(recipes):
    done = [recipes.command(recipes.python, "worker.py", LOCAL_RANK=rank) for rank in range(3)]
    assert [each.stdout for each in done] == ["0\n", "1\n", ""]
    assert "[bad-device-id]" in done[2].stderr and recipes.contexts() == [0, 1]


def test_liveness_probe(recipes):
    def program():
        from health import app

        def probe():
            statuses = []
            [body] = app({}, lambda status, headers: statuses.append(status))
            return [*statuses, body.decode()]

        healthy = probe()
        os.environ["FAKE_FAULT"] = "710"
        return healthy, probe()

    assert recipes.run(program) == [["200 OK", "ok"], ["503 Service Unavailable", "context-lost"]]


@pytest.mark.large
def test_ray(recipes):
    if not importlib.util.find_spec("ray") or recipes.command(*offline.WRAPPER, "true").returncode:
        pytest.skip("needs Ray, and unshare to keep it off the network")

    def run_the_recipe():
        import ray

        names = {"__name__": "__main__"}
        exec(Path("actors.py").read_text(), names)
        for model in names["models"]:
            ray.kill(model)

    def program():
        import ray

        with tempfile.TemporaryDirectory() as folder:
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=1,
                include_dashboard=False,
                object_store_memory=10**8,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            run_the_recipe()
            Path("model.onnx").write_text("version https://git-lfs")
            run_the_recipe()
            ray.shutdown()

    script = recipes.script(program)
    done = recipes.command(*offline.WRAPPER, recipes.python, script, RAY_USAGE_STATS_ENABLED=0)
    assert f"{[CUDA] * 2}\n" in done.stdout and "bad-model ('git -C " in done.stdout, done.stderr


def test_every_code_has_an_entry():
    entries = re.findall(r"^## `(.*)`", page("troubleshooting.md"), re.M)
    assert sorted(entries) == sorted(CODES)


def test_options_page_agrees_with_the_table():
    listed = {
        (name, int(minor or 0))
        for minor, row in re.findall(r"^\| (?:1\.(\d+)|all) \|(.*)", page("options.md"), re.M)
        for name in re.findall(r"`(\w+)`", row)
    }
    tables = providers.OPTIONS.values()
    assert listed == {(name, option.since) for table in tables for name, option in table.items()}


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = (path.parent / target if target else path).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.*)", linked, re.M)
            anchors = [re.sub(r"[^\w -]", "", name).lower().replace(" ", "-") for name in headings]
            assert not anchor or anchor in anchors, f"{path.name}: {target}#{anchor}"


def test_layers_are_described_in_the_order_that_is_checked():
    settings = (machine.REPO / "pyproject.toml").read_text(encoding="utf-8")
    layers = re.search(r"^layers = \[(.*?)\]", settings, re.M | re.S)[1]
    described = re.findall(r"^\| (`_.*?) \|", page("development.md"), re.M)
    assert re.findall(r"`(_\w+)", "".join(described)) == re.findall(r"\b_[a-z]\w+", layers)
