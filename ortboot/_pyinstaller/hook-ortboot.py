"""Add ONNX Runtime's providers, and the libraries that `ortboot.resolve()` lists, to an app.

PyInstaller runs this file, and then reads `hiddenimports`, `datas` and `binaries`.
It finds ortboot's own modules by itself, because even the lazy imports are import statements.
"""

from __future__ import annotations

import glob
import logging
import os
import sys

from PyInstaller.utils.hooks import collect_dynamic_libs

import ortboot
from ortboot._data.libraries import FOUND_THROUGH_RUNPATH, stem_of
from ortboot._data.releases import CUDA_PLUGIN
from ortboot._libraries.plan import Library
from ortboot._system.modules import locate

# ortboot reads these files of ONNX Runtime's as text, so their compiled copies are not enough.
ORT_SOURCE_FILES = ("__init__.py", "capi/_ld_preload.py", "capi/build_and_package_info.py")
WHEEL_PACKAGES = ("nvidia", "torch", "tensorrt")


def ort_source_files() -> list[tuple[str, str]]:
    """Return each of ORT_SOURCE_FILES that exists, with its folder in the app."""
    ort = locate("onnxruntime")
    if not ort:
        return []
    return [
        (os.path.join(ort, name), os.path.dirname(f"onnxruntime/{name}"))
        for name in ORT_SOURCE_FILES
        if os.path.exists(os.path.join(ort, name))
    ]


def library_files(library: Library) -> list[tuple[str, str]]:
    """Return a library and the files that it opens beside itself, with their folder in the app."""
    folder = os.path.dirname(library.path)
    paths = [library.path]
    pattern = FOUND_THROUGH_RUNPATH.get(stem_of(library.name))
    if pattern:
        paths += glob.glob(os.path.join(glob.escape(folder), pattern))
    # PyInstaller takes each path for a pattern.
    return [(glob.escape(path), folder_in_app(folder)) for path in paths]


def folder_in_app(folder: str) -> str:
    """Return where the libraries of a folder go, relative to the top of the app.

    A wheel keeps its layout, so that a copy which another hook collects is the same file.
    """
    sites = [site for site in sys.path if site and folder.startswith(site + os.sep)]
    relative = os.path.relpath(folder, max(sites, key=len)) if sites else "."
    return relative if relative.startswith(WHEEL_PACKAGES) else "."


plan = ortboot.resolve(tensorrt=bool(os.environ.get("ORTBOOT_BUNDLE_TENSORRT")))
for problem in plan.problems:
    logging.getLogger("PyInstaller").warning("ortboot: the app may not run on a GPU: %s", problem)

hiddenimports = ["onnxruntime", "numpy"]
datas = ort_source_files()
binaries = collect_dynamic_libs("onnxruntime")
if locate(CUDA_PLUGIN):
    hiddenimports.append(CUDA_PLUGIN)
    binaries += collect_dynamic_libs(CUDA_PLUGIN)
for library in plan.libraries:
    binaries += library_files(library)
