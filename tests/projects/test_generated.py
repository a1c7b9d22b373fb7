"""On random uv projects, `fix` either changes nothing or does no harm to any way of installing.

The judge is uv itself, and owes nothing to ortboot's reading of a lock. ORTBOOT_TEST_PROJECTS sets
the number of projects. Each test's id is its seed.
"""

import os
import random
import re

import pytest
import tomlkit
from support.installers import BUILT, L4, LINUX, MAC, T4, WINDOWS, on, real_orts

SEEDS = range(int(os.environ.get("ORTBOOT_TEST_PROJECTS", 8)))
MARKERS = [
    *[""] * 7,
    "; sys_platform == 'linux'",
    "; sys_platform != 'darwin'",
    "; sys_platform == 'win32'",
    "; python_version < '3.13'",
]
FOR_THE_CPU = [
    "onnxruntime",
    "onnxruntime",
    "onnxruntime==1.22.0",
    "onnxruntime>=1.20",
    "fastembed",
]
FOR_THE_GPU = ["onnxruntime-gpu", "onnxruntime-gpu", "onnxruntime-gpu>=1.27", "fastembed-gpu"]
OTHERS = ["onnx", "needs-numpy2", "needs-protobuf3", "torch", "paddlepaddle-gpu"]
EXTRAS = {
    "cpu": FOR_THE_CPU[:3],
    "gpu": FOR_THE_GPU,
    "ocr": FOR_THE_CPU + OTHERS,
    "cuda13": ["onnxruntime-gpu>=1.27"],
}
GROUPS = {"dev": FOR_THE_CPU + OTHERS[:2] * 3, "serve": FOR_THE_CPU + FOR_THE_GPU, "docs": OTHERS}
CHANCES = {"cpu": 0.35, "gpu": 0.45, "cuda13": 0.08, "dev": 0.5}


def random_project(dice):
    """Return the text of a manifest, and the flags of each way of installing it."""

    def sections(pools):
        names = [name for name in pools if dice.random() < CHANCES.get(name, 0.25)]
        return {name: [dice.choice(pools[name]) + dice.choice(MARKERS)] for name in names}

    pools = [FOR_THE_CPU, FOR_THE_CPU, FOR_THE_GPU, OTHERS]
    main = [dice.choice(pool) + dice.choice(MARKERS) for pool in pools if dice.random() < 0.3]
    extras, groups = sections(EXTRAS), sections(GROUPS)
    if "gpu" not in extras and dice.random() < 0.8:  # These seldom come alone.
        extras.pop("cpu", None)
    if "gpu" in extras and dice.random() < 0.3:
        extras["all"] = ["app[gpu,ocr]" if "ocr" in extras else "app[gpu]"]
    if "serve" in groups and "dev" in groups and dice.random() < 0.3:
        groups["dev"].append({"include-group": "serve"})
    project = {"name": "app", "version": "1", "requires-python": dice.choice([">=3.10", ">=3.11"])}
    project.update({"dependencies": ["ortboot", *main], "optional-dependencies": extras})
    document = {"project": project, "dependency-groups": groups}
    if "cpu" in extras and "gpu" in extras and dice.random() < 0.5:
        document["tool"] = {"uv": {"conflicts": [[{"extra": "cpu"}, {"extra": "gpu"}]]}}

    named = [f"--extra={name}" for name in extras] + [f"--group={name}" for name in groups]
    ways = [(), ("--all-extras",), *((flag,) for flag in named)]
    ways += [(*way, "--no-default-groups") for way in ways]
    ways += [(f"--only-group={name}",) for name in groups]
    return tomlkit.dumps(document) + (BUILT if dice.random() < 0.4 else ""), ways


def assert_no_harm(way, before, after):
    for python in ("3.10", "3.11", "3.12", "3.14"):
        for machine in (WINDOWS, MAC, {**LINUX, "platform_machine": "aarch64"}):
            assert on(machine, after, python) == on(machine, before, python), (way, python)
        old, new = on(LINUX, before, python), on(LINUX, after, python)
        if old == new and (python != "3.11" or "--all-extras" in way or "cuda13" in str(way)):
            continue  # That is not what was fixed, or it asks for two kinds of hardware at once.
        assert len(real_orts(new)) == 1 or real_orts(old) == real_orts(new) == [], (way, python)
        cudnns = [[name for name in each if "cudnn" in name] for each in (old, new)]
        assert cudnns[0] == cudnns[1] or (not cudnns[0] and len(cudnns[1]) == 1), (way, python)
        if "--extra=cpu" in way and "onnxruntime-gpu" not in old:
            assert not [name for name in {*new} - {*old} if "nvidia" in name], (way, python)


@pytest.mark.parametrize("seed", SEEDS)
def test_project_is_untouched_or_right_in_every_way(project, seed, record_property):
    dice, installs = random.Random(seed), False
    while not installs:  # Some contradict themselves.
        manifest, ways = random_project(dice)
        flags = dice.choice([way for way in ways if not re.search("only-|all-", str(way))])
        project.write("pyproject.toml", manifest)
        installs = project.sh("uv", "sync", "-q", *flags, ok=False).returncode == 0
    print(manifest)
    files, before = project.own_files(), {way: project.exported(*way) for way in ways}
    published = project.published() if BUILT in manifest else None

    done = project.fix(*dice.choice([T4, L4]))
    record_property("fixed", done.returncode == 0)
    if done.returncode != 0:
        assert done.returncode == 1 and "Nothing was changed, for the reason above" in done.out
        assert project.own_files() == files
        return

    for way in ways:
        after = project.exported(*way)
        assert (after is None) == (before[way] is None), way
        if after is not None:
            assert_no_harm(way, before[way], after)
    assert published is None or project.published() == published

    # The plan may name a section, which then takes the place of one for other hardware.
    named = [
        f"--{kind}={name}" for kind, name in re.findall(r"in the (\w+) (\w+)\. Name", done.out)
    ]
    flags = [*named, *(each for each in flags if not re.search("cpu|cuda13|no-default", each))]
    project.sync_afresh(*flags)
    project.sh("uv", "run", "python", "-V")
    project.sh("uv", "sync", "-q", *flags)
    assert project.ortboot("check").returncode == 0 and "CUDA" in project.providers()
    assert "There is nothing to do." in project.fix("--yes").out
