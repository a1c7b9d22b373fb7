"""Put ONNX Runtime's providers and the libraries in the plan into an app."""

import glob
import logging
import os
import sys

from PyInstaller.utils.hooks import collect_dynamic_libs

import ortboot
from ortboot._data.libraries import FOUND_THROUGH_RUNPATH, stem_of
from ortboot._data.releases import CUDA_PLUGIN
from ortboot._system.modules import locate

plan = ortboot.resolve(tensorrt=bool(os.environ.get("ORTBOOT_BUNDLE_TENSORRT")))
for problem in plan.problems:
    logging.getLogger("PyInstaller").warning("ortboot: the app may not run on a GPU: %s", problem)

hiddenimports = ["onnxruntime", "numpy"]
datas = []
binaries = collect_dynamic_libs("onnxruntime")
if locate(CUDA_PLUGIN):
    hiddenimports.append(CUDA_PLUGIN)
    binaries += collect_dynamic_libs(CUDA_PLUGIN)

# ortboot reads these rather than importing them, so the compiled copies are not enough.
ort = locate("onnxruntime")
for name in ("__init__.py", "capi/_ld_preload.py", "capi/build_and_package_info.py"):
    if ort and os.path.exists(os.path.join(ort, name)):
        datas.append((os.path.join(ort, name), os.path.dirname(f"onnxruntime/{name}")))

for library in plan.libraries:
    # A wheel keeps its layout, so that a copy collected by another hook is the same file.
    folder = os.path.dirname(library.path)
    sites = [site for site in sys.path if site and folder.startswith(site + os.sep)]
    place = os.path.relpath(folder, max(sites, key=len)) if sites else "."
    place = place if place.startswith(("nvidia", "torch", "tensorrt")) else "."
    binaries.append((glob.escape(library.path), place))
    if stem_of(library.name) in FOUND_THROUGH_RUNPATH:
        pattern = os.path.join(glob.escape(folder), FOUND_THROUGH_RUNPATH[stem_of(library.name)])
        binaries += [(glob.escape(path), place) for path in glob.glob(pattern)]
