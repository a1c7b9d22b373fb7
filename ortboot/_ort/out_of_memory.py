"""A GPU that is out of memory: what can be freed, and what is to blame if that is not enough."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Mapping, NamedTuple

from ortboot._errors import Failure, Problem
from ortboot._gpu import driver
from ortboot._ort import failures
from ortboot._session import state
from ortboot._system import modules
from ortboot._system.limits import MIB

if TYPE_CHECKING:
    from ortboot._gpu.driver import Memory

# These are the words of ONNX Runtime's arena, when it is at its limit and when the GPU is.
REQUESTED_BYTES = re.compile(r"requested (?:bytes of|buffer of size) (\d+)")
# Whoever holds less than this share of the GPU is not to blame, as its memory would hardly help.
SHARE_TO_BLAME = 0.1


class Shortage(NamedTuple):
    """What is known of an allocation that failed. All sizes are in bytes.

    Attributes:
        what: "model" for the creation of a session, or "batch" for a run.
        is_at_limit: Whether the arena refused because of its limit, without asking the GPU.
        limit: The session's gpu_mem_limit, if it has one.
        needed: The least that was needed, which is what had been taken and what was refused.
        memory: The GPU's memory, once all that was taken has been given back.
        held_here: What this process holds of it.
    """

    what: str
    is_at_limit: bool
    limit: int | None
    needed: int
    memory: Memory | None
    held_here: int | None


def is_shown_by(error: BaseException) -> bool:
    """Return whether an exception of ONNX Runtime's, or of ours, says that the GPU is full."""
    if isinstance(error, Failure):
        problem: Problem | None = error.problem
    elif isinstance(error, Exception) and failures.is_from_ort(error):
        problem = failures.recognise(failures.message_of(error))
    else:
        return False
    return problem is not None and is_about_the_gpu(problem)


def is_about_the_gpu(problem: Problem) -> bool:
    """Return whether a problem is a lack of memory on the GPU, and not on the host."""
    return problem.code == "out-of-memory" and "host" not in problem.culprits


def free_elsewhere(error: BaseException, device_id: int) -> None:
    """Free what other sessions, torch and CuPy have cached, unless that cannot cure the error."""
    if failures.ARENA_AT_ITS_LIMIT in str(error):
        return
    for reference in list(state.runners.values()):
        runner = reference()
        if runner and runner.device_id == device_id and not runner.keeps_memory:
            runner.release_memory()
    torch_cuda, cupy = modules.attributes("torch.cuda"), modules.attributes("cupy")
    if "empty_cache" in torch_cuda:
        torch_cuda["empty_cache"]()
    if "get_default_memory_pool" in cupy:
        with cupy["cuda"].Device(device_id):
            cupy["get_default_memory_pool"]().free_all_blocks()


def explain(
    what: str, message: str, device_id: int, options: Mapping[str, str], taken: int = 0
) -> Problem:
    """Return the problem behind a message, for a session with these options of CUDA's.

    `taken` is how much the attempt had got before it failed.
    """
    requested = REQUESTED_BYTES.search(message)
    limit = options.get("gpu_mem_limit") or options.get("cuda_mem_limit") or ""
    shortage = Shortage(
        what,
        is_at_limit=failures.ARENA_AT_ITS_LIMIT in message,
        limit=int(limit) if limit.isdecimal() and int(limit) < 2**63 else None,
        needed=taken + (int(requested[1]) if requested else 0),
        memory=driver.memory(device_id),
        held_here=driver.memory_of_this_process(device_id),
    )
    summary, remedy = blame(shortage)
    evidence = (*_figures(shortage, device_id), remedy, message)
    return Problem("out-of-memory", summary, evidence, transient=True)


def blame(shortage: Shortage) -> tuple[str, str]:
    """Return a sentence with the cause of a shortage, and one with the remedy."""
    what, memory = shortage.what, shortage.memory
    smaller = "run a smaller batch" if what == "batch" else "use a smaller model"
    if shortage.is_at_limit:
        if shortage.limit is None:
            return f"The {what} does not fit within the arena's limit.", f"Raise it, or {smaller}."
        summary = f"The {what} does not fit within gpu_mem_limit, {shortage.limit / MIB:.0f} MiB."
        return summary, f"Raise gpu_mem_limit, or {smaller}."
    if memory is None:
        return "The GPU has too little free memory.", "End what `nvidia-smi` shows on it."

    used, enough_to_blame = memory.total - memory.free, SHARE_TO_BLAME * memory.total
    if shortage.needed > memory.total or used < enough_to_blame:
        return f"The {what} is too large for this GPU.", f"Use a larger GPU, or {smaller}."
    if shortage.held_here is None:
        summary = "Other processes, or other code in this one, hold too much of the GPU's memory."
    elif used - shortage.held_here >= enough_to_blame:
        summary = "Other processes hold too much of the GPU's memory."
    else:
        summary = f"The {what} does not fit beside what this process holds on the GPU."
        return summary, f"Drop the sessions and tensors that are not needed, or {smaller}."
    return summary, f"End what `nvidia-smi` shows on it, or {smaller}."


def _figures(shortage: Shortage, device_id: int) -> list[str]:
    lines = []
    if shortage.memory:
        free, total = (size // MIB for size in shortage.memory)
        lines.append(f"GPU {device_id}: {free} of {total} MiB free.")
    if shortage.held_here is not None:
        lines.append(f"This process holds {shortage.held_here // MIB} MiB.")
    if shortage.needed >= MIB and not shortage.is_at_limit:
        lines.append(f"The {shortage.what} needs at least {shortage.needed // MIB} MiB more.")
    return lines
