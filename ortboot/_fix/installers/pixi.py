"""A pixi workspace. A conda package there satisfies whatever asks PyPI for the same name."""

from __future__ import annotations

import itertools
import json
import os
import re
from typing import Iterator

from packaging.utils import canonicalize_name

from ortboot._advice.wheels import CONDA_ORT, assumed_driver
from ortboot._data.releases import GPU_WHEEL
from ortboot._errors import Run
from ortboot._fix import proof, scratch
from ortboot._fix.files import declarations, text
from ortboot._fix.files.manifest import Key, Manifest, inline
from ortboot._fix.installers.conda import drafts as condas_drafts
from ortboot._fix.plan import Draft, Job, Plan, Refusal, Unproved
from ortboot._fix.verdict import remember_targets
from ortboot._system.host import list_folder, read_text
from ortboot._system.packages import allows, intersect, overlap

PLATFORM = "linux-64"  # conda-forge has the GPU build for no other.
# From this release, a platform says which driver it has, and [system-requirements] is deprecated.
PIXI_WITH_RICH_PLATFORMS = ">=0.71"
NEEDS_A_DRIVER = (
    "A new install now needs a driver. On a machine without one, such as for CI, set "
    "CONDA_OVERRIDE_CUDA={}."
)


def drafts(job: Job) -> Iterator[Draft]:
    """Yield each stack as an edit of the feature that belongs to this environment."""
    project = job.installation.project
    if project is None:
        raise Refusal(job.installation.installer.hindrance)
    for keeps_pins, draft in itertools.product((True, False), condas_drafts(job)):
        manifest = Manifest(project.manifest)
        if draft.wheels.needed:
            feature = _feature(job, manifest, project.environment)
            remarks = _declare(draft, job, manifest, feature, keeps_pins)
            draft = draft._replace(remarks=remarks)
            _ask_for_a_driver(draft, job, manifest, feature)
        remember_targets(manifest, job.options.machines)
        if keeps_pins or draft.remarks:
            yield draft.with_writes(manifest.writes())


def resolve(draft: Draft, job: Job) -> Plan:
    """Lock a scratch copy, and compare what it lists with what is installed."""
    installation, project = job.installation, job.installation.project
    assert project
    pixi, environment = installation.installer.command, f"--environment={project.environment}"
    lock = ["update", "--no-install", environment, CONDA_ORT] if job.options.upgrade else ["lock"]
    old_lock = scratch.read(project.lock)
    with scratch.copy_of(project.folder, [project.manifest, project.lock], draft.writes) as copy:
        path = os.path.join(copy, os.path.basename(project.manifest))
        scratch.ask([*pixi, *lock, f"--manifest-path={path}"])
        listing = ["list", "--json", "--frozen", "--no-install", environment]
        locked = json.loads(scratch.ask([*pixi, *listing, f"--manifest-path={path}"]).stdout)
        lock_writes = scratch.lock_from(copy, project.lock, old_lock)
    if draft.writes and lock_writes:
        _prove(old_lock or b"", lock_writes[0].content or b"", job.options.upgrade)

    again, records = draft.wheels.reinstall, list_folder(f"{installation.prefix}/conda-meta")
    new = {name: job.installed(name) for name in again}
    for each in locked:
        name, version = each["name"], each["version"]
        if each["kind"] == "conda" and f"{name}-{version}-{each['build']}.json" not in records:
            new[name] = version
        elif each["kind"] == "pypi" and version != job.installed(name):
            new[canonicalize_name(name)] = version
    removed = {*installation.conda_packages} - {each["name"] for each in locked}
    if draft.stack.releases and installation.ort_wheels:
        # Removing a wheel takes along the files that it shares with the new package.
        again, removed = [*again, CONDA_ORT], {*removed, *installation.ort_wheels}
    where = (f"--manifest-path={project.manifest}", "--frozen", environment)
    steps = [Run((*pixi, "install", *where))] if new else []
    steps += [Run((*pixi, "reinstall", *where, *dict.fromkeys(again)))] if again else []
    variables = assumed_driver(draft.stack, job.target) if steps else []
    remarks = [NEEDS_A_DRIVER.format(draft.stack.cuda)] if draft.writes and draft.stack.cuda else []
    changes = job.changes(new, removed)
    return Plan((*variables, *draft.writes, *lock_writes, *steps), changes, remarks=tuple(remarks))


def _prove(old_lock: bytes, new_lock: bytes, is_upgrade: bool) -> None:
    """Raise Unproved if going from one lock to the other would harm any environment."""
    before, after = _environments(old_lock), _environments(new_lock)
    for (name, platform), packages in after.items():
        purpose: proof.Purpose = "cpu" if "cpu" in name else "gpu"
        if platform != PLATFORM and not is_upgrade:  # An upgrade is for every platform.
            purpose = "unrelated"
        old = before.get((name, platform), packages)
        install = proof.Install(f"the environment {name}", platform, purpose, old, packages)
        # Environments share no folder, and the solver sees to conda's libraries.
        flaw = proof.first_flaw([install], {})
        if flaw:
            raise Unproved(flaw)


def _environments(lock: bytes) -> dict[tuple[str, str], dict[str, str]]:
    """Return the file of each package of each environment and platform in a lock."""
    found: dict[tuple[str, str], dict[str, str]] = {}
    heading = text.decode(lock).replace("\r\n", "\n").partition("\npackages:")[0]
    for name, body in re.findall(r"^  (\S+):\n((?:    .*\n?)*)", heading, re.MULTILINE):
        for platform, rows in re.findall(r"^ {6}(\w+-\w+)\S*:\n((?: {6}[- ].*\n?)*)", body, re.M):
            packages = found.setdefault((name, platform), {})
            for file in re.findall(r"- (?:conda|pypi): .*/(\S+)", rows):
                packages[canonicalize_name(re.split(r"-\d", file)[0])] = file
    return found


def _declare(
    draft: Draft, job: Job, manifest: Manifest, feature: Key, keeps_pins: bool
) -> tuple[str, ...]:
    """Put a draft's packages into a feature, and return a remark on each bound that is dropped."""
    top, ours = _top(manifest), (*feature, "target", PLATFORM, "dependencies")
    from_conda = [(*top, "dependencies"), (*feature, "dependencies"), ours]
    from_pypi = [(*top, "pypi-dependencies"), (*feature, "pypi-dependencies")]
    if top:
        from_pypi += [
            ("project", "dependencies"),
            ("project", "optional-dependencies", feature[-1]),
        ]
    has_one_platform = manifest.array(*top, "workspace", "platforms") == [PLATFORM]

    # An entry for one platform outranks the project's own, so it has to repeat their bounds.
    bounds = {**draft.wheels.needed, "cuda-version": f"=={draft.stack.cuda}.*"}
    bounds = {name: bounds[name] for name in draft.wheels.needed}
    if draft.stack.releases:
        bounds[CONDA_ORT] = draft.stack.releases.versions
    remarks = []
    for place in dict.fromkeys(from_conda + from_pypi):
        for line in manifest.declarations(*place):
            each, name = line.requirement, line.requirement.name.replace(GPU_WHEEL, CONDA_ORT)
            if name not in bounds or line.is_ours or not declarations.applies(each):
                continue
            pin = str(each.specifier)
            is_overruled = bool(pin) and not (keeps_pins and overlap(bounds[name], pin))
            if is_overruled:
                remarks.append(declarations.OVERRULED.format(each))
            else:
                bounds[name] = intersect(bounds[name], pin)
            is_edited = each.name == GPU_WHEEL or (is_overruled and place in from_pypi)
            if is_edited and place[0] == "project" and manifest.builds_a_package():
                raise Refusal(f"{manifest.path} publishes {each}, so it is not edited.")
            if each.name == GPU_WHEEL and has_one_platform:
                del line.holder[line.key]
            elif is_edited:
                line.leave_to_others(declarations.scope_of(job), "env-markers")

    for name, specifier in bounds.items():
        entry = {"version": re.sub(r"==([\d.]+\*)", r"\1", specifier) or "*"}
        entry.update({"build": "*cuda*"} if name == CONDA_ORT and draft.stack.cuda else {})
        manifest.set(*ours, name, value=inline(entry), comment=draft.comment)
    return tuple(remarks)


def _ask_for_a_driver(draft: Draft, job: Job, manifest: Manifest, feature: Key) -> None:
    """Tell the solver that there is a driver, in the form that this release of pixi prefers."""
    cuda, top = str(draft.stack.cuda), _top(manifest)
    declared = str(manifest.get(*feature, "system-requirements", "cuda"))
    if not draft.stack.cuda or declared.startswith(cuda):
        return
    record = json.loads(read_text(os.path.join(job.installation.prefix, "conda-meta", "pixi")))
    is_new = allows(PIXI_WITH_RICH_PLATFORMS, record.get("pixi_version", ""))
    platforms = manifest.array(*top, "workspace", "platforms")
    entries = [dict(each) if isinstance(each, dict) else {"platform": each} for each in platforms]
    ours = [index for index, each in enumerate(entries) if each.get("platform") == PLATFORM]
    # A platform's driver holds for every environment, and the two forms cannot be mixed.
    if is_new and feature == top and len(ours) == 1 and "system-requirements" not in manifest.text:
        if not str(entries[ours[0]].get("cuda")).startswith(cuda):
            platforms[ours[0]] = inline({**entries[ours[0]], "cuda": cuda})
    elif all(isinstance(each, str) for each in platforms):
        manifest.set(*feature, "system-requirements", "cuda", value=cuda, comment=draft.comment)


def _feature(job: Job, manifest: Manifest, environment: str) -> Key:
    """Return the key of a feature of this environment that no environment for the CPU has."""
    top = _top(manifest)
    features: dict[str, list[str]] = {"default": []}
    for name, value in manifest.table(*top, "environments").items():
        inner = ["features"] if isinstance(value, dict) else []
        features[name] = manifest.array(*top, "environments", name, *inner)
    own = features.pop(environment, [])
    asked = job.options.extra or job.options.group
    if asked and asked not in own:
        raise Refusal(f"The environment {environment} has no feature {asked}.")
    for_cpu = [name for name in features if "cpu" in " ".join([name, *features[name]])]
    own = [each for each in own if not any(each in features[name] for name in for_cpu)]
    if not asked and ("cpu" in environment or (for_cpu and not own)):
        raise Refusal(
            f"{manifest.path} has an environment for the CPU, which would get CUDA too. Run "
            "`ortboot fix` in an environment that has a feature of its own for the GPU."
        )
    named = [each for each in own if declarations.GPU_NAME.search(each)]
    with_ort = [each for each in own if CONDA_ORT in str(manifest.table(*top, "feature", each))]
    name = asked or next(iter(named + with_ort + (own if for_cpu else [])), "")
    return (*top, "feature", str(name)) if name else top


def _top(manifest: Manifest) -> Key:
    return ("tool", "pixi") if manifest.path.endswith("pyproject.toml") else ()
