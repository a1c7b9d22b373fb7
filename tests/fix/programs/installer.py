"""Pretend to be pip or uv, and log each call.

Installing moves the file `spare` to MISSING_LIBRARY, unless NO_CURE is set. HANGS_AT and FAILS_AT
each name a subcommand.
"""

import json
import os
import sys
import time
from pathlib import Path

subcommand = sys.argv[1]
with open(os.environ["INSTALLER_LOG"], "a") as log:
    print(json.dumps(sys.argv[1:]), file=log)
print("progress of", subcommand, flush=True)

if subcommand == "add":
    for path in map(Path, ("pyproject.toml", "uv.lock")):
        path.write_text(path.read_text() + "# added\n")
if subcommand == os.environ.get("HANGS_AT"):
    Path("hanging").write_text(str(os.getpid()))
    time.sleep(600)
if subcommand == os.environ.get("FAILS_AT"):
    sys.exit(3)
if subcommand in ("install", "sync") and os.path.exists("spare") and "NO_CURE" not in os.environ:
    os.rename("spare", os.environ["MISSING_LIBRARY"])
