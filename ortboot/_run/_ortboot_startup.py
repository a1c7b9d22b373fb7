"""What `ortboot.pth` and `ortboot.start` call when Python starts.

The wheel installs this beside the package and not in it, as every Python from 3.15 imports it.
"""

import os
import sys


def put_hook_on_path() -> None:
    """Under `ortboot run`, put the folder with ortboot's sitecustomize first on the path.

    That is for a Python that ignores PYTHONPATH, or whose start script has replaced it.
    """
    if "ORTBOOT_RUN" not in os.environ:
        return
    from importlib.util import find_spec

    package = find_spec("ortboot")
    if package and package.origin:
        sys.path.insert(0, os.path.join(os.path.dirname(package.origin), "_run", "site"))
