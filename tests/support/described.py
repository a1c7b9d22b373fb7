"""Installations and targets that are only described, for deciding fixes in this process."""

import json
from types import SimpleNamespace
from unittest import mock

from ortboot._advice import assessment
from ortboot._advice.assessment import with_commands
from ortboot._advice.installation import Installation, Installer
from ortboot._advice.projects import Project
from ortboot._data import nvidia_packages
from ortboot._data.releases import WHEELS
from ortboot._errors import Problem, Run, SetVariable
from ortboot._fix.plan import Job, Options, Write
from ortboot._gpu.names import parse_driver
from ortboot._gpu.target import Gpu, Target
from ortboot._libraries.plan import LibraryRequest
from ortboot._system import shell
from ortboot._system.ort_install import OrtInstall
from ortboot._system.packages import Package

PROGRAMS = {"pip": ("/env/python", "-m", "pip"), "uv pip": ("uv", "pip"), "conda": ("mamba",)}
PYPROJECT = "pyproject.toml"
VERSIONS = {0: "", 11: "1.16.3", 12: "1.23.2", 13: "1.32.0"}
CPU_WHEEL = {"onnxruntime": Package("1.32.0")}
FASTEMBED = {**CPU_WHEEL, "fastembed": Package("0.10", ("onnxruntime>=1.17,!=1.24.0",))}


def torch(cuda, cudnn):
    """Return the packages of a torch for a CUDA major, which pins a release of cuDNN."""
    pins = {f"nvidia-cudnn-cu{cuda}": cudnn, nvidia_packages.wheel("curand", cuda).name: "10.3.5"}
    requires = tuple(f'{name}=={pin}; platform_system != "Darwin"' for name, pin in pins.items())
    return {"torch": Package("2", requires), **{name: Package(pin) for name, pin in pins.items()}}


def installation(cuda=0, packages=(), installer="pip", torch=0, **more):
    """Return an installation. `cuda` is the CUDA major of its onnxruntime-gpu, or 0 for none."""
    version = VERSIONS[cuda]
    packages = {**({"onnxruntime-gpu": Package(version)} if cuda else {}), **dict(packages)}
    for name in set(WHEELS) & set(packages):
        packages[name] = packages[name]._replace(holds_ort=not packages[name].is_stand_in)
    ort = OrtInstall(version=version, cuda=cuda, provider="provider.so" if cuda else "")
    program = Installer(installer, PROGRAMS.get(installer, (installer,)))
    condas = more.get("conda_packages", {}).items()
    more["conda_specs"] = {name: f"{name}={version}=h0" for name, version in condas}
    return Installation(ort, packages, program, "/env", "/env/python", torch, **more)


def project(
    folder, installer, content, name="", lock=None, pixi=("default", "0.69.0"), **installed
):
    """Write a project's file and its lock, and return the installation in its .venv.

    The lock lists what is installed, unless `lock` gives its text. `pixi` is the name of the
    environment and the version of pixi that made it.
    """
    tool, described = installer.split()[-1], installation(installer=installer, **installed)
    path = folder / (name or {"pip": "requirements.txt", "pixi": "pixi.toml"}.get(tool, PYPROJECT))
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    described = described._replace(prefix=str(folder / ".venv"))
    if tool == "pip":
        return described
    if tool == "pixi":
        record = folder / ".venv" / "conda-meta" / "pixi"
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"environment_name": pixi[0], "pixi_version": pixi[1]}))
    (folder / f"{tool}.lock").write_text(lock_of(described.packages) if lock is None else lock)
    return described._replace(project=Project(tool, str(path), pixi[0] if tool == "pixi" else ""))


def lock_of(packages):
    """Return the text of a lock that lists some packages, as uv and Poetry would start it."""
    entry = '[[package]]\nname = "{}"\nversion = "{}"\nsource = {{}}\n\n'
    return "".join(entry.format(name, package.version) for name, package in packages.items())


def target(*archs, driver=None, python=11, system="linux", processor="x86_64", **more):
    """Return a target with a GPU of each compute capability, such as 86."""
    gpus = [Gpu(number, f"sm_{arch}", arch) for number, arch in enumerate(archs)]
    driver = parse_driver(str(driver)) if driver else None
    return Target(system, processor, (3, python), driver=driver, **more).with_gpus(gpus)


def predicted(code, culprits=()):
    """Return a list of one predicted problem, or of none if `code` is None."""
    return [Problem(code, "", culprits=tuple(culprits), predicted=True)] if code else []


def assess(
    problems, installed, on=None, faulty=nvidia_packages.STACK, tensorrt=False, upgrade=False
):
    """Return the assessment of an installation whose files would show these problems.

    `faulty` are the libraries that an ONNX Runtime which is not installed yet would lack.
    """

    def resolve(request, host, ort):
        found = problems if ort is installed.ort else predicted("library-missing", faulty)
        return SimpleNamespace(problems=found, request=request)

    no_problems = SimpleNamespace(problems=lambda *_: [])
    with mock.patch.multiple(
        assessment,
        _packages_by_folders={},
        read_packages=lambda _: installed.packages,
        read_installation=lambda *_: installed,
        ort_install=SimpleNamespace(installed=lambda _: installed.ort),
        resolver=SimpleNamespace(resolve=resolve),
        torch_libraries=SimpleNamespace(skip_unusable=lambda resolution, _: resolution),
        compatibility=no_problems,
        symbol_versions=no_problems,
    ):
        request = LibraryRequest(tensorrt=tensorrt)
        return assessment.assess(request, on or target(), upgrade=upgrade)


def job(installed, code, culprits=(), on=None, faulty=nvidia_packages.STACK, **options):
    """Return what `ortboot fix` has to do about one predicted problem, or about none."""
    options = Options(**options)
    found = assess(
        predicted(code, culprits), installed, on, faulty, options.tensorrt, options.upgrade
    )
    return Job(found.target, found.installation, found.stacks, options)


def advice(code, culprits=(), on=None, faulty=nvidia_packages.STACK, **installed):
    """Return one predicted problem, with the commands that its exception would carry."""
    problems = predicted(code, culprits)
    [problem] = with_commands(problems, assess(problems, installation(**installed), on, faulty))
    return problem


def commands(planned):
    """Return the commands of a problem or a plan as they would be pasted into a POSIX shell."""
    steps = [step for step in planned.steps if isinstance(step, (Run, SetVariable))]
    return [shell.format_command(step, "posix").replace("/env/python -m ", "") for step in steps]


def written(steps):
    """Return the content of each file that some steps write, by its path."""
    return {step.path: step.content for step in steps if isinstance(step, Write)}
