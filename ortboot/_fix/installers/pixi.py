"""A pixi workspace. A conda package there satisfies whatever asks PyPI for the same name."""

from __future__ import annotations

from ortboot._data import nvidia_packages, releases
from ortboot._errors import Run
from ortboot._fix.choose import Change
from ortboot._fix.files.declarations import Revision
from ortboot._fix.files.markers import Scope
from ortboot._fix.files.pyproject import Pyproject
from ortboot._fix.installation import Installation
from ortboot._fix.installers import conda
from ortboot._fix.projects import PYPROJECT, Manifest
from ortboot._fix.steps import Fix, Step, Write
from ortboot._gpu.target import Target

PLATFORMS = {
    ("linux", "x86_64"): "linux-64",
    ("linux", "aarch64"): "linux-aarch64",
    ("windows", "x86_64"): "win-64",
}


def fix(change: Change, installation: Installation, target: Target) -> Fix:
    install, repair = conda.specs(change, installation)
    project, pixi = installation.project, installation.installer.command
    if not (install or repair):
        return Fix()
    if project is None or project.tool != "pixi":
        return Fix(steps=(Run((*pixi, "add", *install, *repair)),), requirements=install + repair)

    [manifest] = project.manifests
    in_workspace = ("--manifest-path", manifest.path)
    in_environment = (*in_workspace, "--environment", project.environment)
    steps: list[Step] = [*conda.assume_a_driver(change, target)]
    if change.new_ort:
        steps += _without_pypis(manifest, installation, target)
    if install and change.cuda:
        # Without this, the solver takes it that there is no driver.
        requirement = ("workspace", "system-requirements", "add", *in_workspace)
        steps.append(Run((*pixi, *requirement, "cuda", str(change.cuda))))
    if install:
        platform = PLATFORMS.get((target.system, target.processor)) if change.cuda else None
        options = ("--no-install", "--platform", platform) if platform else ("--no-install",)
        steps.append(Run((*pixi, "add", *in_workspace, *options, *install)))
        steps.append(Run((*pixi, "install", *in_environment)))
    if change.new_ort and _has_one_from_pypi(installation):  # whose removal takes the new files
        repair = (*repair, conda.ORT)
    if repair:
        steps.append(Run((*pixi, "reinstall", *in_environment, *dict.fromkeys(repair))))
    files = (manifest.path, project.lock)
    return Fix(steps=tuple(steps), requirements=install or repair, project_files=files)


def _without_pypis(manifest: Manifest, installation: Installation, target: Target) -> list[Write]:
    """`pixi remove` would lose comments, and would take the CPU wheel from other platforms too."""
    document = Pyproject(manifest)
    outdated = {releases.GPU_WHEEL, *nvidia_packages.stack_names(installation.ort.cuda)}
    revision = Revision(
        Scope(target),
        install={},
        drop=frozenset(outdated),
        only_elsewhere=frozenset(releases.WHEELS),
        kept_extra="",
    )
    document.revise(revision)
    top = ("tool", "pixi") if manifest.path.endswith(PYPROJECT) else ()
    features = [(*top, "feature", name) for name in document.table(*top, "feature")]
    for path in (top, *features):
        document.revise_table((*path, "pypi-dependencies"), revision, marker_key="env-markers")
    return document.writes()


def _has_one_from_pypi(installation: Installation) -> bool:
    wheels = (each for name, each in installation.packages.items() if name in releases.WHEELS)
    return any(wheel.installer != "conda" for wheel in wheels)
