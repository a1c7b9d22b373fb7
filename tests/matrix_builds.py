"""Check the tables of GPU builds against the real wheels. Prints a Markdown table.

    PYTHONPATH=. python tests/matrix_builds.py                   the ends of every row
    PYTHONPATH=. python tests/matrix_builds.py 1.32.0 9.1.0.70   these releases
    PYTHONPATH=. python tests/matrix_builds.py all               every release

No GPU is needed. Wheels come from pip's index, one at a time, and each is deleted once read.
"""

import re
import shutil
import subprocess
import sys
import zipfile
from typing import NamedTuple
from unittest import mock

from support import machine

from ortboot import _binary
from ortboot._binary import fatbin
from ortboot._data.gpu_builds import CUDNN_WHEELS, LINUX, LINUX_ARM, ORT_WHEELS, WINDOWS

ORT = "onnxruntime-gpu"
PYTHONS = range(8, 16)
LIBRARY = re.compile(r"(providers_cuda|cudnn_ops|cudnn_ops_infer)(64_\d+)?\.(so|dll)")
NAMES = {LINUX: "Linux x86_64", LINUX_ARM: "Linux aarch64", WINDOWS: "Windows x64"}
# Each GPU with the first CUDA that knew it, since no machine pairs it with an older driver.
GPUS = {
    **dict.fromkeys([35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80], (11, 0)),
    86: (11, 1),
    87: (11, 4),
    **dict.fromkeys([89, 90], (11, 8)),
    **dict.fromkeys([100, 120], (12, 8)),
    **dict.fromkeys([103, 121], (12, 9)),
    110: (13, 0),
    130: (14, 0),  # one that is yet to come, which only PTX can serve
}
DRIVERS = [(major, minor) for major in range(11, 15) for minor in range(10)]
# Hundreds of containers hold kernels for Hopper alone, so a count of them all would mislead. Every
# build has its ordinary kernels for this GPU, and those are the ones that another GPU must have.
REFERENCE_GPU = 89
# A build has over two thirds of those for a GPU (7.5 always lacks some) or under a seventh.
LEAST_SHARE = 0.5


class Wheel(NamedTuple):
    cuda: int  # 0 if the library does not link cuBLAS
    glibc: int
    containers: list  # of sets of GpuCode; the driver picks one from each

    def runs(self, gpu, driver):
        ordinary = [code for code in self.containers if runs(code, REFERENCE_GPU, DRIVERS[-1])]
        return sum(runs(code, gpu, driver) for code in ordinary) > LEAST_SHARE * len(ordinary)


class Index:
    """The releases that pip finds of one package for one platform."""

    def __init__(self, home, package, platform):
        self.home, self.package, self.platform = home, package, platform
        self.pythons = {}  # by release
        for python in PYTHONS if package == ORT else PYTHONS[-1:]:  # cuDNN's suit any Python
            command = self._pip(python, "index", "versions", package)
            done = subprocess.run(command, capture_output=True, text=True)
            listed = re.search("Available versions: (.*)", done.stdout)
            assert listed or "No matching distribution" in done.stderr, machine.shown(done)
            for release in listed[1].split(", ") if listed else ():
                self.pythons.setdefault(release, set()).add(python)

    def releases(self, first, below):
        low, high = numbers(first), numbers(below or "999")
        return sorted((one for one in self.pythons if low <= numbers(one) < high), key=numbers)

    def read(self, release):
        folder = self.home / "download"
        download = ["download", "--no-deps", "-d", folder, f"{self.package}=={release}"]
        machine.call(*self._pip(min(self.pythons[release]), *download))
        (path,) = folder.glob("*.whl")
        with zipfile.ZipFile(path) as archive:
            members = [one for one in archive.infolist() if LIBRARY.search(one.filename)]
            library = archive.extract(max(members, key=lambda one: one.file_size), folder)
        wheel = Wheel(cuda_of(library), glibc_of(path.name), containers_of(library))
        shutil.rmtree(folder)
        return wheel

    def _pip(self, python, *arguments):
        return [
            *[self.home / "venv" / "bin" / "python", "-m", "pip", *arguments],
            *["--no-cache-dir", "--only-binary=:all:", f"--python-version=3.{python}"],
            *(f"--platform={tag}" for tag in tags(self.platform)),
        ]


def tags(platform):
    if platform == WINDOWS:
        return ["win_amd64"]
    # pip adds the older tags to manylinux2014, but none to those that give glibc's version.
    policies = ["2014", *(f"_2_{minor}" for minor in range(17, 45))]
    return [f"manylinux{policy}_{platform[1]}" for policy in policies]


def numbers(release):
    return tuple(map(int, re.findall(r"\d+", release)))


def cuda_of(library):
    binary = _binary.read(library)
    cublas = re.search(r"cublas(?:\.so\.|64_)(\d+)", " ".join(binary.needed + binary.delayed))
    return int(cublas[1]) if cublas else 0


def glibc_of(name):
    legacy = {"manylinux1_": 5, "manylinux2014_": 17}
    minors = [minor for tag, minor in legacy.items() if tag in name]
    return min([*minors, *map(int, re.findall(r"manylinux_2_(\d+)", name))], default=0)


def containers_of(library):
    """Return what `gpu_code` does, but with the entries of each container kept together."""
    entries = fatbin._entries
    with mock.patch.object(fatbin, "_entries", lambda *where: [set(entries(*where))]):
        return list(fatbin.gpu_code(library))


def runs(code, gpu, driver):
    return any(piece.runs_on(gpu) and piece.cuda <= driver for piece in code)


def check_wheel(row, wheel):
    if wheel.cuda not in (0, row.cuda):
        yield f"is for CUDA {wheel.cuda}"
    if wheel.glibc > row.glibc:
        yield f"needs glibc 2.{wheel.glibc}"
    code = row.gpu_code()
    for gpu, first_driver in GPUS.items():
        for driver in DRIVERS[DRIVERS.index((row.cuda, 0)) :]:
            claimed, real = runs(code, gpu, driver), wheel.runs(gpu, driver)
            if claimed != real and (claimed or driver >= first_driver):
                verb = "runs" if real else "does not run"
                yield f"{verb} on {gpu / 10} with a driver for {driver[0]}.{driver[1]}"
                break


def check_pythons(row, pythons, of_newest):
    oldest, newest = row.pythons
    if pythons - of_newest:
        yield f"has Python 3.{min(pythons - of_newest)}, which the row's newest release lacks"
    if newest is None and not row.below:
        newest = max(of_newest)
    if of_newest != {minor for minor in PYTHONS if oldest <= minor <= (newest or minor)}:
        yield f"the row's newest release is for Python 3.{min(of_newest)} to 3.{max(of_newest)}"


def check_row(index, row, wanted):
    """Yield each release that was read, and what is wrong with the row's account of it."""
    releases = index.releases(row.first, row.below)
    if not releases:
        yield f">={row.first}", ["the index has no release in this row"]
        return
    ends = {releases[0], releases[-1]}
    glibcs = []
    for release in releases:
        if "all" not in wanted and release not in (wanted or ends):
            continue
        wheel = index.read(release)
        glibcs.append(wheel.glibc)
        wrong = list(check_wheel(row, wheel))
        if index.package == ORT:
            wrong += check_pythons(row, index.pythons[release], index.pythons[releases[-1]])
        if len(glibcs) == len(releases) and row.glibc > max(glibcs):
            wrong.append(f"no release of the row needs glibc 2.{row.glibc}")
        yield release, wrong


def check_table(index, rows, wanted):
    for row in rows:
        yield from check_row(index, row, wanted)
    in_rows = [release for row in rows for release in index.releases(row.first, row.below)]
    for release in index.releases(rows[-1].first, rows[0].below):
        if in_rows.count(release) != 1:
            yield release, [f"is in {in_rows.count(release)} rows"]


def tables():
    for platform, rows in ORT_WHEELS.items():
        yield ORT, platform, rows
    for platform, rows in CUDNN_WHEELS.items():
        for cuda in sorted({row.cuda for row in rows}, reverse=True):
            yield f"nvidia-cudnn-cu{cuda}", platform, [row for row in rows if row.cuda == cuda]


def main(wanted):
    print("| Package | Platform | Release | Table agrees |")
    print("| --- " * 4 + "|")
    failed, unseen = False, set(wanted) - {"all"}
    with machine.workspace() as home:
        machine.call(machine.uv(), "venv", "--seed", "-p", sys.executable, home / "venv")
        for package, platform, rows in tables():
            for release, wrong in check_table(Index(home, package, platform), rows, wanted):
                failed |= bool(wrong)
                unseen.discard(release)
                agrees = f"NO: {'; '.join(wrong)}" if wrong else "yes"
                print(f"| {package} | {NAMES[platform]} | {release} | {agrees} |", flush=True)
    if unseen:
        return f"Not on the index, or in no row: {', '.join(sorted(unseen))}"
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
