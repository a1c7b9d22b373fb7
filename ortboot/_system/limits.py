"""Limits that are set on this process. They look like damaged or missing files, and are not.

https://man7.org/linux/man-pages/man2/getrlimit.2.html
"""

from __future__ import annotations

import errno
import os
import sys

from ortboot._errors import Problem, SetVariable
from ortboot._system.host import list_folder

if sys.platform == "linux":
    import resource  # now, as at a limit it may be too late

    MEMORY_LIMITS = {
        resource.RLIMIT_AS: "Its address space is limited to {} MiB (`ulimit -v`, RLIMIT_AS).",
        resource.RLIMIT_DATA: "Its data is limited to {} MiB (`ulimit -d`, RLIMIT_DATA).",
    }
MIB = 2**20

# In the words of glibc, C++ and ONNX Runtime.
NO_DESCRIPTOR = ("Too many open files", f"system error number {errno.EMFILE}")
NO_THREAD = ("pthread_create failed",)
NO_MEMORY = ("std::bad_alloc", "bad allocation", "Cannot allocate memory", "MemoryError")
NOT_MAPPED = ("failed to map segment", "cannot map zero-fill pages")
NO_STATIC_TLS = "in static TLS block"
NO_EXECUTABLE_STACK = "cannot enable executable stack"

GRANT_ACCESS = "Have its owner grant access, as with `chmod -R a+rX`."
REMOUNT = "Mount it without noexec, or move the environment to another file system."


def from_exception(exception: BaseException | None) -> Problem | None:
    if isinstance(exception, MemoryError):
        return out_of_memory()
    if not isinstance(exception, OSError):
        return None
    if exception.errno in (errno.EMFILE, errno.ENFILE):
        return out_of_descriptors()
    return out_of_memory() if exception.errno == errno.ENOMEM else None


def from_message(said: str, path: str = "") -> Problem | None:
    """The limit behind a message, if one is. `path` is the library that was being loaded."""
    if any(phrase in said for phrase in NO_DESCRIPTOR):
        return out_of_descriptors()
    if NO_EXECUTABLE_STACK in said:
        return _no_executable_stack(path or "A library")
    if NO_STATIC_TLS in said:
        summary = f"The process has no thread-local storage left for {path or 'a library'}."
        return _limit(summary, "Load it first, by naming it in LD_PRELOAD.")
    if any(phrase in said for phrase in NOT_MAPPED):
        return mapping_failed(path)
    if any(phrase in said for phrase in NO_THREAD):
        remedy = "Raise `ulimit -u` or the container's pids limit, or lower intra_op_num_threads."
        return _limit("The process may start no more threads.", *describe_memory_limits(), remedy)
    if any(phrase in said for phrase in NO_MEMORY):
        return out_of_memory()
    return None


def out_of_descriptors() -> Problem:
    summary = "The process has too few free file descriptors."
    if sys.platform == "win32":
        return _limit(summary, "Close some files.")
    most = os.sysconf("SC_OPEN_MAX")
    return _limit(summary, f"It may have {most} (`ulimit -n`). Raise that, or close some files.")


def free_descriptors() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        return os.sysconf("SC_OPEN_MAX") - len(list_folder("/proc/self/fd"))
    except OSError:  # not even one for the listing
        return 0


def out_of_memory() -> Problem:
    return memory_limit_reached() or Problem(
        "out-of-memory",
        "The machine is out of main memory, not the GPU's.",
        ("Free some, or give the container more.",),
        culprits=("host",),
        transient=True,
    )


def memory_limit_reached() -> Problem | None:
    """For after a failure to get memory. None if there is no limit to blame."""
    limits = describe_memory_limits()
    if not limits:
        return None
    remedy = "Lift that limit: CUDA reserves many GiB of addresses that it never uses."
    return _limit("The process has reached its limit on memory.", *limits, remedy)


def describe_memory_limits() -> list[str]:
    """A sentence for each that is set."""
    sentences: list[str] = []
    if sys.platform == "linux":
        for kind, sentence in MEMORY_LIMITS.items():
            soft_limit, _ = resource.getrlimit(kind)
            if soft_limit != resource.RLIM_INFINITY:
                sentences.append(sentence.format(soft_limit // MIB))
    return sentences


def can_allocate(size: int) -> bool:
    if not describe_memory_limits():
        return True
    try:
        bytes(size)  # addresses only: its pages are never touched
    except MemoryError:
        return False
    return True


def mapping_failed(path: str) -> Problem:
    if is_noexec(path):
        return _limit(f"{path} is on a file system that is mounted noexec.", REMOUNT)
    return memory_limit_reached() or _limit(
        f"The system would not map {path or 'a library'} into memory.",
        "Look for a denial by SELinux or AppArmor, and at vm.overcommit_memory.",
    )


def is_noexec(path: str) -> bool:
    if sys.platform != "linux":
        return False
    try:
        return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)
    except OSError:
        return False


def permission_denied(path: str) -> Problem:
    return _limit(f"This user may not read {path}.", GRANT_ACCESS)


def closed_folder(path: str) -> str:
    """The folder at or above a path that this user may not look into, or ""."""
    while path != os.path.dirname(path) and not os.path.isdir(path):
        path = os.path.dirname(path)
    return "" if not os.path.isdir(path) or os.access(path, os.R_OK | os.X_OK) else path


def _no_executable_stack(library: str) -> Problem:
    # https://sourceware.org/glibc/manual/latest/html_node/Dynamic-Linking-Tunables.html
    tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.rtld.execstack=2"]
    return Problem(
        "process-limit",
        f"{library} asks for an executable stack, which glibc 2.41 and later refuse.",
        ("Install a newer release of it, or allow that stack before Python starts.",),
        steps=(SetVariable("GLIBC_TUNABLES", ":".join(filter(None, tunables))),),
    )


def _limit(summary: str, *evidence: str) -> Problem:
    return Problem("process-limit", summary, evidence, transient=True)
