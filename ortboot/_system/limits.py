"""Recognising failures that come from a limit on this process, or from its permissions.

Such failures look like damaged or missing files, but no installation would cure them.
https://man7.org/linux/man-pages/man2/getrlimit.2.html
"""

from __future__ import annotations

import errno
import os
import sys

from ortboot._errors import Problem, SetVariable

if sys.platform == "linux":
    # This import cannot wait until it is needed, because at a limit it would fail.
    import resource

    MEMORY_LIMITS = {
        resource.RLIMIT_AS: "Its address space is limited to {} MiB (`ulimit -v`, RLIMIT_AS).",
        resource.RLIMIT_DATA: "Its data is limited to {} MiB (`ulimit -d`, RLIMIT_DATA).",
    }
MIB = 2**20

# These phrases show a limit in the error messages of glibc, C++ and ONNX Runtime.
DESCRIPTOR_PHRASES = ("Too many open files", f"system error number {errno.EMFILE}")
THREAD_PHRASES = ("pthread_create failed",)
MEMORY_PHRASES = ("std::bad_alloc", "bad allocation", "Cannot allocate memory", "MemoryError")
MAPPING_PHRASES = ("failed to map segment", "cannot map zero-fill pages")
NO_STATIC_TLS = "in static TLS block"
NO_EXECUTABLE_STACK = "cannot enable executable stack"

PERMISSION_REMEDY = "Have its owner grant access, as with `chmod -R a+rX`."
NOEXEC_REMEDY = "Mount it without noexec, or move the environment to another file system."


def from_exception(exception: BaseException | None) -> Problem | None:
    """Return the problem for an exception that shows a lack of memory or descriptors, or None."""
    if isinstance(exception, MemoryError):
        return out_of_memory()
    if isinstance(exception, ImportError):  # An extension module could not be loaded.
        return from_message(str(exception), exception.path or "")
    if not isinstance(exception, OSError):
        return None
    if exception.errno in (errno.EMFILE, errno.ENFILE):
        return out_of_descriptors()
    return out_of_memory() if exception.errno == errno.ENOMEM else None


def from_message(message: str, path: str = "") -> Problem | None:
    """Return the problem for an error message that shows a limit, or None for any other message.

    `path` is the library that was being loaded, if that is known.
    """
    if any(phrase in message for phrase in DESCRIPTOR_PHRASES):
        return out_of_descriptors()
    if NO_EXECUTABLE_STACK in message:
        return _no_executable_stack(path or "A library")
    if NO_STATIC_TLS in message:
        summary = f"The process has no thread-local storage left for {path or 'a library'}."
        return _limit_problem(summary, "Load it first, by naming it in LD_PRELOAD.")
    if any(phrase in message for phrase in MAPPING_PHRASES):
        return mapping_failed(path)
    if any(phrase in message for phrase in THREAD_PHRASES):
        remedy = "Raise `ulimit -u` or the container's pids limit, or lower intra_op_num_threads."
        return _limit_problem(
            "The process may start no more threads.", *describe_memory_limits(), remedy
        )
    if any(phrase in message for phrase in MEMORY_PHRASES):
        return out_of_memory()
    return None


def out_of_descriptors() -> Problem:
    """Return the problem of a process that cannot open any more files."""
    summary = "The process has too few free file descriptors."
    if sys.platform == "win32":
        return _limit_problem(summary, "Close some files.")
    maximum = os.sysconf("SC_OPEN_MAX")
    remedy = f"It may have {maximum} (`ulimit -n`). Raise that, or close some files."
    return _limit_problem(summary, remedy)


def out_of_memory() -> Problem:
    """Return the problem for a failure to allocate main memory, blaming a limit if one is set."""
    return memory_limit_reached() or Problem(
        "out-of-memory",
        "The machine is out of main memory, not the GPU's.",
        ("Free some, or give the container more.",),
        culprits=("host",),
        transient=True,
    )


def memory_limit_reached() -> Problem | None:
    """Return the problem that blames a failed allocation on a limit, or None if none is set."""
    limits = describe_memory_limits()
    if not limits:
        return None
    remedy = "Lift that limit: CUDA reserves many GiB of addresses that it never uses."
    return _limit_problem("The process has reached its limit on memory.", *limits, remedy)


def describe_memory_limits() -> list[str]:
    """Return a sentence for each limit that is set on this process's memory."""
    sentences: list[str] = []
    if sys.platform == "linux":
        for kind, sentence in MEMORY_LIMITS.items():
            soft_limit, _ = resource.getrlimit(kind)
            if soft_limit != resource.RLIM_INFINITY:
                sentences.append(sentence.format(soft_limit // MIB))
    return sentences


def can_allocate(size: int) -> bool:
    """Return whether the limits on this process's memory leave room for `size` more bytes."""
    if not describe_memory_limits():
        return True
    try:
        bytes(size)  # This only reserves addresses, as the pages are never touched.
    except MemoryError:
        return False
    return True


def mapping_failed(path: str) -> Problem:
    """Return the likeliest reason why the loader could not map a library into memory."""
    if is_noexec(path):
        return _limit_problem(f"{path} is on a file system that is mounted noexec.", NOEXEC_REMEDY)
    return memory_limit_reached() or _limit_problem(
        f"The system would not map {path or 'a library'} into memory.",
        "Look for a denial by SELinux or AppArmor, and at vm.overcommit_memory.",
    )


def is_noexec(path: str) -> bool:
    """Return whether a path is on a file system from which no code may be run."""
    if sys.platform != "linux":
        return False
    try:
        return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)
    except OSError:
        return False


def permission_denied(path: str) -> Problem:
    """Return the problem of a file that this user may not read."""
    return _limit_problem(f"This user may not read {path}.", PERMISSION_REMEDY)


def _no_executable_stack(library: str) -> Problem:
    """Return the problem of a library that newer releases of glibc refuse to load."""
    # https://sourceware.org/glibc/manual/latest/html_node/Dynamic-Linking-Tunables.html
    tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.rtld.execstack=2"]
    return Problem(
        "process-limit",
        f"{library} asks for an executable stack, which glibc 2.41 and later refuse.",
        ("Install a newer release of it, or allow that stack before Python starts.",),
        steps=(SetVariable("GLIBC_TUNABLES", ":".join(filter(None, tunables))),),
    )


def _limit_problem(summary: str, *evidence: str) -> Problem:
    """Return a "process-limit" problem, which is transient because a limit can be lifted."""
    return Problem("process-limit", summary, evidence, transient=True)
