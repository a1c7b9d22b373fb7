"""An empty wheel under another's name, so that an installer sees no reason to fetch that one.

https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import stat
import zipfile
from typing import Iterable

from packaging.requirements import Requirement

from ortboot._data.releases import STAND_IN_MARK
from ortboot._fix.steps import Write

METADATA = "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {purpose}\n"
WHEEL = "Wheel-Version: 1.0\nGenerator: ortboot\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
READABLE_BY_ALL = (stat.S_IFREG | 0o644) << 16  # a zip keeps the mode in the upper half


def version_for(wanted: Iterable[Requirement], likely: Iterable[str]) -> str:
    """The first of the likely versions, or of those that are named, that satisfies everyone."""
    wanted = list(wanted)
    named = [
        clause.version.rstrip(".*") for each in wanted for clause in sorted(each.specifier, key=str)
    ]
    candidates = [version.partition("+")[0] for version in (*likely, *named) if version]
    for version in candidates:
        if all(each.specifier.contains(version, prereleases=True) for each in wanted):
            return version + STAND_IN_MARK
    return candidates[0] + STAND_IN_MARK


def write(folder: str, name: str, version: str) -> Write:
    stem = f"{name.replace('-', '_')}-{version}"
    purpose = f"an empty wheel that keeps the real {name} from being installed again"
    metadata = METADATA.format(name=name, version=version, purpose=purpose)
    files = {f"{stem}.dist-info/METADATA": metadata, f"{stem}.dist-info/WHEEL": WHEEL}
    rows = [f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in files.items()]
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*rows, f"{record},,\n"])

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)  # undated, so that a lock's hash holds
            entry.external_attr = READABLE_BY_ALL
            archive.writestr(entry, text)
    path = os.path.join(folder, f"{stem}-py3-none-any.whl")
    return Write(path, content.getvalue(), purpose=purpose)


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
