"""The hook with which PyInstaller bundles the libraries that ONNX Runtime needs for the GPU."""

from __future__ import annotations

import os


def hook_folders() -> list[str]:
    """Return the folder of the hook. PyInstaller calls this through an entry point."""
    return [os.path.dirname(__file__)]
