"""Passing the flags of `ortboot run` to each Python that the program starts."""

from __future__ import annotations

import json
import os
import sys
from typing import Mapping

from ortboot._ort import settings
from ortboot._ort.settings import Settings as Settings
from ortboot._patch import on_import
from ortboot._system.host import path_entries

SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def add_to_environment(env: Mapping[str, str], flags: Settings) -> dict[str, str]:
    """Return a copy of an environment in which every Python calls `activate` as it starts.

    ORTBOOT_RUN holds a JSON object, which site/sitecustomize.py reads. Its "settings" are for
    `activate`. Its "prefix" lets a Python see whether it belongs to the same installation as this.
    """
    others = [entry for entry in path_entries(env, "PYTHONPATH") if entry != SITE_FOLDER]
    value = json.dumps({"prefix": sys.prefix, "settings": flags._asdict()})
    return {**env, "PYTHONPATH": os.pathsep.join([SITE_FOLDER, *others]), "ORTBOOT_RUN": value}


def activate(flags: Settings) -> None:
    """Preload the libraries now, and patch ONNX Runtime as soon as the program has imported it."""
    if settings.of_run is not None:  # Two copies of ortboot have each put a hook on the path.
        return
    settings.of_run = settings.current = flags
    on_import.patch_when_imported()
    on_import.preload()
