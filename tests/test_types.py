"""What a caller learns without the manual: from a type checker, and from `help()`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import machine

import ortboot

APP = Path(__file__).with_name("programs") / "typed_app.py"
FUNCTIONS = [name for name in ortboot.__all__ if inspect.isfunction(getattr(ortboot, name))]


def test_mypy_accepts_right_calls_and_rejects_wrong_ones():
    """The settings in programs/mypy.ini make the result the same with or without torch and onnx."""
    pytest.importorskip("mypy")
    cache = machine.CACHE / "mypy" / "{}.{}".format(*sys.version_info)
    options = ["--strict", f"--config-file={APP.with_name('mypy.ini')}", f"--cache-dir={cache}"]
    command = [sys.executable, "-m", "mypy", *options, str(APP)]
    done = subprocess.run(command, cwd=machine.REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_explains_each_parameter_and_the_result(name):
    function = getattr(ortboot, name)
    signature, docstring = inspect.signature(function), inspect.getdoc(function)
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n?)+)", docstring, re.M))

    explained = re.findall(r"^    \**(\w+): \S", sections.get("Args", ""), re.M)
    assert explained == list(signature.parameters)
    assert ("Returns" in sections) == (signature.return_annotation not in (None, "None"))
