"""Running many cases for the price of one process.

Starting Python and importing NumPy costs several times as much as a session on the stand-ins. So
one process does that, and forks once for each case. No case sees what another has loaded or learnt.
The loader reads LD_LIBRARY_PATH only at the start, so a case cannot change that variable.
"""

import functools
import importlib
import os

import ortboot

from .inside import attempt, in_a_fork


def run_each(machine, function, cases, import_ort=False, **env):
    """Call a function with each case, in a fork of its own, and return the results.

    `import_ort` halves the cost again, where it does not matter that ONNX Runtime is imported
    before ortboot's first call.
    """
    cases = list(cases)

    def program():
        importlib.import_module("onnxruntime" if import_ort else "numpy")
        assert ortboot.create_session  # Naming it imports ortboot's own modules.
        return [in_a_fork(functools.partial(function, case)) for case in cases]

    return machine.run(program, **env)


def run_under(machine, function, settings, import_ort=False, **env):
    """Call a function under each dict of environment variables, and return the results."""

    def call(variables):
        os.environ.update({name: str(value) for name, value in variables.items()})
        return function()

    return run_each(machine, call, settings, import_ort, **env)


def errors_under(machine, function, settings, import_ort=False, **env):
    """Return the error that a function raises under each dict of environment variables."""
    settings = list(settings)
    errors = run_under(machine, lambda: attempt(function), settings, import_ort, **env)
    for variables, error in zip(settings, errors):
        assert error, f"nothing was raised under {variables}"
    return errors
