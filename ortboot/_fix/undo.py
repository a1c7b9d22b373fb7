"""Taking a plan's steps, one fix at a time, in such a way that they can be taken back.

Before the first step, the files of each package that will change are copied aside. A journal names
them and the project's files, so even the next process can put them back. That is done by renaming,
which needs no network, works on a full disk and can itself be cut short and repeated.
"""

from __future__ import annotations

import csv
import difflib
import glob
import json
import os
import shutil
import signal
import site
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Iterator, Sequence

from packaging.utils import canonicalize_name

from ortboot._advice.installation import Installation
from ortboot._data.libraries import SIDE_FOLDER
from ortboot._errors import Run, SetVariable
from ortboot._fix import scratch
from ortboot._fix.plan import Plan, Refusal, Step, Write

JOURNAL = "journal.json"
CLEAN_UP_SECONDS = 10  # An interrupted installer gets this long before it is killed.
ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


@contextmanager
def exclusive(folder: str) -> Iterator[tuple[int, ...]]:
    """Hold an environment's lock, and yield the descriptors that let a child hold it too.

    An installer that outlives a killed fix then keeps the next one out until it has ended.
    """
    with open(os.path.join(folder, ".ortboot.lock"), "a") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Refusal(f"Another `ortboot fix` is at work in {folder}.") from None
        yield () if sys.platform == "win32" else (file.fileno(),)


def take(step: Step, earlier: Sequence[Step], screen: IO[str], lock: Sequence[int]) -> None:
    """Take one step, with the variables that the earlier ones have set."""
    if isinstance(step, Write):
        write(step)
    if not isinstance(step, Run):
        return
    env = scratch.environment(each for each in earlier if isinstance(each, SetVariable))
    process = subprocess.Popen(step.words, env=env, stdout=screen, pass_fds=lock)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        # It must end first, or it could write files after they have been put back. A terminal's
        # Ctrl-C has reached it already.
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(CLEAN_UP_SECONDS)
        process.kill()
        process.wait()
        raise
    if status != 0:
        raise Refusal(f"a command ended with status {status}")


@contextmanager
def interrupt_once() -> Iterator[None]:
    """Take a closed terminal or SIGTERM for Ctrl-C, and ignore any that follows the first."""
    numbers = [getattr(signal, name) for name in ENDING_SIGNALS if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    usual = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def folder_of(installation: Installation) -> str:
    return os.path.join(installation.home, "ortboot-undo")


def prepare(plan: Plan, installation: Installation) -> None:
    """Save all that a plan will change."""
    folder, names = Path(folder_of(installation)), [change.name for change in plan.changes]
    writes = [step for step in plan.steps if isinstance(step, Write)]
    for step in writes:
        if step.before is not None and Path(step.path).read_bytes() != step.before:
            raise Refusal(f"{step.path} has changed since the plan was made")
    folder.mkdir(mode=0o700)  # The project's files may hold passwords.
    owned = _files_by_package(installation)
    side = [*_files_under([Path(installation.home, SIDE_FOLDER)])]
    saved = sorted(filter(os.path.lexists, {*side, *(f for n in names for f in owned.get(n, ()))}))
    for number, path in enumerate(saved):
        copy = shutil.copy2(path, folder / str(number), follow_symlinks=False)
        _give(copy, owner=os.lstat(path))
    journal = {
        "names": names,
        "saved": saved,
        "present": [*_files_near(names, installation)],
        "writes": [(w.path, w.content, w.before) for w in writes],
    }
    (folder / "draft").write_text(json.dumps(journal, default=bytes.hex))
    (folder / "draft").rename(folder / JOURNAL)


def finish(installation: Installation) -> None:
    """Keep the environment as it is now."""
    Path(folder_of(installation), JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(folder_of(installation), ignore_errors=True)


def is_pending(installation: Installation) -> bool:
    return os.path.exists(os.path.join(folder_of(installation), JOURNAL))


def roll_back(installation: Installation) -> list[str]:
    """Put back all that the journal names. Return the files that have to stay as they are."""
    folder, left = Path(folder_of(installation)), []
    journal = json.loads((folder / JOURNAL).read_bytes())
    owned = _files_by_package(installation)
    ours = {path for name in journal["names"] for path in owned.pop(name, ())}
    # A wheel that was half unpacked has no record yet.
    ours.update(_files_near(journal["names"], installation))
    for path in ours.difference(journal["saved"], journal["present"], *owned.values()):
        _remove(path)
    for number, path in enumerate(journal["saved"]):
        if os.path.lexists(folder / str(number)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(str(folder / str(number)), path)
    for path, new, old in journal["writes"]:
        step = Write(path, _from_hex(new), _from_hex(old))
        if path not in journal["saved"] and not _take_back(step):
            left.append(path)
    return left


def write(step: Write) -> None:
    """Write a file in place, which keeps its owner, its mode and any links to it."""
    path = Path(step.path)
    if step.content is None:
        _remove(step.path)
        return
    if step.before is None:
        owner = next(each for each in path.parents if each.exists()).stat()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(step.content)
        _give(path, owner)
        _give(path.parent, owner)
        return
    if path.read_bytes() != step.before:
        raise Refusal(f"{path} has changed since the plan was made")
    with open(path, "r+b", buffering=0) as file:
        try:
            while file.tell() < len(step.content):
                file.write(step.content[file.tell() :])
        except BaseException:  # Even on a full disk, the old content still fits.
            file.seek(0)
            file.write(step.before)
            raise
        finally:
            file.truncate()


def _from_hex(text: str | None) -> bytes | None:
    return None if text is None else bytes.fromhex(text)


def _take_back(step: Write) -> bool:
    """Undo one write, but keep what someone has saved since. Return False if the two clash."""
    if step.content is None:
        write(Write(step.path, step.before))
        return True
    if not os.path.exists(step.path) or Path(step.path).read_bytes() == step.before:
        return True
    if step.before is None:
        _remove(step.path)
        return True
    now = Path(step.path).read_bytes()
    written, old, saved = (each.splitlines(True) for each in (step.content, step.before, now))
    edits = sorted({*_edits(written, old), *_edits(written, saved)}, reverse=True)
    if any(later[0] < earlier[1] for later, earlier in zip(edits, edits[1:])):
        return False
    for start, end, lines in edits:
        written[start:end] = lines
    write(Write(step.path, b"".join(written), now))
    return True


def _edits(old: list[bytes], new: list[bytes]) -> list[tuple[int, int, tuple[bytes, ...]]]:
    """Return each range of old lines that has changed, with the lines that take its place."""
    opcodes = difflib.SequenceMatcher(None, old, new).get_opcodes()
    return [(i, j, tuple(new[k:m])) for tag, i, j, k, m in opcodes if tag != "equal"]


def _files_by_package(installation: Installation) -> dict[str, set[str]]:
    """Return the paths that each package has installed, by the records of wheels and of conda."""
    files: dict[str, set[str]] = {}
    for packages in _sites(installation):
        for folder in glob.glob(os.path.join(glob.escape(packages), "*.dist-info")):
            rows = csv.reader(_read_whole(os.path.join(folder, "RECORD")).splitlines())
            paths = [os.path.join(packages, row[0]) for row in rows if row]
            paths += [
                os.path.join(top, name) for top, _, names in os.walk(folder) for name in names
            ]
            name = canonicalize_name(os.path.basename(folder).partition("-")[0])
            files.setdefault(name, set()).update(map(os.path.normpath, paths))
    prefix = os.path.realpath(installation.prefix)
    for record in glob.glob(os.path.join(glob.escape(prefix), "conda-meta", "*.json")):
        owned = files.setdefault(os.path.basename(record).rsplit("-", 2)[0], set())
        with suppress(ValueError):  # conda may have been killed while it wrote the record.
            paths = json.loads(_read_whole(record)).get("files", ())
            owned.update(os.path.normpath(os.path.join(prefix, path)) for path in paths)
        owned.add(record)
    return files


def _read_whole(path: str) -> str:
    """Return the text of a file of any size, or "" if it is absent."""
    with suppress(FileNotFoundError), open(
        path, encoding="utf-8", errors="surrogateescape"
    ) as file:
        return file.read()
    return ""


def _sites(installation: Installation) -> list[str]:
    own = [] if installation.is_virtual else [site.getusersitepackages()]
    return sorted(set(map(os.path.realpath, site.getsitepackages([installation.prefix]) + own)))


def _files_near(names: Sequence[str], installation: Installation) -> Iterator[str]:
    """Yield the files of each folder named like one of some packages, or pip's stash."""
    patterns = {"~*", *(f"{name.partition('-')[0]}*" for name in names)}
    sites = map(Path, _sites(installation))
    folders = [folder for each in sites for pattern in patterns for folder in each.glob(pattern)]
    return _files_under([*folders, Path(installation.home, SIDE_FOLDER)])


def _files_under(folders: Sequence[Path]) -> Iterator[str]:
    for folder in (each for each in folders if not each.is_symlink()):
        yield from (os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)


def _remove(path: str) -> None:
    """Remove a file, and the folders that this leaves empty."""
    with suppress(OSError):
        os.unlink(path)
        os.removedirs(os.path.dirname(path))


def _give(path: str | Path, owner: os.stat_result) -> None:
    """Give a file to its rightful owner, which only root can do and needs to."""
    if sys.platform != "win32" and os.geteuid() == 0:
        with suppress(OSError):
            os.lchown(path, owner.st_uid, owner.st_gid)
