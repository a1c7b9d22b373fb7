"""A stand-in is an empty wheel under another's name, which keeps the real one from being installed.

https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import stat
import zipfile
import zlib
from typing import Sequence

from ortboot._data.releases import STAND_IN_MARK
from ortboot._fix.files.declarations import outside
from ortboot._fix.plan import MARK, Write
from ortboot._system.packages import allows, named_in

FOLDER = "ortboot-wheels"  # A project keeps them here.
COMMENT = f"{MARK} an empty wheel, as the real one would overwrite the GPU build"
WHEEL = "Wheel-Version: 1.0\nGenerator: ortboot\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
READABLE_BY_ALL = (stat.S_IFREG | 0o644) << 16  # A zip keeps the mode in the upper half.
# No release will have one of these. So an upgrade finds nothing newer than the stand-in, and a
# sync from a list of real versions replaces it whole rather than leave it with no ONNX Runtime.
UNREAL_VERSIONS = ("1.999", *(f"1.{minor}.999" for minor in range(99, 0, -1)))


def version_for(specifiers: Sequence[str]) -> str:
    """Return a version that satisfies everyone who asks for the real wheel, if any does."""
    candidates = (*UNREAL_VERSIONS, *named_in(*specifiers))
    fitting = (each for each in candidates if allows(",".join(specifiers), each))
    return next(fitting, candidates[0]).partition("+")[0]


def write(folder: str, name: str, version: str, requires: Sequence[str]) -> Write:
    """Return the step that writes a stand-in, which is the same byte for byte every time."""
    stem = f"{name.replace('-', '_')}-{version}{STAND_IN_MARK}"
    purpose = f"an empty wheel that replaces {name}, and requires {' '.join(requires)}"
    rows = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}{STAND_IN_MARK}"]
    rows += [f"Summary: {purpose}", *(f"Requires-Dist: {each}" for each in requires)]
    metadata = "".join(f"{row}\n" for row in rows)
    files = {f"{stem}.dist-info/METADATA": metadata, f"{stem}.dist-info/WHEEL": WHEEL}
    rows = [f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in files.items()]
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*rows, f"{record},,\n"])

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.create_system, entry.external_attr = 3, READABLE_BY_ALL  # 3 stands for Unix.
            archive.writestr(entry, text)
    # Installers remember a file by its name, so other requirements get another build tag.
    tag = zlib.crc32(metadata.encode()) % 10**6
    path = os.path.join(folder, f"{stem}-{tag}-py3-none-any.whl")
    return Write(path, content.getvalue(), purpose=purpose)


def entries_for_poetry(entries: Sequence[dict[str, str]]) -> list[dict[str, str]]:
    """Return those of Poetry's entries that are stand-ins, and then one for the real wheel.

    Poetry takes a file that it has seen for any platform, unless the version rules that out.
    """
    ours, marker = [each for each in entries if "path" in each], ""
    for each in ours:
        marker = outside(each["markers"], marker)
    versions = {os.path.basename(each["path"]).split("-")[1] for each in ours}
    return [
        *ours,
        {"version": ",".join(f"!={each}" for each in sorted(versions)), "markers": marker},
    ]


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
