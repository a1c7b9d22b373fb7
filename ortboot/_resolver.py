"""Choosing one copy of every library that ONNX Runtime needs. Reads files; changes nothing."""

from __future__ import annotations

import os
from itertools import chain, takewhile, tee
from typing import Iterable, Iterator, NamedTuple, Sequence

from . import _candidates, _catalog, _needs
from ._candidates import Candidate, File, Flaw
from ._errors import OrtbootError, error, is_ignored
from ._host import Host, list_folder
from ._needs import Need
from ._runtime import Runtime
from ._search import Folder, loader_folders


class Library(NamedTuple):
    name: str
    path: str
    source: str


class Rejection(NamedTuple):
    path: str
    reason: str


class Plan(NamedTuple):
    """What `preload()` loads, in order; what it turned down; and what stands in its way."""

    libraries: tuple[Library, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[OrtbootError, ...] = ()


class Resolver:
    def __init__(self, host: Host, runtime: Runtime, folders: Iterable[Folder]) -> None:
        self.host, self.runtime = host, runtime
        self._folders = iter(folders)
        self._in_process = _candidates.loaded_copies(host)
        self._files: dict[str, File] = {}
        self._flaws: dict[Need, list[Flaw]] = {}
        self._unmet: list[Need] = []
        self._notes: list[str] = []

    def resolve(self, needs: Sequence[Need]) -> tuple[Plan, tuple[File, ...]]:
        queue = list(needs)
        while queue:
            need = queue.pop(0)
            met = all(name.lower() in self._files for name in need.names)
            if met or any(set(need.names) <= set(other.names) for other in self._unmet):
                continue
            candidate = self._choose(need)
            if not candidate or candidate.flaw:
                self._unmet.append(need)
            if candidate:
                self._notes += candidate.notes
                self._files.update((file.name.lower(), file) for file in candidate.files)
                queue[:0] = self._dependencies(need, candidate)

        files = _in_load_order(self._files)
        files = tuple(file for file in files if not _found_later(file, files, self.host))
        flaws = [flaw for flaws in self._flaws.values() for flaw in flaws]
        for need in self._unmet:
            if not need.required:
                self._notes.append(f"No usable {need.names[-1]} was found; few models need it.")
        plan = Plan(
            tuple(Library(file.name, file.path, file.source) for file in files),
            tuple(dict.fromkeys(Rejection(flaw.path, flaw.reason) for flaw in flaws)),
            tuple(self._notes),
            tuple(self._problems()),
        )
        return plan, files

    def folders(self) -> Iterator[Folder]:
        self._folders, copy = tee(self._folders)
        return copy

    def _choose(self, need: Need) -> Candidate | None:
        """The first sound copy; failing that, one whose flaw the user has waived."""
        flaws, waived = self._flaws.setdefault(need, []), None
        for found in self._copies(need):
            candidate = _candidates.judge(
                need, found, self.host, self.runtime.cuda, self._in_process
            )
            if candidate.also and self._choose(Need("cublas", candidate.also)):
                candidate = candidate._replace(flaw=None)
            if not candidate.flaw:
                self._note_torch_conflict(need, candidate)
                return candidate
            flaws.append(candidate.flaw)
            if not waived and candidate.flaw.waivable and is_ignored(candidate.flaw.code):
                waived = candidate
        return waived

    def _copies(self, need: Need) -> Iterator[dict[str, tuple[str, Folder]]]:
        held = {name: self._in_process(name) for name in need.names if self._in_process(name)}
        homes = [Folder(os.path.dirname(path), "beside loaded") for path in held.values()]
        if len(held) == len(need.names):  # there is nothing left to choose
            loaded = {name: (path, home) for (name, path), home in zip(held.items(), homes)}
            yield {**_candidates.gather(need, homes), **loaded}
            return
        seen, second_best = set(), []
        for folder in chain(homes, self.folders()):
            found = _candidates.gather(need, [folder])
            if found and os.path.realpath(folder.path) not in seen:
                seen.add(os.path.realpath(folder.path))
                if _candidates.is_stray(need, folder, self.runtime.cuda):
                    second_best.append(found)
                else:
                    yield found
        yield from second_best
        # A family spread over folders is not our choice, but the loader would put it together.
        found = _candidates.gather(need, [folder for folder in self.folders() if folder.loader])
        if len({os.path.realpath(folder.path) for _, folder in found.values()}) > 1:
            yield found

    def _dependencies(self, need: Need, candidate: Candidate) -> list[Need]:
        binaries = [file.binary for file in candidate.files if file.binary]
        names = [name for binary in binaries for name in binary.needed + binary.delayed]
        others = [name for name in names if _catalog.family_of(name) != need.family]
        return _needs.group(self.host.system, [*candidate.also, *others], need.required)

    def _note_torch_conflict(self, need: Need, chosen: Candidate) -> None:
        ours = chosen.files[-1]
        if ours.source == "loaded":
            return
        for folder in self.folders():
            theirs = os.path.join(folder.path, ours.name)
            if folder.torch and os.path.exists(theirs):
                if not os.path.samefile(theirs, ours.path):
                    self._notes.append(
                        f"torch expects {theirs} but will get {ours.path}, and may fail to import."
                    )
                return
            if not folder.torch and folder.source not in ("search_paths", "ORTBOOT_PATH"):
                return

    def _problems(self) -> Iterator[OrtbootError]:
        """One error for each kind of fault, naming every library that has it."""
        unmet = [need for need in self._unmet if need.required]
        others = {need: self._other_versions(need) for need in unmet if not self._flaws[need]}
        # A stray CUDA runtime, which many programs bring along, is not a stack of another major.
        other_stack = all(others.values()) and {"cublas", "cudnn"} & {n.family for n in others}
        faults: dict[str, list[Need]] = {}
        for need in unmet:
            absent_code = "library-mismatch" if other_stack else "library-missing"
            code = self._flaws[need][0].code if self._flaws[need] else absent_code
            faults.setdefault(code, []).append(need)

        extras = [need.family for need in self._unmet if not need.required]
        for code, needs in faults.items():
            flaws = [flaw for need in needs for flaw in self._flaws[need]]
            firsts = [(need, next(iter(self._flaws[need]), None)) for need in needs]
            names = [name for n, flaw in firsts for name in (flaw and flaw.absent) or n.headline]
            evidence = [f"{flaw.path} {flaw.reason}." for flaw in flaws]
            evidence += [f"{others[n]} is another version." for n in needs if others.get(n)]
            if code == "library-missing":
                sources = dict.fromkeys(["wheel", *(folder.source for folder in self.folders())])
                evidence.append(f"Looked in: {', '.join(sources)}. `ortboot doctor -v` lists all.")
            yield error(
                code,
                f"{self.runtime} needs {', '.join(names)}, but {_VERDICTS[code]}.",
                *evidence,
                families=[need.family for need in needs] + extras,
                predicted=all(flaw.waivable for _, flaw in firsts if flaw),
            )

    def _other_versions(self, need: Need) -> str:
        wanted = need.names[-1]
        for folder in self.folders():
            for name in list_folder(folder.path):
                same = _catalog.split(name).stem == _catalog.split(wanted).stem
                if same and _catalog.major_of(name) not in (0, 32, _catalog.major_of(wanted)):
                    return os.path.join(folder.path, name)
        return ""


_VERDICTS = {
    "library-missing": "no copy was found",
    "library-mismatch": "what was found is for another version",
    "library-broken": "what was found cannot be loaded",
}


def _found_later(file: File, files: Sequence[File], host: Host) -> bool:
    """nvJitLink is slow to load, and only cuFFT opens it. From its own folder it needs no help."""
    if _catalog.family_of(file.name) != "nvjitlink" or file.required or file.source == "loaded":
        return False
    folder = os.path.dirname(file.path)
    binaries = [(other.path, other.binary) for other in files if other.binary]
    own_way = any(
        _catalog.family_of(os.path.basename(path)) == "cufft"
        and os.path.dirname(path) == folder
        and "$ORIGIN" in binary.search_path
        for path, binary in binaries
    )
    linked = any(file.name in binary.needed for _, binary in binaries)
    # The loader tries LD_LIBRARY_PATH before that folder.
    rivals = takewhile(lambda place: place.source == "LD_LIBRARY_PATH", loader_folders(host))
    rivalled = any(os.path.exists(os.path.join(place.path, file.name)) for place in rivals)
    return own_way and not linked and not rivalled


def _in_load_order(files: dict[str, File]) -> tuple[File, ...]:
    """Dependencies first: otherwise the loader fetches its own choice of copy for them."""
    families = list(_catalog.FAMILIES)
    ordered: dict[str, File] = {}
    entered = set()

    def visit(name: str) -> None:
        if name in files and name not in entered:
            entered.add(name)
            binary = files[name].binary
            for dependency in binary.needed if binary else ():
                visit(dependency.lower())
            ordered[name] = files[name]

    def rank(name: str) -> int:
        return families.index(_catalog.family_of(name) or "tensorrt")

    for name in sorted(files, key=rank):
        visit(name)
    return tuple(ordered.values())
