"""Imported at start-up by every Python that `ortboot run` starts, directly or not."""

import os
import sys

if __name__ == "sitecustomize":
    # Step aside for the environment's own sitecustomize, which this file hides.
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    _self = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _cause:
        if _cause.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _self)
        if "ORTBOOT_RUN" in os.environ:
            try:
                from ortboot._hooks.run import activate
            except ImportError:
                pass  # a Python of another environment, which is not ours to change
            else:
                activate()
