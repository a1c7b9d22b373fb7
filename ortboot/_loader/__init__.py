"""The operating system's loader, behind one interface.

`loaded()` gives the paths of the libraries in this process. `load(path)` adds one for good,
or raises an OrtbootError that names the file at fault.
"""

import sys

if sys.platform == "win32":
    from ._windows import load, loaded
else:
    from ._linux import load, loaded

__all__ = ["load", "loaded"]
