"""Turning a function of a test into a script, for another Python to run.

The script gets the function's source and whatever the function refers to: modules are imported,
other functions of the tests are sent in the same way, and any other value is copied. A traceback
in the other process points at the lines of the test.
"""

import ast
import dis
import functools
import inspect
import pickle
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
PRELUDE = """\
import json
def define(source, filename, name, names):
    names["__name__"] = "__main__"
    exec(compile(source, filename, "exec"), names)
    return names[name]
"""
REPORT = 'print("\\nTOLD", json.dumps({}()), flush=True)'


def script_of(function):
    """Return a script that calls the function, and prints its result for `process.told`."""
    return PRELUDE + REPORT.format(_expression_for(function)) + "\n"


def _expression_for(value):
    if inspect.ismodule(value):
        return f"__import__({value.__name__!a}, fromlist=['__name__'])"
    if inspect.isfunction(value) and TESTS in Path(value.__code__.co_filename).resolve().parents:
        return _definition_of(value)
    if isinstance(value, tuple) and any(map(inspect.isfunction, value)):
        return f"({', '.join(map(_expression_for, value))},)"
    try:
        ast.literal_eval(ascii(value))
    except (ValueError, SyntaxError):
        return f"__import__('pickle').loads({pickle.dumps(value, protocol=4)!r})"
    return ascii(value)


def _definition_of(function):
    code = function.__code__
    text, nodes = _functions_in(code.co_filename)
    found = [node for node in nodes if node.lineno == code.co_firstlineno]
    assert found, f"{function.__name__} must have no decorator"
    node, *others = sorted(found, key=lambda node: node.col_offset)
    assert all(other in ast.walk(node) for other in others), "put each lambda on a line of its own"

    # Blank lines keep the line numbers, and `if True:` allows the function its indentation.
    source = "if True:" + "\n" * (node.lineno - 1) + " " * max(node.col_offset, 1)
    segment = ast.get_source_segment(text, node)
    if isinstance(node, ast.Lambda):
        name, source = "program", f"{source}program = ({segment})"
    else:
        name, source = node.name, source + segment

    used = {each: function.__globals__[each] for each in _globals(code) & {*function.__globals__}}
    used.update(zip(code.co_freevars, (cell.cell_contents for cell in function.__closure__ or ())))
    used.pop(name, None)
    arguments = [ascii(source), ascii(code.co_filename), ascii(name)]
    names = ", ".join(f"{each!a}: {_expression_for(used[each])}" for each in sorted(used))
    return f"define({', '.join(arguments)}, {{{names}}})"


@functools.lru_cache(maxsize=None)
def _functions_in(filename):
    text = Path(filename).read_text("utf-8")
    kinds = (ast.FunctionDef, ast.Lambda)
    return text, [node for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)]


def _globals(code):
    """Return the global names that code reads, less those of pytest's rewritten assertions."""
    loads = [op for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = {op.argval for op in loads if op.argval.isidentifier()}
    return names.union(*map(_globals, filter(inspect.iscode, code.co_consts)))
