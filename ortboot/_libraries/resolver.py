"""Choosing one copy of every library that ONNX Runtime needs."""

from __future__ import annotations

import itertools
import os
from typing import Iterator, Mapping, NamedTuple, Sequence

from ortboot._data import libraries
from ortboot._errors import Problem, ignored_codes, is_waived, root_cause_first, waiver_note
from ortboot._libraries import candidates, ort_problems
from ortboot._libraries.candidates import CheckedCopy, Copy, Flaw, Location
from ortboot._libraries.plan import (
    ALREADY_LOADED,
    LibraryFile,
    LibraryRequest,
    Need,
    Plan,
    Rejection,
    Resolution,
    group_by_family,
    needs_of,
    to_libraries,
)
from ortboot._libraries.search import USER_SOURCES, Folder, Search
from ortboot._system import loader_path, modules
from ortboot._system.host import Host, path_entries
from ortboot._system.ort_install import OrtInstall


class WithoutTorch(NamedTuple):
    """An instruction to check torch's libraries as strictly as anyone else's.

    Attributes:
        cudnn_folder: If this is set, the cuDNN in that folder is rejected outright.
        reason: Why it is rejected, as the rest of a sentence that starts with the folder.
    """

    cudnn_folder: str = ""
    reason: str = ""


def resolve(
    request: LibraryRequest, host: Host, ort: OrtInstall, without_torch: WithoutTorch | None = None
) -> Resolution:
    """Choose the libraries to load for an ONNX Runtime, and list what is wrong. Load nothing."""
    problems = ort_problems.installation_problems(ort, host)

    search = Search(host, ort, request.search_paths)
    selection = _Selection(host, ort, search, without_torch)
    selection.add(needs_of(host.system, ort, request))
    files = selection.files()

    problems += selection.problems()
    if ort.provider and request.tensorrt:
        problems += ort_problems.tensorrt_problems(ort, host)
    if ort.provider and host.system == "windows":
        problems += ort_problems.msvc_problems(ort, host)
    waived = tuple(problem for problem in problems if is_waived(problem, host.env))
    remaining = root_cause_first(problem for problem in problems if problem not in waived)

    notes = (
        *_notes_on_bad_folders(request, host),
        *ort_problems.installation_notes(ort, problems),
        *selection.notes(),
        *(waiver_note(problem) for problem in waived),
    )
    plan = Plan(to_libraries(files), selection.rejected(), notes)
    torch_cuda = 0 if without_torch else _borrowed_torch_cuda(files, host, ort, search)
    return Resolution(request, host, ort, files, plan, remaining, waived, torch_cuda)


class _Selection:
    """The copies that have been chosen so far, and the flaws of those that were rejected."""

    def __init__(
        self, host: Host, ort: OrtInstall, search: Search, without_torch: WithoutTorch | None
    ) -> None:
        self._host = host
        self._ort = ort
        self._without_torch = without_torch
        self._folder_stream = search.folders()
        if without_torch:
            self._folder_stream = (each._replace(used_by_torch=False) for each in search.folders())
        # The keys are file names in lower case, because Windows ignores case.
        self._files: dict[str, LibraryFile] = {}
        self._flaws: dict[Need, list[Flaw]] = {}
        self._unmet: list[Need] = []
        self._notes: list[str] = []

    def add(self, needs: Sequence[Need]) -> None:
        """Choose a copy for each need, and then for whatever that copy needs in turn."""
        for need in needs:
            if self._was_searched_for(need):
                continue
            candidate = self._choose(need)
            if not candidate or candidate.flaw:
                self._unmet.append(need)
            if candidate:
                self._notes += candidate.notes
                self._files.update({file.name.lower(): file for file in candidate.files})
                self.add(self._dependencies(need, candidate))

    def files(self) -> tuple[LibraryFile, ...]:
        """Return the files to load, in order."""
        files = _in_load_order(self._files)
        return tuple(file for file in files if not _can_be_left_to_cufft(file, files, self._host))

    def rejected(self) -> tuple[Rejection, ...]:
        """Return each copy that was turned down, with the reason."""
        flaws = itertools.chain.from_iterable(self._flaws.values())
        return tuple(dict.fromkeys(Rejection(flaw.path, flaw.reason) for flaw in flaws))

    def notes(self) -> list[str]:
        """Return the remarks on the chosen copies, and on optional libraries that are missing."""
        absent = [need.main_name for need in self._unmet if not need.required]
        return self._notes + [f"No usable {name} was found; few models need it." for name in absent]

    def problems(self) -> list[Problem]:
        """Return the problems of the required libraries for which no sound copy was found."""
        if not any(need.required for need in self._unmet):
            return []
        # A sound installation does not pay for this import.
        from ortboot._libraries.problems import explain_unmet_needs

        unmet = {need: self._flaws[need] for need in self._unmet}
        return explain_unmet_needs(self._ort, unmet, list(self._folders()))

    def _folders(self) -> Iterator[Folder]:
        """Return the search's folders from the start, without looking any of them up again."""
        self._folder_stream, folders = itertools.tee(self._folder_stream)
        return folders

    def _was_searched_for(self, need: Need) -> bool:
        """Return whether an earlier need has already found these files, or failed to."""
        if all(name.lower() in self._files for name in need.names):
            return True
        return any(set(need.names) <= set(other.names) for other in self._unmet)

    def _choose(self, need: Need) -> CheckedCopy | None:
        """Return the first sound copy, or else the first whose flaw the user has waived."""
        flaws = self._flaws.setdefault(need, [])
        waived = []
        for copy in self._copies(need):
            candidate = self._check(need, copy)
            if not candidate.flaw:
                self._note_if_torch_expects_another(candidate.files[-1])
                return candidate
            flaws.append(candidate.flaw)
            if candidate.flaw.waivable and candidate.flaw.code in ignored_codes(self._host.env):
                waived.append(candidate)
        return waived[0] if waived else None

    def _check(self, need: Need, copy: Copy) -> CheckedCopy:
        """Check a copy's files, and then apply the two special rules for torch's cuDNN."""
        candidate = candidates.check(need, copy, self._host, self._ort.cuda)
        if candidate.extra_cublas and self._choose(Need("cublas", (candidate.extra_cublas,))):
            candidate = candidate._replace(flaw=None)
        if self._without_torch and need.family == "cudnn":
            folder, reason = self._without_torch
            if any(location.folder.path == folder for location in copy.values()):
                candidate = candidate._replace(flaw=Flaw("library-mismatch", folder, reason))
        return candidate

    def _copies(self, need: Need) -> Iterator[Copy]:
        """Yield the copies of a family that can be found, the most preferred first."""
        loaded: Copy = {}
        for name in need.names:
            path = self._host.find_loaded(name)
            if path:
                loaded[name] = Location(path, Folder(os.path.dirname(path), "beside loaded"))
        beside_loaded = [location.folder for location in loaded.values()]
        if len(loaded) == len(need.names):
            # A load cannot be undone, so there is nothing left to choose.
            yield {**candidates.find_copy(need, beside_loaded), **loaded}
            return

        yield from self._copies_in_one_folder(need, itertools.chain(beside_loaded, self._folders()))

        # ortboot would not combine several folders by choice, but the system's loader would.
        loader_folders = [folder for folder in self._folders() if folder.used_by_loader]
        copy = candidates.find_copy(need, loader_folders)
        if len({os.path.realpath(location.folder.path) for location in copy.values()}) > 1:
            yield copy

        bundled = self._ort.rtx_bundled_cudart
        if bundled and need.names == (self._ort.rtx_cudart,):
            yield {need.main_name: Location(bundled, Folder(os.path.dirname(bundled), "plugin"))}

    def _copies_in_one_folder(self, need: Need, folders: Iterator[Folder]) -> Iterator[Copy]:
        """Yield each folder's copy in order, except that another CUDA's cuRAND comes last."""
        seen = set()
        postponed = []
        for folder in folders:
            copy = candidates.find_copy(need, [folder])
            if not copy:
                continue
            real_path = os.path.realpath(folder.path)
            if real_path in seen:
                continue
            seen.add(real_path)
            if candidates.is_curand_of_another_cuda(need, folder, self._ort.cuda):
                postponed.append(copy)
            else:
                yield copy
        yield from postponed

    def _dependencies(self, need: Need, candidate: CheckedCopy) -> list[Need]:
        """Return the other families that a chosen copy needs."""
        names = [candidate.extra_cublas] if candidate.extra_cublas else []
        for file in candidate.files:
            if file.binary:
                names += file.binary.needed + file.binary.delayed
        others = [name for name in names if libraries.family_of(name) != need.family]
        return group_by_family(self._host.system, others, required=need.required)

    def _note_if_torch_expects_another(self, chosen: LibraryFile) -> None:
        """Add a note if torch has its own copy of a library, and another one was chosen."""
        if chosen.source == ALREADY_LOADED:
            return
        for folder in self._folders():
            if not folder.used_by_torch and folder.source not in USER_SOURCES:
                return  # Only the user's folders come before torch's, so the search is past them.
            torch_copy = os.path.join(folder.path, chosen.name)
            if folder.used_by_torch and os.path.exists(torch_copy):
                if not os.path.samefile(torch_copy, chosen.path):
                    self._notes.append(
                        f"torch expects {torch_copy} but will get {chosen.path}, "
                        "and may fail to import."
                    )
                return


def _in_load_order(files: Mapping[str, LibraryFile]) -> list[LibraryFile]:
    """Sort files so that each comes after those that it links.

    Otherwise the system's loader would fetch the dependencies itself, and might take other copies.
    """
    families = list(libraries.FAMILIES)
    ordered, visited = [], set()

    def visit(name: str) -> None:
        if name in files and name not in visited:
            visited.add(name)
            for dependency in files[name].needed:
                visit(dependency.lower())
            ordered.append(files[name])

    def family_position(name: str) -> int:
        # Only TensorRT's builder resources belong to no family.
        return families.index(libraries.family_of(name) or "tensorrt")

    for name in sorted(files, key=family_position):
        visit(name)
    return ordered


def _can_be_left_to_cufft(file: LibraryFile, files: Sequence[LibraryFile], host: Host) -> bool:
    """Return whether a file is an nvJitLink that cuFFT will find by itself when it needs one.

    nvJitLink is slow to load and only cuFFT opens it, so it is worth leaving out of the plan.
    """
    if libraries.family_of(file.name) != "nvjitlink":
        return False
    if file.required or file.source == ALREADY_LOADED:
        return False
    if any(file.name in other.needed for other in files):
        return False
    # The loader tries LD_LIBRARY_PATH before cuFFT's own folder.
    for folder in loader_path.ld_library_path(host):
        if os.path.exists(os.path.join(folder, file.name)):
            return False
    return any(
        libraries.family_of(other.name) == "cufft"
        and os.path.dirname(other.path) == os.path.dirname(file.path)
        and other.binary is not None
        and "$ORIGIN" in other.binary.search_path
        for other in files
    )


def _borrowed_torch_cuda(
    files: Sequence[LibraryFile], host: Host, ort: OrtInstall, search: Search
) -> int:
    """Return torch's CUDA major if the choice of its libraries may have to be revised, or 0."""
    site = modules.torch_site(host)
    cuda = modules.torch_cuda_major(site) if site else 0
    if not cuda or host.torch_is_imported:
        return 0
    if cuda == ort.cuda and cuda not in libraries.CUDAS_WHOSE_CUDNN_DROPPED_GPUS:
        return 0  # These libraries run wherever ONNX Runtime does.
    torch_folders = search.torch_folders()
    for file in files:
        is_shared = libraries.family_of(file.name) in libraries.SAME_NAME_IN_EVERY_CUDA
        was_our_choice = file.source not in (ALREADY_LOADED, *USER_SOURCES)
        if is_shared and was_our_choice and os.path.dirname(file.path) in torch_folders:
            return cuda
    return 0


def _notes_on_bad_folders(request: LibraryRequest, host: Host) -> Iterator[str]:
    """Yield a note for each folder that the user has named and the search cannot use."""
    for path in request.search_paths:
        if not os.path.isdir(path):
            yield f"search_paths: {path} is not a folder."
    for entry in filter(None, path_entries(host.env, "ORTBOOT_PATH")):
        path = os.path.expanduser(entry)
        if not (os.path.isabs(path) and os.path.isdir(path)):
            yield f"ORTBOOT_PATH: {entry} is not the absolute path of a folder."
