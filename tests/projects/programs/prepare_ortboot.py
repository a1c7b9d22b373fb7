"""Hide the system's CUDA from the ortboot of a test project, and record its coverage.

The test wheel has this file as `ortboot._prepare`, and imports it at the end of `__init__.py`.
"""

import os

from ortboot._system import host

assert hasattr(host, "ROOT")  # Otherwise the next line would do nothing.
host.ROOT = os.environ.get("PROJECT_SYSTEM_ROOT", "")

if "PROJECT_COVERAGE" in os.environ:
    coverage_package, data_folder = os.environ["PROJECT_COVERAGE"].split(os.pathsep)
    folders = (coverage_package, os.path.dirname(os.path.realpath(__file__)), data_folder)
    os.environ["COVERAGE_RECORDER"] = os.pathsep.join(folders)
    import ortboot._coverage_recorder  # noqa: F401
