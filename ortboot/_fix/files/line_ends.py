"""Keeping a file's line ends and byte order mark, which editing tools make uniform."""

from __future__ import annotations

from codecs import BOM_UTF8


def as_in(original: bytes, edited: bytes) -> bytes:
    """The edited text, each line ending as it did before, and new ones as the first does."""
    mark = BOM_UTF8 if original.startswith(BOM_UTF8) else b""
    ends = dict(map(_split, reversed(_lines(original))))
    usual = b"\r\n" if original.partition(b"\n")[0].endswith(b"\r") else b"\n"
    lines = [
        text + (end and (ends.get(text) or usual)) for text, end in map(_split, _lines(edited))
    ]
    return mark + b"".join(lines)


def _lines(content: bytes) -> list[bytes]:
    if content.startswith(BOM_UTF8):
        content = content[len(BOM_UTF8) :]
    return content.splitlines(keepends=True)


def _split(line: bytes) -> tuple[bytes, bytes]:
    text = line.rstrip(b"\r\n")
    return text, line[len(text) :]
