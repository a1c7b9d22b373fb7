"""Reading and editing pyproject.toml and pixi.toml, with their comments and their order kept."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Tuple

import tomlkit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Comment, InlineTable, Table, Whitespace

from ortboot._fix.files import declarations, text
from ortboot._fix.files.declarations import Scope, outside
from ortboot._fix.plan import MARK, Refusal, Write
from ortboot._system.packages import parse_requirement

Key = Tuple[str, ...]
UV, POETRY = ("tool", "uv"), ("tool", "poetry")
CONSTRAINTS, OVERRIDES = (*UV, "constraint-dependencies"), (*UV, "override-dependencies")
EMPTY_TABLE_OF_UV = re.compile(r"\n\[tool\.uv(\.sources)?\]\n(?=\s*(\[|\Z))")


class Declaration(NamedTuple):
    """A requirement, as a string in an array or as an entry in a table of Poetry or pixi."""

    requirement: Requirement
    holder: Any
    key: Any  # This is an index or a name.
    comment: str = ""

    @property
    def is_ours(self) -> bool:
        return self.comment.startswith(MARK)

    @property
    def is_optional(self) -> bool:
        value = self.holder[self.key]
        return isinstance(value, dict) and bool(value.get("optional"))

    def leave_to_others(self, scope: Scope, marker_key: str = "markers") -> None:
        """Change it so that it holds only outside a scope."""
        value = self.holder[self.key]
        if isinstance(value, dict):
            value[marker_key] = outside(scope.here, value.get(marker_key))
        elif isinstance(self.holder, dict):
            self.holder[self.key] = inline({"version": value, marker_key: outside(scope.here)})
        else:
            self.holder[self.key] = declarations.left_to_others(value, self.requirement, scope)

    def restore(self, scope: Scope) -> None:
        """Undo `leave_to_others`, if that was done."""
        value = self.holder[self.key]
        if not declarations.was_left(self.requirement, scope):
            return
        if isinstance(value, str):
            self.holder[self.key] = declarations.restored(value)
            return
        entry = {**value, "markers": declarations.restored(f"; {value['markers']}")[2:]}
        entry = {key: each for key, each in entry.items() if each}
        is_plain = list(entry) == ["version"] and isinstance(self.holder, dict)
        self.holder[self.key] = entry["version"] if is_plain else inline(entry)


class Manifest:
    """A TOML file. A key is given as its parts, such as "project", "dependencies"."""

    def __init__(self, path: str, may_be_new: bool = False) -> None:
        self.path, self.folder = path, os.path.dirname(path)
        self._is_new = may_be_new and not os.path.exists(path)
        self._file = text.TextFile(path, b"", "") if self._is_new else text.read(path)
        if b"\r" in self._file.content and b"\n" not in self._file.content:
            raise Refusal(f"{path} ends its lines with CR alone, which TOML does not allow.")
        self._document = parse_toml(self._file.text, f"{path} cannot be parsed")
        self._unedited = self.text

    @property
    def text(self) -> str:
        return tomlkit.dumps(self._document)

    def get(self, *key: str, kind: type = object) -> Any:
        """Return a value, or None if there is none. Refuse one that is of another kind."""
        parent = self.table(*key[:-1]) if key[:-1] else self._document
        value = parent.get(key[-1])
        if value is not None and not isinstance(value, kind):
            noun = "an array" if kind is list else "a table"
            raise Refusal(f"{self.path}: {'.'.join(key)} is not {noun}.")
        return value

    def table(self, *key: str) -> Any:
        return self.get(*key, kind=dict) or {}

    def array(self, *key: str) -> Any:
        return self.get(*key, kind=list) or []

    def entries(self, *key: str) -> list[dict[str, Any]]:
        """Return a copy of the tables under a key, which may hold one or an array of them."""
        value = self.get(*key) or []
        values = value if isinstance(value, list) else [value]
        return [dict(each) for each in values if isinstance(each, dict)]

    def as_spelt(self, *key: str) -> Key:
        """Return a key whose last part is the name of an extra or a group, as the file has it."""
        same = (name for name in self.table(*key[:-1]) if canonicalize_name(name) == key[-1])
        return (*key[:-1], next(same, key[-1]))

    def builds_a_package(self) -> bool:
        has_setup_py = os.path.exists(os.path.join(self.folder, "setup.py"))
        return has_setup_py or self.get("build-system") is not None

    def set(self, *key: str, value: object, comment: str = "") -> None:
        """Set a value. A table that does not exist yet goes at the end of the file."""
        if self.get(*key[:-1], kind=dict) is None:
            heading = tomlkit.key(key[:-1]).as_string()
            longer = f"{self.text.rstrip()}\n\n[{heading}]\n".lstrip("\n" if self._is_new else "")
            self._document = parse_toml(longer, f"{self.path} cannot take the table [{heading}]")
        table, item = self.get(*key[:-1]), tomlkit.item(value)
        if comment and isinstance(table, InlineTable):
            raise Refusal(f"{self.path}: write {'.'.join(key[:-1])} as a table with a heading.")
        if comment:
            item.trivia.comment_ws, item.trivia.comment = "  ", comment
        # The comments at the end of a table are about the next one, so they stay below.
        body, below = table.value.body if isinstance(table, Table) else [], []
        while body and isinstance(body[-1][1], (Comment, Whitespace)):
            below.append(body.pop())
        table[key[-1]] = item
        body.extend(reversed(below))

    def add(self, *key: str, items: Sequence[str], comment: str) -> None:
        """Append to an array, or make one on a single line if there is none."""
        if self.get(*key) is None:
            self.set(*key, value=items, comment=comment)
        else:
            self.append(*key, items=items, comment=comment)

    def append(self, *key: str, items: Sequence[object], comment: str) -> None:
        """Add items to an array, each on a line of its own with a comment."""
        array = self.get(*key, kind=list) or tomlkit.array("[\n]")
        if not re.search(r"\n[ \t]*\]$", array.as_string()):
            array.multiline(True)
        start, _, end = array.as_string().rpartition("\n")
        if array:  # The last item needs a comma after it.
            head, last, tail = start.rpartition(array[-1].as_string())
            start = head + last + ("" if re.match(r"(\s|#.*)*,", tail) else ",") + tail
        indent = [end[:-1] + "    ", *re.findall(r"^([ \t]+)[\"'{]", start, re.MULTILINE)][-1]
        lines = [f"{indent}{tomlkit.item(item).as_string()},  {comment}" for item in items]
        if lines:
            self.set(*key, value=tomlkit.array("\n".join([start, *lines, end])))

    def declarations(self, *key: str) -> list[Declaration]:
        """Return what an array or a table declares, last first, so that any can be removed."""
        holder = self.get(*key)
        if isinstance(holder, dict):
            return [each for name in holder for each in _entries(holder, name)][::-1]
        found, written = [], holder.as_string() if self.array(*key) else ""
        for index, item in enumerate(self.array(*key)):
            requirement = parse_requirement(item.strip()) if isinstance(item, str) else None
            if requirement:
                after = re.escape(item.as_string()) + r",?[ \t]*(#.*)"
                comments = re.findall(after, written)
                comments += [holder.trivia.comment] if len(holder) == 1 else []
                found.append(Declaration(requirement, holder, index, "".join(comments[:1])))
        return found[::-1]

    def writes(self) -> list[Write]:
        """Return the step that saves the edits, if there are any."""
        if self.text == self._unedited:
            return []
        writes = self._file.edited(EMPTY_TABLE_OF_UV.sub("", self.text))
        return [each._replace(before=None) for each in writes] if self._is_new else writes


def parse_toml(content: str, complaint: str) -> Any:
    try:
        return tomlkit.parse(content)
    except TOMLKitError as cause:
        raise Refusal(f"{complaint}: {cause}") from cause


def inline(entry: Mapping[str, object]) -> Any:
    """Return a table that is written on one line."""
    pairs = (f"{key} = {tomlkit.item(value).as_string()}" for key, value in entry.items())
    return tomlkit.value(f"{{ {', '.join(pairs)} }}")


def inline_array(entries: Sequence[Mapping[str, object]]) -> Any:
    """Return an array of inline tables, which are each on their own line if there are several."""
    array = tomlkit.array().multiline(len(entries) > 1)
    array.extend(map(inline, entries))
    return array


def _entries(table: Any, name: str) -> Iterator[Declaration]:
    """Yield what a table of Poetry or pixi declares under one name."""
    value = table[name]
    comment = value.trivia.comment if hasattr(value, "trivia") else ""
    places: list[tuple[Any, Any]] = [(table, name)]
    if isinstance(value, list):
        places = [(value, index) for index in range(len(value))]
    for holder, key in places:
        entry = holder[key] if isinstance(holder[key], dict) else {"version": holder[key]}
        extras = ",".join(map(str, entry.get("extras", ())))
        marker = _marker(entry)
        start, end = f"{name}[{extras}]", f"; {marker}" if marker else ""
        versions = (
            f" @ {entry['url']} " if "url" in entry else specifier_of(entry.get("version", ""))
        )
        requirement = parse_requirement(start + versions + end)
        if requirement:
            yield Declaration(requirement, holder, key, comment)


def _marker(entry: Mapping[str, Any]) -> str:
    """Translate the keys that limit an entry to some platforms or Pythons."""
    python = parse_requirement(f"python{specifier_of(entry.get('python', ''))}")
    bounds = sorted(python.specifier, key=str) if python else []
    parts = [f"python_full_version {each.operator} '{each.version}'" for each in bounds]
    parts += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
    parts += [f"({entry[key]})" for key in ("markers", "env-markers") if key in entry]
    return " and ".join(parts)


def specifier_of(version: object) -> str:
    """Translate a version of Poetry or conda, such as "^1.20", "~1.20.1" or "1.20.*"."""
    words = str(version).strip()
    words = re.sub(r"^\^\s*([1-9]\d*)(.*)", lambda m: f">={m[1]}{m[2]},<{int(m[1]) + 1}", words)
    words = re.sub(r"^~\s*(\d+(?:\.\d+)?)(.*)", r">=\1\2,==\1.*", words)
    words = f"=={words}" if words[:1].isdecimal() else words
    # The project's tool judges a version that has no equivalent, such as "*" or "1 || 2".
    return words if words[:1] in "<>=!~" and parse_requirement(f"a{words}") else ""
