"""Choosing one copy of every library that ONNX Runtime needs."""

from __future__ import annotations

import itertools
import os
from typing import Iterator, Mapping, NamedTuple, Sequence

from ortboot._data import libraries
from ortboot._data.releases import PROVIDER_FILES
from ortboot._errors import Problem, ignored_codes, is_waived, root_cause_first, waiver_note
from ortboot._libraries import candidates, needs, ort_problems
from ortboot._libraries.candidates import Candidate, Copy, Flaw, Place
from ortboot._libraries.needs import Need
from ortboot._libraries.plan import (
    ALREADY_LOADED,
    LibraryFile,
    LibraryRequest,
    Plan,
    Rejection,
    Resolution,
    to_libraries,
)
from ortboot._libraries.search import GIVEN_SOURCES, Folder, Search
from ortboot._system import loader_path, modules
from ortboot._system.host import Host, path_entries
from ortboot._system.ort_install import OrtInstall


class WithoutTorch(NamedTuple):
    """Take torch's libraries only on their merits, and its cuDNN not at all if that is named."""

    cudnn_folder: str = ""
    reason: str = ""  # completes a sentence that starts with the folder


def resolve(
    request: LibraryRequest, host: Host, ort: OrtInstall, without_torch: WithoutTorch | None = None
) -> Resolution:
    search = Search(host, ort, request.search_paths)
    chooser = _Chooser(host, ort, search, without_torch)
    problems = list(ort_problems.problems(ort, host))
    chooser.meet(needs.needs_of(host.system, ort, request))
    problems += chooser.problems()
    if ort.provider:
        problems += _other_problems(request, host, ort)
    waived = tuple(problem for problem in problems if is_waived(problem, host.env))
    standing = root_cause_first(problem for problem in problems if problem not in waived)

    notes = (
        *_useless_paths(request, host),
        *ort_problems.notes(ort, problems),
        *chooser.notes(),
        *(waiver_note(problem) for problem in waived),
    )
    files = chooser.files()
    plan = Plan(to_libraries(files), chooser.rejected(), notes)
    on_loan = 0 if without_torch else _on_loan_from_torch(files, host, ort, search)
    return Resolution(request, host, ort, files, plan, standing, waived, on_loan)


def _on_loan_from_torch(
    files: Sequence[LibraryFile], host: Host, ort: OrtInstall, search: Search
) -> int:
    site = modules.torch_site(host)
    cuda = modules.torch_cuda_major(site) if site else 0
    runs_wherever_ort_does = (
        cuda == ort.cuda and cuda not in libraries.CUDAS_WHOSE_CUDNN_DROPPED_GPUS
    )
    if not cuda or runs_wherever_ort_does or host.torch_is_imported:
        return 0
    folders = search.torch_folders()
    for file in files:
        is_shared = libraries.family_of(file.name) in libraries.SAME_NAME_IN_EVERY_CUDA
        was_our_choice = file.source not in (ALREADY_LOADED, *GIVEN_SOURCES)
        if is_shared and was_our_choice and os.path.dirname(file.path) in folders:
            return cuda
    return 0


def _useless_paths(request: LibraryRequest, host: Host) -> Iterator[str]:
    for path in request.search_paths:
        if not os.path.isdir(path):
            yield f"search_paths: {path} is not a folder."
    for entry in filter(None, path_entries(host.env, "ORTBOOT_PATH")):
        path = os.path.expanduser(entry)
        if not (os.path.isabs(path) and os.path.isdir(path)):
            yield f"ORTBOOT_PATH: {entry} is not the absolute path of a folder."


def _other_problems(request: LibraryRequest, host: Host, ort: OrtInstall) -> Iterator[Problem]:
    if request.tensorrt and not ort.tensorrt:
        name = PROVIDER_FILES[host.system].format("tensorrt")
        yield Problem("library-missing", f"{ort} has no usable {name}.")
    if host.system == "windows":
        yield from ort_problems.msvc_problems(ort, host)


class _Chooser:
    def __init__(
        self, host: Host, ort: OrtInstall, search: Search, without_torch: WithoutTorch | None
    ) -> None:
        self._host, self._ort, self._search, self._without_torch = host, ort, search, without_torch
        self._unread_folders = search.folders()
        if without_torch:
            self._unread_folders = (folder._replace(torch=False) for folder in search.folders())
        self._files: dict[str, LibraryFile] = {}  # by lower-case name, as Windows ignores case
        self._flaws: dict[Need, list[Flaw]] = {}
        self._unmet: list[Need] = []
        self._notes: list[str] = []

    def meet(self, wanted: Sequence[Need]) -> None:
        """Choose a copy for each need, and then for whatever that copy needs."""
        for need in wanted:
            if self._is_settled(need):
                continue
            candidate = self._choose(need)
            if not candidate or candidate.flaw:
                self._unmet.append(need)
            if candidate:
                self._notes += candidate.notes
                self._files.update({file.name.lower(): file for file in candidate.files})
                self.meet(self._dependencies(need, candidate))

    def files(self) -> tuple[LibraryFile, ...]:
        files = _in_load_order(self._files)
        return tuple(file for file in files if not _is_left_to_cufft(file, files, self._host))

    def rejected(self) -> tuple[Rejection, ...]:
        flaws = itertools.chain.from_iterable(self._flaws.values())
        return tuple(dict.fromkeys(Rejection(flaw.path, flaw.reason) for flaw in flaws))

    def notes(self) -> list[str]:
        absent = [need.front for need in self._unmet if not need.required]
        return self._notes + [f"No usable {name} was found; few models need it." for name in absent]

    def problems(self) -> list[Problem]:
        if not any(need.required for need in self._unmet):
            return []
        from ortboot._libraries import problems as library_problems

        unmet = {need: self._flaws[need] for need in self._unmet}
        folders, closed = list(self._folders()), self._search.closed_folders()
        return library_problems.problems(self._ort, unmet, folders, closed)

    def _folders(self) -> Iterator[Folder]:
        """The search from its start, with no folder looked for twice."""
        self._unread_folders, folders = itertools.tee(self._unread_folders)
        return folders

    def _is_settled(self, need: Need) -> bool:
        if all(name.lower() in self._files for name in need.names):
            return True
        return any(set(need.names) <= set(other.names) for other in self._unmet)

    def _choose(self, need: Need) -> Candidate | None:
        """The first sound copy; failing that, the first whose flaw the user has waived."""
        flaws, waived = self._flaws.setdefault(need, []), []
        for copy in self._copies(need):
            candidate = candidates.judge(need, copy, self._host, self._ort.cuda)
            if candidate.cured_by and self._choose(Need("cublas", candidate.cured_by)):
                candidate = candidate._replace(flaw=None)
            candidate = candidate._replace(flaw=self._shunned(need, copy) or candidate.flaw)
            if not candidate.flaw:
                self._note_if_torch_expects_another(candidate.files[-1])
                return candidate
            flaws.append(candidate.flaw)
            if candidate.flaw.waivable and candidate.flaw.code in ignored_codes(self._host.env):
                waived.append(candidate)
        return waived[0] if waived else None

    def _shunned(self, need: Need, copy: Copy) -> Flaw | None:
        if not self._without_torch or need.family != "cudnn":
            return None
        folder, reason = self._without_torch
        is_there = any(place.folder.path == folder for place in copy.values())
        return Flaw("library-mismatch", folder, reason) if is_there else None

    def _copies(self, need: Need) -> Iterator[Copy]:
        in_process: Copy = {}
        for name in need.names:
            path = candidates.loaded_copy(name, self._host)
            if path:
                in_process[name] = Place(path, Folder(os.path.dirname(path), "beside loaded"))
        homes = [place.folder for place in in_process.values()]
        if len(in_process) == len(need.names):  # there is nothing left to choose
            yield {**candidates.gather(need, homes), **in_process}
            return

        seen, second_best = set(), []
        for folder in itertools.chain(homes, self._folders()):
            copy = candidates.gather(need, [folder])
            if not copy:
                continue
            real_path = os.path.realpath(folder.path)
            if real_path in seen:
                continue
            seen.add(real_path)
            if candidates.is_stray(need, folder, self._ort.cuda):
                second_best.append(copy)
            else:
                yield copy
        yield from second_best

        # A family spread over folders is not our choice, but the loader would put it together.
        copy = candidates.gather(need, [folder for folder in self._folders() if folder.loader])
        if len({os.path.realpath(place.folder.path) for place in copy.values()}) > 1:
            yield copy

        own = self._ort.rtx_bundled_cudart
        if own and need.names == (self._ort.rtx_cudart,):
            yield {need.front: Place(own, Folder(os.path.dirname(own), "plugin"))}

    def _dependencies(self, need: Need, candidate: Candidate) -> list[Need]:
        names = list(candidate.cured_by)
        for file in candidate.files:
            if file.binary:
                names += file.binary.needed + file.binary.delayed
        others = [name for name in names if libraries.family_of(name) != need.family]
        return needs.group(self._host.system, others, required=need.required)

    def _note_if_torch_expects_another(self, ours: LibraryFile) -> None:
        if ours.source == ALREADY_LOADED:
            return
        for folder in self._folders():
            if not folder.torch and folder.source not in GIVEN_SOURCES:
                return  # the search is past torch's folders
            theirs = os.path.join(folder.path, ours.name)
            if folder.torch and os.path.exists(theirs):
                if not os.path.samefile(theirs, ours.path):
                    self._notes.append(
                        f"torch expects {theirs} but will get {ours.path}, and may fail to import."
                    )
                return


def _in_load_order(files: Mapping[str, LibraryFile]) -> list[LibraryFile]:
    """Dependencies first: otherwise the loader fetches its own choice of copy for them."""
    families = list(libraries.FAMILIES)
    ordered, visited = [], set()

    def visit(name: str) -> None:
        if name in files and name not in visited:
            visited.add(name)
            for dependency in files[name].needed:
                visit(dependency.lower())
            ordered.append(files[name])

    def rank(name: str) -> int:
        # Only TensorRT's builder resources belong to no family.
        return families.index(libraries.family_of(name) or "tensorrt")

    for name in sorted(files, key=rank):
        visit(name)
    return ordered


def _is_left_to_cufft(file: LibraryFile, files: Sequence[LibraryFile], host: Host) -> bool:
    """nvJitLink is slow to load, and only cuFFT opens it. From its own folder it needs no help."""
    if libraries.family_of(file.name) != "nvjitlink":
        return False
    if file.required or file.source == ALREADY_LOADED:
        return False
    if any(file.name in other.needed for other in files):
        return False
    # The loader tries LD_LIBRARY_PATH before cuFFT's own folder.
    for folder in loader_path.library_path(host):
        if os.path.exists(os.path.join(folder, file.name)):
            return False
    return any(
        libraries.family_of(other.name) == "cufft"
        and os.path.dirname(other.path) == os.path.dirname(file.path)
        and other.binary is not None
        and "$ORIGIN" in other.binary.search_path
        for other in files
    )
