"""`ortboot run` starts another program, whose sessions then run on the GPU."""

from __future__ import annotations

import argparse
import os
from typing import Mapping

from ortboot._advice.explain import ExplainFailures
from ortboot._cli import common
from ortboot._errors import OrtbootError, bad_option
from ortboot._gpu import devices
from ortboot._libraries import load
from ortboot._ort import settings
from ortboot._ort.settings import Settings
from ortboot._patch.wrappers import parse_device_and_options
from ortboot._run import hook
from ortboot._run.program import (
    Program,
    find_program,
    is_of_another_environment,
    start,
    this_python,
    why_not_patched,
)
from ortboot._session import isolated

HELP = "run a script, a module or any command with its sessions on the GPU"

# Shells exit with these statuses too.
NOT_EXECUTABLE = 126
NOT_FOUND = 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to its parser."""
    parser.usage = (
        "%(prog)s [--device DEVICE] [--override-cpu] [--option NAME=VALUE]... [--keep-memory]\n"
        "                   [--shapes auto|changing|fixed] [--fallback cpu|auto] [-v]\n"
        "                   (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    )
    # argparse refuses an ambiguous abbreviation even among the program's own arguments.
    parser.allow_abbrev = False
    parser.add_argument(
        "--device", type=common.device, help=f"for every session: cpu, N, {common.DEVICE_FORMS}"
    )
    parser.add_argument("--override-cpu", action="store_true", help="also move CPU sessions")
    parser.add_argument(
        "--option",
        type=option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a provider option that overrides the program's own; may be repeated",
    )
    parser.add_argument(
        "--fallback",
        choices=settings.FALLBACKS,
        help="use the CPU if the GPU fails; auto warns only on a machine that has an NVIDIA GPU",
    )
    parser.add_argument(
        "--keep-memory", action="store_true", help="never give back the memory of a large run"
    )
    parser.add_argument(
        "--shapes",
        choices=settings.SHAPES,
        help="rewrite convolutions once shapes change (the default), from the start, or never",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show where each session runs")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT | COMMAND", help="with its arguments"
    )
    parser.set_defaults(command=main, usage_error=parser.error)


def main(arguments: argparse.Namespace) -> int:
    """Start the program. Except on Windows, this returns only if that fails."""
    flags = _read_settings(arguments).over(settings.of_run)
    program = _read_program(arguments, hook.add_to_environment(os.environ, flags))
    name = program.argv[0]
    if not program.path:
        common.print_message(f"{name!r} is no script and no command on PATH")
        return NOT_FOUND

    if not flags.fallback and flags.device != devices.CPU_DEVICE:
        try:
            _require_gpu(program, flags)
        except OrtbootError:
            common.print_message("the program is not started; `--fallback cpu` would allow the CPU")
            raise

    reason = why_not_patched(program)
    if reason:
        common.print_message(f"{name!r} may not be patched: {reason}")
    try:
        return start(program)
    except FileNotFoundError:  # The file itself was found, so this is about its #! line.
        common.print_message(f"{name!r} cannot be run: no such interpreter")
        return NOT_FOUND
    except OSError as error:
        common.print_message(f"{name!r} cannot be run: {error.strerror}")
        return NOT_EXECUTABLE


def option(text: str) -> tuple[str, str]:
    """Parse the value of `--option` into a name and a value."""
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _read_settings(arguments: argparse.Namespace) -> Settings:
    """Return the flags, checked so that a mistake stops the program's start."""
    options: dict[str, str] = {}
    with ExplainFailures():
        for name, value in arguments.option:
            if options.setdefault(name, value) != value:
                raise bad_option(f"{name} is given twice, as {options[name]} and as {value}.")
        return parse_device_and_options(arguments.device, options)._replace(
            override_cpu=arguments.override_cpu,
            fallback=arguments.fallback,
            keep_memory=arguments.keep_memory,
            shapes=arguments.shapes,
            verbose=arguments.verbose,
        )


def _require_gpu(program: Program, flags: Settings) -> None:
    """Raise the error that would keep the program from the GPU, as far as it shows beforehand."""
    with ExplainFailures(flags.libraries):
        is_elsewhere = is_of_another_environment(program)
        if not is_elsewhere:
            settings.check_shapes(flags.shapes)
        # Another environment's files are checked when it imports ONNX Runtime. A program with the
        # TensorRT RTX plugin needs no CUDA provider.
        if is_elsewhere or load.resolve(flags.libraries).ort.rtx_cudart:
            devices.visible_gpus()
        else:
            isolated.require_files_and_driver(flags.libraries, flags.device)


def _read_program(arguments: argparse.Namespace, env: Mapping[str, str]) -> Program:
    """Return the program that the words after the flags name."""
    words = arguments.words
    if arguments.module:
        # argparse ends the module's arguments at a "--", and leaves that and the rest in `words`.
        return this_python(["-m", *arguments.module, *words], env)
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        arguments.usage_error("give a script, a command, or -m and a module")
    return find_program(words, env)
