"""Reading and editing pip's requirement files.

https://pip.pypa.io/en/stable/reference/requirements-file-format/
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence, Tuple

from packaging.requirements import Requirement

from ortboot._advice.installation import Installation
from ortboot._data.releases import GPU_WHEEL, RIVALS
from ortboot._fix.files import declarations, text
from ortboot._fix.files.declarations import PYTHONS, Scope, applies, rules_out, scope_of
from ortboot._fix.files.text import TextFile
from ortboot._fix.plan import MARK, Draft, Job
from ortboot._system.packages import dependents_of, parse_requirement

if TYPE_CHECKING:
    from ortboot._fix.files.manifest import Manifest

NEEDS_IT_TOO = (
    "{} will not give a new environment the GPU build alone, so run `ortboot fix` there too. "
    "If this one came from another file, name that with -r."
)
LOGICAL_LINE = re.compile(r"(?:.*\\\n)*.*\n?")
# A line has an indent, what it says, and then any options of that requirement and any comment.
PARTS = re.compile(r"(\s*)(-.*?(?=\s#|\s\Z|\Z)|.*?)((?:(?<!\S)#|\s+#|\s+--).*|\s*)", re.DOTALL)
OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
OUR_CUDA_EXTRA = re.compile(r"(ortboot[^\s\[]*\s*\[[^\]]*)\bcu1\d\b", re.IGNORECASE)
FIND_LINKS = ("-f", "--find-links")
INCLUDES = ("-r", "--requirement", "-c", "--constraint")
SOURCES = ("-i", "--index-url", "--extra-index-url", "--no-index", "--trusted-host", *FIND_LINKS)


class RequirementFile(NamedTuple):
    file: TextFile
    is_certain: bool  # This is False for a file that merely lies in the working directory.
    may_be_edited: bool = False

    @property
    def is_compiled(self) -> bool:
        return bool(re.search(r"--hash|auto-?generated", self.file.text))

    def requirements(self) -> list[Requirement]:
        """Return what it declares, apart from any lines of ortboot's that may be replaced."""
        lines = _lines(self.file.text)
        texts = [words for _, _, words, rest in lines if not (MARK in rest and self.may_be_edited)]
        return list(filter(None, map(parse_requirement, texts)))

    def options(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield each of some options with its value. A path starts from the file's folder."""
        for _, _, words, _ in _lines(self.file.text):
            match = OPTION.fullmatch(words.strip())
            if match and match[1] in names:
                value = match[2].strip("\"'")
                path = os.path.join(os.path.dirname(self.file.path), value)
                yield match[1], path if value and os.path.exists(path) else value

    def revised(self, draft: Draft, scope: Scope, leaving: Sequence[str]) -> list[str]:
        """Return its lines, with those that go against a draft left to other platforms."""
        lines = []
        for line, indent, words, rest in _lines(self.file.text):
            each = parse_requirement(words)
            is_ours = each and MARK in rest and scope.is_named_in(each.marker)
            if each and is_ours and declarations.is_replaced(each, draft):
                continue
            if each and applies(each) and (each.name in leaving or rules_out(each, draft)):
                line = indent + declarations.left_to_others(words, each, scope) + rest
            if words and draft.stack.releases:  # An extra such as ortboot[cu13] follows the draft.
                line = OUR_CUDA_EXTRA.sub(rf"\1cu{draft.stack.cuda}", line)
            lines.append(line)
        return [line.rstrip("\n") + "\n" for line in lines]


Line = Tuple[RequirementFile, Requirement]


def read_all(job: Job) -> list[RequirementFile]:
    """Read the files that were named, or else those that were found, and all that they include."""
    installation, named, files = job.installation, job.options.requirement_files, []
    for path in named or installation.declaring_files():
        is_beside = os.path.dirname(path) == os.path.dirname(installation.prefix)
        is_certain = bool(named) or (is_beside and installation.is_virtual)
        if path.endswith("pyproject.toml"):
            from ortboot._fix.files.manifest import Manifest  # It is slow to import.

            files.append(RequirementFile(_as_list(Manifest(path), installation), is_certain))
        else:
            file = RequirementFile(text.read(path), is_certain)
            files.append(file._replace(may_be_edited=is_certain and not file.is_compiled))
    for parent in files:  # The list grows meanwhile.
        for _, path in parent.options(INCLUDES):
            is_file = os.path.isfile(path)
            if is_file and not any(os.path.samefile(path, each.file.path) for each in files):
                files.append(RequirementFile(text.read(path), parent.is_certain))
    return files


def with_edits(
    draft: Draft, job: Job, files: Sequence[RequirementFile], has_dependents: bool
) -> tuple[Draft, list[Requirement]]:
    """Add the edits of these files to a draft. Also return the lines that go on holding here."""
    is_named = bool(job.options.requirement_files)
    lines = [(file, each) for file in files for each in filter(applies, file.requirements())]
    declared = [each for _, each in lines]
    is_synced = _is_synced({each.name for each in declared}, job.installation)
    draft = draft.with_remarks(_on_lines_out_of_reach(draft, job, lines, is_synced))
    # pip would install the GPU wheel beside whatever else brings the CPU wheel.
    keeps_cpu = (has_dependents and not is_synced) or _must_keep_cpu_line(job, files, lines)
    leaving = () if keeps_cpu else RIVALS
    moving = [each for file, each in lines if file.may_be_edited and each.name in leaving]
    staying = [each for each in declared if each not in moving]
    if not (draft.requirements or is_named or moving or any(rules_out(e, draft) for e in declared)):
        return draft, staying

    # ortboot's lines go into the first file that has to do with ONNX Runtime.
    names = {GPU_WHEEL, *leaving, *dependents_of(GPU_WHEEL, job.installation.packages, declared)}
    homes = [file for file, each in lines if each.name in names]
    homes += [file for file in files if (is_named and leaving) or MARK in file.file.text]
    home = next((file for file in homes if file.may_be_edited), None)
    scope = _scope(job, files)
    required = declarations.requirements_of(draft, job)
    ours = [f"{scope.limit(each)}  {draft.comment}\n" for each in required]
    for file in (each for each in files if each.may_be_edited):
        revised = file.revised(draft, scope, leaving) + (ours if file is home else [])
        draft = draft.with_writes(file.file.edited("".join(revised)))
    remarks = scope.remarks(PYTHONS) if home else []
    if files and (keeps_cpu or has_dependents or not home):
        remarks.append(NEEDS_IT_TOO.format(files[0].file.path))
    return draft.with_remarks(remarks), staying


def _must_keep_cpu_line(job: Job, files: Sequence[RequirementFile], lines: Sequence[Line]) -> bool:
    """Return whether the line for `onnxruntime` has to stay as it is."""
    asking = [(file, each) for file, each in lines if each.name in RIVALS and file.file.content]
    if any(not file.may_be_edited for file, _ in asking):
        return True
    if job.options.requirement_files or any(MARK in file.file.text for file in files):
        return False
    # If the GPU wheel is here in place of the file's wheel, then the file is for another machine.
    is_absent = any(not job.installation.version_of(each.name) for _, each in asking)
    return is_absent and GPU_WHEEL in job.installation.packages


def _scope(job: Job, files: Sequence[RequirementFile]) -> Scope:
    """Return this platform, with the Pythons that have the same lines for ONNX Runtime."""
    declared = [each for file in files for each in file.requirements()]
    own = [each for each in declared if not declarations.was_left(each, scope_of(job))]
    return scope_of(job, declarations.pythons_with_other_lines(own, PYTHONS))


def _on_lines_out_of_reach(
    draft: Draft, job: Job, lines: Sequence[Line], is_synced: bool
) -> Iterator[str]:
    """Refuse a line that would undo a draft and cannot be edited, or only remark on a stray one."""
    for file, each in lines:
        # A sync would keep a stand-in that has the pinned version, and remove the GPU wheel.
        is_lost = is_synced and file.is_certain and file.is_compiled and each.name in RIVALS
        if not file.may_be_edited and (is_lost or rules_out(each, draft)):
            why = f"{file.file.path} has {each}, which would undo a fix, and is not edited."
            if file.is_certain:
                raise declarations.by_hand(draft, job, f"{why} In its place, or in its source")
            yield why


def _is_synced(listed: set[str], installation: Installation) -> bool:
    """Return whether a list may be meant for a sync, which installs it without its dependencies."""
    packages = [each for name, each in installation.packages.items() if name in listed]
    needed = {each.name for one in packages if not one.is_stand_in for each in one.requirements()}
    can_sync = installation.installer.kind == "uv pip" or "pip-tools" in installation.packages
    return can_sync and needed <= listed


def _as_list(manifest: Manifest, installation: Installation) -> TextFile:
    """Return the dependencies of a pyproject.toml, with those of any extra that is installed."""
    key = ("project", "optional-dependencies")
    lines = [line.requirement for line in manifest.declarations("project", "dependencies")]
    for name in manifest.table(*key):
        extra = [line.requirement for line in manifest.declarations(*key, name)]
        lines += extra if all(installation.version_of(each.name) for each in extra) else []
    return TextFile(manifest.path, b"", "\n".join(map(str, lines)))


def _lines(content: str) -> Iterator[tuple[str, ...]]:
    """Yield each logical line, followed by its three parts."""
    for line in filter(None, LOGICAL_LINE.findall(content)):
        parts = PARTS.fullmatch(line.replace("\\\n", ""))
        assert parts, "The pattern matches any text."
        yield (line, *parts.groups())
