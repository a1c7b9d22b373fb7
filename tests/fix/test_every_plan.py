"""Over seeded random machines: whatever a plan lets an installer pick will run, or there is none.

The rules of compatibility are written out again here, so that the code is not its own judge.
"""

import collections
import random

from packaging.requirements import Requirement
from packaging.version import Version
from support import described

from ortboot._data import gpu_builds, gpus, nvidia_packages
from ortboot._errors import Problem, Run
from ortboot._fix import plan
from ortboot._system.packages import Package

SEED, MACHINES = 20261225, 1500
PLATFORMS = [*gpu_builds.ORT_WHEELS, gpu_builds.LINUX, ("windows", "aarch64")]
TORCHES = [None, (11, "9.1.0.70"), (12, "9.1.0.70"), (12, "9.10.2"), (12, "9.19.0"), (13, "9.19.0")]


def runs(row, target):
    driver = target.driver.cuda if target.driver else (99, 0)

    def serves(word, arch):
        built = int(word.strip("+af"))
        if word[0] == "+" and (row.cuda, row.ptx_minor) > driver:
            return False
        if word[-1] == "a":
            return arch == built
        return arch >= built and (word[0] == "+" or arch // 10 == built // 10)

    oldest, newest = row.pythons
    return (
        row.cuda <= driver[0]
        and oldest <= target.python[1] <= (newest or 99)
        and row.glibc <= target.glibc
        and all(any(serves(word, gpu.arch) for word in row.code.split()) for gpu in target.gpus)
    )


def rows_of(table, target):
    return table.get((target.system, target.processor), ())


def cudnn_rows(cuda, target):
    return [row for row in rows_of(gpu_builds.CUDNN_WHEELS, target) if row.cuda == cuda]


def holding(version, rows):
    version = Version(version)
    return [r for r in rows if Version(r.first) <= version < Version(r.below or "99")]


def torchs_cudnn_runs(torch, cuda, target):
    """For an ONNX Runtime of that CUDA, which before 12 needs cuDNN 8."""
    rows = holding(torch[1], cudnn_rows(torch[0], target)) if torch else []
    return cuda > 11 and any(runs(row, target) for row in rows)


def random_machine(dice):
    system, processor = dice.choice(PLATFORMS)
    target = described.target(
        *dice.sample(sorted(gpus.NAMES), dice.choice([0, 1, 1, 1, 2])),
        driver=dice.choice([None, 418, 470, 520, 525, 535, 550, 570, 575, 580, 580, 595]),
        python=dice.randint(8, 14),
        system=system,
        processor=processor,
        glibc=dice.choice([17, 28, 35, 39, 39]),
    )
    installed = dice.choice([None, "cpu", *rows_of(gpu_builds.ORT_WHEELS, target)])
    return target, dice.choice(TORCHES), installed


def plan_for(target, torch, installed):
    """None if what is installed runs already."""
    packages = described.torch(*torch) if torch else {}
    cuda, code = 0, "ort-missing"
    if installed == "cpu":
        packages, code = {**packages, **described.FASTEMBED}, "ort-cpu-only"
    elif installed:
        if runs(installed, target):
            return None
        packages["onnxruntime-gpu"] = Package(installed.first)
        cuda, code = installed.cuda, "gpu-unsupported"

    def faulty_with(cuda):
        supplied = ["cudnn"] if torchs_cudnn_runs(torch, cuda, target) else []
        return tuple(family for family in nvidia_packages.STACK if family not in supplied)

    installation = described.installation(cuda, packages, torch=torch[0] if torch else 0)
    return plan.plan_for([Problem(code, "", predicted=True)], installation, target, faulty_with)


def allowed(requirement, rows):
    return [row for row in rows if requirement.specifier.contains(row.first)]


def assert_it_will_run(planned, target, torch):
    wanted = {each.name: each for each in map(Requirement, planned.requirements)}
    orts = allowed(wanted["onnxruntime-gpu"], rows_of(gpu_builds.ORT_WHEELS, target))
    assert orts and all(runs(row, target) for row in orts)
    [cuda] = {row.cuda for row in orts}
    assert ("numpy" in wanted) == (cuda == 11)

    cudnn = wanted.get(f"nvidia-cudnn-cu{cuda}")
    if not torchs_cudnn_runs(torch, cuda, target):
        rows = cudnn_rows(cuda, target)
        cudnns = allowed(cudnn, rows) or holding(str(cudnn.specifier).strip("="), rows)
        assert cudnns and all(runs(row, target) for row in cudnns)

    pins = set(described.torch(*torch)) - {"torch"} if torch else set()
    for step in planned.steps:
        if isinstance(step, Run) and "uninstall" in step.words:
            assert pins.isdisjoint(step.words)


def assert_nothing_would_run(target):
    for ort in rows_of(gpu_builds.ORT_WHEELS, target):
        pairs = [(ort, cudnn) for cudnn in cudnn_rows(ort.cuda, target)]
        assert not any(runs(ort, target) and runs(cudnn, target) for ort, cudnn in pairs)


def test_every_plan_passes_or_none_is_offered():
    dice, seen = random.Random(SEED), collections.Counter()
    for _ in range(MACHINES):
        target, torch, installed = machine = random_machine(dice)
        planned = plan_for(*machine)
        if planned is None:
            continue
        try:
            if planned.steps:
                assert_it_will_run(planned, target, torch)
            else:
                assert planned.obstacle and not planned.requirements
                assert_nothing_would_run(target)
        except AssertionError as failure:
            raise AssertionError(f"{target!r}\n{torch=}\n{installed=}\n{planned}") from failure
        seen["planned" if planned.steps else "refused"] += 1
    assert min(seen["planned"], seen["refused"]) > MACHINES // 5
