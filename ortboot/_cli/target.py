"""The flags with which `check` and `fix` describe a machine other than this one."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ortboot._gpu import names
from ortboot._gpu.target import DriverInfo, Gpu

if TYPE_CHECKING:
    from ortboot._fix.verdict import Question


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        type=_gpu,
        action="append",
        default=[],
        help="a GPU to judge for, such as T4, 'RTX 4090' or 7.5; may be repeated",
    )
    parser.add_argument(
        "--driver", type=_driver, metavar="VERSION", help="a driver to judge for, such as 535"
    )
    parser.add_argument("--tensorrt", action="store_true", help="require TensorRT too")
    parser.add_argument("--json", action="store_true", help="print only JSON")


def question(arguments: argparse.Namespace) -> Question:
    from ortboot._fix.verdict import Question
    from ortboot._gpu.target import this_python
    from ortboot._libraries.plan import LibraryRequest
    from ortboot._system import loader

    request = LibraryRequest(tensorrt=arguments.tensorrt)
    if not arguments.gpu and not arguments.driver:
        return Question(None, request)
    gpus = [gpu._replace(id=number) for number, gpu in enumerate(arguments.gpu)]
    target = this_python(loader.this_host()).with_gpus(gpus)
    return Question(target._replace(driver=arguments.driver, is_described=True), request)


def _gpu(text: str) -> Gpu:
    arch = names.parse_arch(text)
    if arch:
        return Gpu(0, text.strip(), arch)
    nearest = names.similar_names(text)
    hint = f" The nearest are {', '.join(nearest)}." if nearest else ""
    raise argparse.ArgumentTypeError(
        f"{text[: names.MAX_NAME_LENGTH]!r} is not a GPU that ortboot knows.{hint} "
        "Give one name, or a compute capability such as 8.6, to each --gpu."
    )


def _driver(text: str) -> DriverInfo:
    driver = names.parse_driver(text)
    if driver:
        return driver
    raise argparse.ArgumentTypeError(
        f"{text[: names.MAX_NAME_LENGTH]!r} is not a driver's version, such as 535 or 535.104.05. "
        "nvidia-smi shows it as Driver Version."
    )
