"""The `ortboot` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Sequence, TextIO

from . import __version__, _host, _preload, _run, _search, _shell
from ._errors import OrtbootError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if the GPU cannot be used, and 2 for a wrong call."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a path may hold what the console cannot show
            stream.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except OrtbootError as problem:
        print(problem, file=sys.stderr)
        return 2 if problem.code == "bad-option" else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ortboot", description="Get ONNX Runtime onto the GPU.")
    parser.add_argument("--version", action="version", version=f"ortboot {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check the GPU, and print what to do if it fails")
    doctor.add_argument("model", nargs="?", help="also show where this model's nodes run")
    doctor.add_argument("--device", type=_device, default=0, metavar="N", help="the GPU to check")
    doctor.add_argument("--json", action="store_true", help="print only JSON")
    doctor.add_argument("--fallback", choices=["cpu"], help="succeed if at least the CPU works")
    doctor.add_argument("-v", "--verbose", action="store_true", help="show where it looked")
    doctor.set_defaults(command=_doctor)

    run = commands.add_parser(
        "run",
        help="run a Python program with its sessions on the GPU",
        usage="%(prog)s [--device N] [--override-cpu] (SCRIPT | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("--device", type=_device, metavar="N", help="put every session on this GPU")
    run.add_argument("--override-cpu", action="store_true", help="also move CPU sessions")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    run.set_defaults(command=_run_program, fail=run.error)

    env = commands.add_parser(
        "env", help="print the library path, for programs that are not Python"
    )
    env.add_argument("--export", action="store_true", help="print a command that sets it")
    env.add_argument("--tensorrt", action="store_true", help="include TensorRT")
    env.set_defaults(command=_env)
    return parser


def _device(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a GPU's number")
    return int(text)


def _doctor(arguments: argparse.Namespace) -> int:
    from ._doctor import examine
    from ._report import render

    signs = iter((3, 10, *range(30, 10**6, 30)))
    due = next(signs)

    def tick(waited: float) -> None:
        nonlocal due
        if waited >= due:
            print(f"ortboot: still checking, after {waited:.0f} s", file=sys.stderr, flush=True)
            due = next(signs)

    report = examine(arguments.model, arguments.device, bool(arguments.fallback), tick)
    data = report.to_dict()
    if arguments.json:
        print(json.dumps(data, indent=2), flush=True)
    else:
        print(render(report, arguments.verbose, _takes_colour(sys.stdout)), flush=True)
    model_loads = all(problem.code not in ("bad-model", "crashed") for problem in report.problems)
    return 0 if report.ok or (data["smoke"] == "cpu" and model_loads) else 1


def _takes_colour(stream: TextIO) -> bool:
    refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    old_console = os.name == "nt" and not {"WT_SESSION", "TERM", "TERM_PROGRAM"} & set(os.environ)
    return stream.isatty() and not refused and not old_console


def _run_program(arguments: argparse.Namespace) -> int:
    if not arguments.module and not arguments.script:
        arguments.fail("give a script, or -m and a module")
    # argparse ends the first list at a "--", which is the program's to see.
    program = [*(["-m", *arguments.module] if arguments.module else []), *arguments.script]
    return _run.launch(program, arguments.device, arguments.override_cpu)


def _env(arguments: argparse.Namespace) -> int:
    found = _preload.survey(_preload.Wish(tensorrt=arguments.tensorrt))
    if found.plan.problems:
        raise found.plan.problems[0]
    host = _host.current()
    variable = "PATH" if host.system == "windows" else "LD_LIBRARY_PATH"
    # In search order, so that the loader makes the same choices.
    used = [os.path.dirname(library.path) for library in found.plan.libraries]
    ranked = [f.path for f in _search.folders(host, found.runtime, ()) if f.path in used]
    entries = [*ranked, *used, *host.env.get(variable, "").split(os.pathsep)]
    value = os.pathsep.join(dict.fromkeys(filter(None, entries)))
    print(_shell.assign(host, variable, value) if arguments.export else value, flush=True)
    return 0
