"""Helpers for the functions that tests run in another process."""

import json
import os
import traceback

import ortboot


def attempt(function, *arguments, **keywords):
    """Call a function. Return the code, text and fix of its OrtbootError, or None if it works."""
    try:
        function(*arguments, **keywords)
    except ortboot.OrtbootError as error:
        return {"code": error.code, "text": str(error), "fix": error.fix}
    return None


def mapped():
    """Return the paths of the files that are mapped into this process."""
    with open("/proc/self/maps") as maps:
        return sorted({row.split(None, 5)[-1].strip() for row in maps})


def in_a_fork(function):
    """Call a function in a forked child, which must end well, and return its result."""
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writer, json.dumps(function()).encode())
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        result = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return json.loads(result)


def override(module, **values):
    """Give names of a module other values for good. Unlike `=`, this fails if one is gone."""
    for name, value in values.items():
        assert hasattr(module, name), f"{module.__name__} has no {name}"
        setattr(module, name, value)
