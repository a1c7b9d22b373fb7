"""Reading and editing a project's TOML, with its comments and its order kept."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, Mapping

import tomlkit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable, Table

from ortboot._fix.files import line_ends
from ortboot._fix.files.declarations import OUR_NAME, Revision
from ortboot._fix.files.markers import both, parse_marker
from ortboot._fix.projects import Manifest
from ortboot._fix.steps import Unreadable, Write
from ortboot._system.packages import parse_requirement

MAIN = ("project", "dependencies")
OPTIONAL = ("project", "optional-dependencies")
GROUPS = ("dependency-groups",)
UV_LISTS = ("dev-dependencies", "constraint-dependencies", "override-dependencies")
# Deleting a value would take its comment along, so it is marked, and its line is cut down later.
DROPPED = "dropped by ortboot"
DROPPED_LINE = re.compile(rf'^([ \t]*).*"{DROPPED}",?[ \t]*(#.*)?\n?', re.MULTILINE)


class Pyproject:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        try:
            self._document = tomlkit.parse(
                manifest.content.decode("utf-8-sig").replace("\r\n", "\n")
            )
        except (UnicodeDecodeError, TOMLKitError) as cause:
            raise Unreadable(f"{manifest.path} cannot be parsed: {cause}") from cause
        self._text = tomlkit.dumps(self._document)

    @property
    def name(self) -> str:
        name = self.text("project", "name") or self.text("tool", "poetry", "name")
        return canonicalize_name(name)

    def text(self, *path: str) -> str:
        return str(self._get(path, str, "a string") or "")

    def array(self, *path: str) -> Any:
        """An empty list if there is none."""
        found = self._get(path, list, "an array")
        return [] if found is None else found

    def table(self, *path: str) -> Any:
        found = self._get(path, dict, "a table")
        return {} if found is None else found

    def set(self, *path: str, value: object) -> None:
        container: Any = self._document
        for depth, key in enumerate(path[:-1], start=1):
            if key not in container:
                container[key] = tomlkit.table(is_super_table=depth < len(path) - 1)
            container = container[key]
        container[path[-1]] = value

    def one_item_a_line(self, *path: str) -> None:
        """Otherwise tomlkit, which Poetry uses too, may append to an array inside a comment."""
        if self.array(*path):
            self.array(*path).multiline(True)
            self._document = tomlkit.parse(tomlkit.dumps(self._document))

    def requirements(self, *path: str) -> list[Requirement]:
        return _parsed(self.array(*path))

    def every_requirement(self) -> list[Requirement]:
        return [each for path in self._lists() for each in self.requirements(*path)]

    def revise(self, revision: Revision) -> None:
        for path in list(self._lists()):
            # A project's own extra for the CPU is for those who ask for it.
            is_optional = path[: len(OPTIONAL)] == OPTIONAL
            applied = revision._replace(only_elsewhere=frozenset()) if is_optional else revision
            _revise_list(self.array(*path), applied)

    def entries(self, *path: str) -> list[Any]:
        """The tables that declare one dependency, as Poetry and pixi write them."""
        value = self.table(*path[:-1]).get(path[-1], [])
        values = value if isinstance(value, list) else [value]
        entries = [each if isinstance(each, dict) else {"version": str(each)} for each in values]
        if not all(isinstance(entry.get("extras", []), list) for entry in entries):
            raise Unreadable(f"{self._manifest.path}: the extras of {path[-1]} are not an array")
        return entries

    def requirements_in_table(self, path: tuple[str, ...]) -> list[Requirement]:
        """With their extras and markers only, as Poetry's versions have a syntax of their own."""
        texts = []
        for name in self.table(*path):
            for entry in self.entries(*path, name):
                extras, marker = ",".join(map(str, entry.get("extras", ()))), entry.get("markers")
                if not entry.get("optional"):
                    texts.append(f"{name}[{extras}]; {marker}" if marker else f"{name}[{extras}]")
        return _parsed(texts)

    def revise_table(self, path: tuple[str, ...], revision: Revision, marker_key: str) -> None:
        table = self.table(*path)
        for key in list(table):
            name, entries = canonicalize_name(key), self.entries(*path, key)
            if name in revision.drop:
                is_a_line = not isinstance(table, InlineTable) and not isinstance(table[key], Table)
                if is_a_line:
                    table[key] = DROPPED
                else:
                    del table[key]
                continue
            for entry in entries:
                _revise_entry(name, entry, revision, marker_key)
            if isinstance(table[key], str) and entries != self.entries(*path, key):
                [entry] = entries
                table[key] = entry["version"] if len(entry) == 1 else inline_tables(entries)[0]

    def writes(self) -> list[Write]:
        """One if it has changed."""
        text, before = tomlkit.dumps(self._document), self._manifest.content
        if text == self._text:
            return []
        text = DROPPED_LINE.sub(lambda line: f"{line[1]}{line[2]}\n" if line[2] else "", text)
        return [Write(self._manifest.path, line_ends.as_in(before, text.encode()), before)]

    def _lists(self) -> Iterator[tuple[str, ...]]:
        yield MAIN
        for table in (OPTIONAL, GROUPS):
            yield from ((*table, name) for name in self.table(*table))
        yield from (("tool", "uv", name) for name in UV_LISTS)

    def _get(self, path: tuple[str, ...], kind: type, kind_in_words: str) -> Any:
        parent = self.table(*path[:-1]) if len(path) > 1 else self._document
        found = parent.get(path[-1])
        if found is not None and not isinstance(found, kind):
            raise Unreadable(f"{self._manifest.path}: {'.'.join(path)} is not {kind_in_words}")
        return found


def inline_tables(entries: Iterable[Mapping[str, object]]) -> Any:
    array = tomlkit.array().multiline(True)
    for entry in entries:
        table = tomlkit.inline_table()
        table.update(entry)
        array.append(table)
    return array


def _revise_entry(name: str, entry: Any, revision: Revision, marker_key: str) -> None:
    marker, extras = str(entry.get(marker_key, "")), [*map(str, entry.get("extras", ()))]
    if not revision.scope.overlaps(parse_marker(marker)):
        return
    if name == OUR_NAME and revision.of_our_extras(extras) != extras:
        entry["extras"] = revision.of_our_extras(extras)
    is_required_here = revision.scope.includes(parse_marker(marker)) and not entry.get("optional")
    if name in revision.only_elsewhere and is_required_here:
        entry[marker_key] = both(marker, revision.scope.elsewhere)
    versions = revision.of_versions(name, str(entry.get("version", "")))
    if versions and "version" in entry:
        entry["version"] = versions


def _parsed(items: Iterable[object]) -> list[Requirement]:
    parsed = (parse_requirement(str(item)) for item in items if isinstance(item, str))
    return [requirement for requirement in parsed if requirement]


def _revise_list(items: Any, revision: Revision) -> None:
    for index in reversed(range(len(items))):
        old = items[index]
        if not isinstance(old, str):  # a group that includes another
            continue
        new = revision.of_requirement(str(old))
        if new and new != old:
            items[index] = new
        elif not new and "#" in items.as_string():
            items.multiline(True)[index] = DROPPED
        elif not new:
            del items[index]
