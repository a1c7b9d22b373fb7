"""Pretend to be micromamba or pixi, and log each call in the file that SOLVER_LOG names.

SOLVER_OUTPUT is what a call with --json prints. A call fails if its words or its manifest contain
SOLVER_FAILS_AT, with the message in SOLVER_ERROR if that is set. SOLVER_LOCK is the lock to write.
"""

import json
import os
import sys
from pathlib import Path

words = sys.argv[1:]
with open(os.environ["SOLVER_LOG"], "a") as log:
    print(json.dumps([words, os.environ.get("CONDA_OVERRIDE_CUDA")]), file=log)

option, _, path = words[-1].partition("=")
manifest = Path(path).read_text() if option == "--manifest-path" else ""
if os.environ.get("SOLVER_FAILS_AT", "\0") in " ".join([*words, manifest]):
    sys.exit(os.environ.get("SOLVER_ERROR", "Could not solve for environment specs"))
if words[0] in ("lock", "update"):
    Path(path).with_name("pixi.lock").write_text(os.environ.get("SOLVER_LOCK", "version: 6\n"))
if "--json" in words:
    print(os.environ["SOLVER_OUTPUT"])
