"""The operating system's loader, behind one interface.

`Loader.loaded()` gives the paths of the libraries in this process, and `Loader.replaced()` those
whose files have been deleted or replaced since. `Loader.load(path)` adds one for good, or raises
a Failure that names the file at fault.
"""

import sys

if sys.platform == "win32":
    from ortboot._system.loader.windows import Loader
else:
    from ortboot._system.loader.linux import Loader

__all__ = ["Loader"]
