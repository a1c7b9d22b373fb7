"""Drafts and plans for conda and pixi, whose programs only pretend here.

What they print is cut down from the output of micromamba 2 and pixi 0.69.
"""

import json
import sys
from pathlib import Path

import pytest
import tomlkit
from support import described
from support.described import CPU_WHEEL, commands, target, written

from ortboot._advice.installation import Installer
from ortboot._fix import command
from ortboot._fix.installers import pixi
from ortboot._fix.plan import Refusal

SOLVER = (sys.executable, "-S", str(Path(__file__).with_name("programs") / "solver.py"))
ON_535 = target(75, driver=535)
WORKSPACE = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]  # ours\n'
ELSEWHERE = "sys_platform != 'linux' or platform_machine != 'x86_64'"


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOLVER_LOG", str(tmp_path / "calls"))
    monkeypatch.delenv("CONDA_OVERRIDE_CUDA", raising=False)


@pytest.fixture
def plan(monkeypatch):
    """Return a function that plans a job with a solver which prints some JSON."""

    def plan(job, output, fails_at=None):
        monkeypatch.setenv("SOLVER_OUTPUT", json.dumps(output))
        if fails_at:
            monkeypatch.setenv("SOLVER_FAILS_AT", fails_at)
        installer = Installer(job.installation.installer.kind, SOLVER)
        installation = job.installation._replace(installer=installer)
        return command.make_plan(job._replace(installation=installation))

    return plan


def calls():
    """Return the words of each call of the solver, with the driver that it was told of."""
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def arguments(plan):
    """Return a plan's commands without the program, and without the manifest's path."""
    lines = (line.rpartition("solver.py ")[2] for line in commands(plan))
    return [line.replace(f" --manifest-path={Path.cwd() / 'pixi.toml'}", "") for line in lines]


def records(*packages):
    return [dict(zip(("name", "version", "build", "kind"), each.split())) for each in packages]


def transaction(link, unlink=()):
    actions = {"LINK": records(*link), "UNLINK": records(*unlink), "PREFIX": "/env"}
    return {"actions": actions, "dry_run": True, "prefix": "/env", "success": True}


def conda_job(code="ort-cpu-only", culprits=(), on=ON_535, cuda=0, **installed):
    installation = described.installation(cuda, installer="conda", conda_packages=installed)
    return described.job(installation, code, culprits, on, faulty=())


def test_conda_plan_lists_what_the_solver_would_change(plan):
    job = conda_job(on=ON_535._replace(is_described=True), onnxruntime="1.22.0", old="1")
    link, unlink = ["onnxruntime 1.22.2 cuda", "cudnn 9.10 h0"], ["onnxruntime 1.22.0", "old 1"]
    planned = plan(job, transaction(link, unlink))
    assert planned.changes == (
        ("cudnn", "", "9.10"),
        ("old", "1", ""),
        ("onnxruntime", "1.22.0", "1.22.2"),
    )
    assert arguments(planned) == [
        "export CONDA_OVERRIDE_CUDA=12.2",
        "install -y -p /env -c conda-forge 'onnxruntime=*=*cuda*' cuda-version=12",
    ]
    assert calls() == [[[*planned.steps[1].words[len(SOLVER) :], "--dry-run", "--json"], "12.2"]]


def test_conda_repair_counts_even_if_the_solver_lists_no_action(plan):
    job = conda_job("library-broken", ["cudnn"], cuda=12, cudnn="9.10")
    planned = plan(job, {"message": "All requested packages already installed", "success": True})
    assert planned.changes == (("cudnn", "9.10", "9.10"),)
    assert arguments(planned) == [
        "install -y -p /env -c conda-forge --force-reinstall cudnn=9.10=h0"
    ]


def test_conda_turns_to_the_next_stack_and_says_why(plan):
    job = conda_job(on=target(75, driver=580))
    planned = plan(job, transaction(["onnxruntime 1.30.0"]), fails_at="cuda-version=12")
    assert planned.requirements[-1] == "cuda-version=13"
    assert planned.remarks[0].endswith("does not resolve:\nCould not solve for environment specs")


def test_conda_does_not_settle_for_another_stack_when_its_channel_is_down(plan, monkeypatch):
    monkeypatch.setenv("SOLVER_ERROR", "An HTTP error occurred when trying to retrieve this URL.")
    planned = plan(conda_job(on=target(75, driver=580)), {}, fails_at="cuda-version=12")
    assert "could not reach its index" in planned.obstacle and len(calls()) == 1


def test_conda_with_no_stack_that_resolves(plan):
    planned = plan(conda_job(), {}, fails_at="install")
    assert planned.steps == () and planned.obstacle.startswith("No stack for the target resolves")
    assert planned.requirements and "Could not solve" in planned.remarks[0]


def pixi_job(content, environment="default", version="0.69.0", options=(), cuda=0, **more):
    """Write a workspace into the working directory, and return the job of giving it CUDA 12."""
    made_by = (environment, version)
    installed = described.project(Path.cwd(), "pixi", content, pixi=made_by, cuda=cuda, **more)
    code = "driver-too-old" if cuda else "ort-cpu-only"
    return described.job(installed, code, on=ON_535, faulty=(), **dict(options))


def edited(job):
    [write] = next(pixi.drafts(job)).writes
    return write.content.decode()


def declared(table):
    return table["target"]["linux-64"]["dependencies"]


def test_pixi_takes_conda_forges_build_in_place_of_pypis():
    kept = WORKSPACE + '\n[pypi-dependencies]\nsix = "*"  # why\n'
    after = edited(pixi_job(kept + 'onnxruntime-gpu = "*"\n', cuda=13))
    document = tomlkit.parse(after)
    assert after.startswith(kept) and document["pypi-dependencies"] == {"six": "*"}
    assert declared(document)["onnxruntime"]["build"] == "*cuda*"
    assert declared(document)["cuda-version"] == {"version": "12.*"}
    assert document["system-requirements"] == {"cuda": "12"}


def test_pixi_leaves_pypis_build_to_the_other_platforms():
    before = WORKSPACE.replace('"linux-64"', '"linux-64", "win-64"')
    after = edited(pixi_job(before + '[pypi-dependencies]\nonnxruntime-gpu = ">=1.20"\n', cuda=13))
    entry = {"version": ">=1.20", "env-markers": ELSEWHERE}
    assert tomlkit.parse(after)["pypi-dependencies"] == {"onnxruntime-gpu": entry}


def test_pixi_repeats_the_projects_pin():
    document = tomlkit.parse(edited(pixi_job(WORKSPACE + '[dependencies]\nonnxruntime = "1.22.*"')))
    assert document["dependencies"] == {"onnxruntime": "1.22.*"}
    assert declared(document)["onnxruntime"] == {"version": "1.22.*", "build": "*cuda*"}


def test_pixi_in_a_pyproject():
    before = '[project]\ndependencies = ["six", "onnxruntime-gpu"]\n'
    before += WORKSPACE.replace("[workspace]", "[tool.pixi.workspace]")
    document = tomlkit.parse(edited(pixi_job(before, name="pyproject.toml", cuda=13)))
    assert document["project"]["dependencies"] == ["six"]
    assert "onnxruntime" in declared(document["tool"]["pixi"])


def test_second_draft_for_pixi_writes_nothing():
    assert next(pixi.drafts(pixi_job(edited(pixi_job(WORKSPACE))))).writes == ()


@pytest.mark.parametrize(
    "version, more, requirement",
    [
        ("0.70.2", "", "12"),
        ("0.71.0", '[system-requirements]\ncuda = "11"\n', "12"),
        ("0.69.0", '[system-requirements]\ncuda = "12.2"\n', "12.2"),
    ],
)
def test_pixi_is_told_of_the_driver_in_a_table(version, more, requirement):
    document = tomlkit.parse(edited(pixi_job(WORKSPACE + more, version=version)))
    assert document["system-requirements"] == {"cuda": requirement}
    assert document["workspace"]["platforms"] == ["linux-64"]


@pytest.mark.parametrize(
    "platform, more",
    [
        ('"linux-64"', {"cuda": "12"}),
        ('{ platform = "linux-64", cuda = "13" }', {"cuda": "12"}),
        ('{ name = "gpu", platform = "linux-64", cuda = "12.2" }', {"name": "gpu", "cuda": "12.2"}),
    ],
)
def test_newer_pixi_is_told_of_the_driver_in_the_platform_whatever_its_name(platform, more):
    before = WORKSPACE.replace('"linux-64"', f'"osx-arm64", {platform}')
    document = tomlkit.parse(edited(pixi_job(before, version="0.77.0")))
    assert document["workspace"]["platforms"] == ["osx-arm64", {"platform": "linux-64", **more}]
    assert "system-requirements" not in document


def test_pixi_does_not_edit_what_a_project_publishes():
    before = '[build-system]\n[project]\ndependencies = ["onnxruntime-gpu"]\n'
    before += WORKSPACE.replace("[workspace]", "[tool.pixi.workspace]")
    with pytest.raises(Refusal, match="publishes onnxruntime-gpu"):
        edited(pixi_job(before, name="pyproject.toml", cuda=13))


@pytest.mark.parametrize(
    "environments, options, feature",
    [
        ('mine = ["lint"]', {}, None),
        ('mine = ["lint", "cuda"]', {}, "cuda"),
        ('mine = { features = ["lint", "infer"] }', {}, "infer"),
        ('mine = ["infer", "lint"]\ncpu = ["infer"]', {}, "lint"),
        ('mine = ["lint", "cuda"]', {"extra": "lint"}, "lint"),
    ],
)
def test_choice_of_pixis_feature(environments, options, feature):
    before = f'{WORKSPACE}[feature.infer.dependencies]\nonnxruntime = "*"\n'
    job = pixi_job(f"{before}[environments]\n{environments}\n", "mine", options=options)
    document = tomlkit.parse(edited(job))
    tables = {None: document, **document["feature"]}
    assert [name for name, table in tables.items() if "target" in table] == [feature]
    assert tables[feature]["system-requirements"] == {"cuda": "12"}


@pytest.mark.parametrize("environment", ["default", "cpu"])
def test_pixis_environment_for_the_cpu_gets_no_cuda(environment):
    with pytest.raises(Refusal, match="has an environment for the CPU"):
        edited(pixi_job(WORKSPACE + '[environments]\ncpu = ["infer"]\n', environment))


@pytest.mark.parametrize(
    "content, words",
    [
        ("[workspace\n", "cannot be parsed"),
        ('[workspace]\nplatforms = "linux-64"', "workspace.platforms is not an array"),
        ("environments = 1\n" + WORKSPACE, "environments is not a table"),
        ("target = 1\n" + WORKSPACE, "target is not a table"),
        (WORKSPACE + "[environments]\ndefault = 1", "environments.default is not"),
    ],
)
def test_malformed_pixi_manifest_is_refused_with_the_key(content, words):
    obstacle = command.make_plan(pixi_job(content)).obstacle
    assert "pixi.toml" in obstacle and words in obstacle


LISTING = records(
    "onnxruntime 1.22.2 py311_0_cuda conda", "zlib 1.3.2 h25_3 conda", "Py_Yaml 6.0 - pypi"
)


def test_pixi_plan_is_made_on_a_copy(plan, tmp_path):
    installed = {"onnxruntime": "1.22.2", "zlib": "1.3.2", "old": "1"}
    job = pixi_job(WORKSPACE, version="0.71.0", conda_packages=installed, lock="")
    for name in ("onnxruntime-1.22.2-py311_0_cpu", "zlib-1.3.2-h25_3", "old-1-0"):
        (tmp_path / ".venv" / "conda-meta" / f"{name}.json").touch()
    planned = plan(job, LISTING)

    changes = (("old", "1", ""), ("onnxruntime", "1.22.2", "1.22.2"), ("py-yaml", "", "6.0"))
    assert planned.changes == changes
    assert arguments(planned) == ["install --frozen --environment=default"]
    manifest, lock = tmp_path / "pixi.toml", tmp_path / "pixi.lock"
    files = written(planned.steps)
    assert b'cuda = "12"' in files[str(manifest)] and files[str(lock)] == b"version: 6\n"
    assert (manifest.read_text(), lock.read_text()) == (WORKSPACE, "")
    assert [words[0] for words, _ in calls()] == ["lock", "list"]
    assert "set CONDA_OVERRIDE_CUDA=12." in " ".join(planned.remarks)


def test_pixi_reinstalls_what_a_removed_wheel_takes_along(plan):
    planned = plan(pixi_job(WORKSPACE, cuda=13, options={"upgrade": True}), LISTING)
    assert ("onnxruntime-gpu", "1.32.0", "") in planned.changes
    assert arguments(planned)[-1] == "reinstall --frozen --environment=default onnxruntime"
    assert calls()[0][0][:2] == ["update", "--no-install"]


def test_pixi_that_cannot_resolve_changes_nothing(plan, tmp_path):
    planned = plan(pixi_job(WORKSPACE, packages=CPU_WHEEL), [], fails_at="*cuda*")
    assert planned.steps == () and "Could not solve" in planned.remarks[0]
    assert (tmp_path / "pixi.toml").read_text() == WORKSPACE


def pixi_lock(**environments):
    """Return the start of a lock, whose environments have some files for Linux."""
    text = "version: 6\nenvironments:\n"
    for name, files in environments.items():
        text += f"  {name}:\n    channels:\n    - url: https://host/\n    packages:\n"
        text += "      linux-64:\n" + "".join(f"      - pypi: https://host/{f}\n" for f in files)
        text += "      osx-arm64:\n      - conda: https://host/zlib-1.3.2-h0.conda\n"
    return text + "packages:\n"


CONDAS_ORT, PYPIS_ORT = "onnxruntime-1.22.2-py311_cuda.conda", "onnxruntime_gpu-1.32.0-cp311.whl"


@pytest.mark.parametrize(
    "new_lock, flaw",
    [
        (pixi_lock(default=[CONDAS_ORT], serve=[PYPIS_ORT]), ""),
        (pixi_lock(default=[CONDAS_ORT], serve=[CONDAS_ORT, PYPIS_ORT]), "serve would get both"),
        (pixi_lock(default=[CONDAS_ORT]).replace("1.3.2", "1.3.1"), "would resolve zlib otherwise"),
    ],
    ids=["harmless", "both wheels", "another platform"],
)
def test_pixis_new_lock_is_proved(plan, monkeypatch, new_lock, flaw):
    monkeypatch.setenv("SOLVER_LOCK", new_lock)
    planned = plan(pixi_job(WORKSPACE, lock=pixi_lock(default=[], serve=[PYPIS_ORT])), LISTING)
    assert bool(planned.steps) == (not flaw) and flaw in planned.remarks[0]
