"""When a session should give back its memory, whether it may, and how ONNX Runtime is made to."""

from __future__ import annotations

import functools
import math
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING

from ortboot._data.providers import CUDA, GRAPH_OPTIONS, STREAM_OPTION
from ortboot._errors import is_ort_class
from ortboot._gpu import driver
from ortboot._inference import streams
from ortboot._ort import runtime
from ortboot._ort.construct import LOG_ONLY_FATAL, config_entry
from ortboot._system.threads import Task

if TYPE_CHECKING:
    from ortboot._ort.protocols import Native, Session

SHRINK_ENTRY = "memory.enable_memory_arena_shrinkage"
SHARED_ARENA_ENTRY = "session.use_env_allocators"

# A run is small if the largest run, whose memory the session still holds, was this many times it.
LARGE_TO_SMALL = 4
SMALL_RUNS_TO_WAIT = 20
# If a large run comes this soon after a release, the load is mixed, and the release was a waste.
SOON_SECONDS = 60

# The GPU counts as idle if it finishes all that is queued within this time.
IDLE_SECONDS = 0.02
# The pause after each probe that finds it busy is twice the last, so this many last for days.
PROBES, FIRST_PAUSE_SECONDS = 24, 0.01
CU_JIT_INPUT_PTX = 1
EMPTY_PTX = b".version 6.0\n.target sm_30\n.address_size 64\n"


class ReleasePolicy:
    """Decides from the sizes of a session's runs when it holds more memory than they need.

    Threads use this without a lock. At worst a run is not counted.
    """

    def __init__(self) -> None:
        self._largest = 0
        self._small_runs = 0
        self._largest_small = 0
        self._runs_to_wait = SMALL_RUNS_TO_WAIT
        # These describe the last release, until a large run has come after it.
        self._released_size, self._released_at = math.inf, 0.0

    def is_due_after(self, size: int) -> bool:
        """Note a run of this many bytes, and return whether memory should be given back."""
        if size * LARGE_TO_SMALL > self._released_size:
            is_soon = time.monotonic() - self._released_at < SOON_SECONDS
            self._runs_to_wait = self._runs_to_wait * 2 if is_soon else SMALL_RUNS_TO_WAIT
            self._released_size = math.inf

        if size * LARGE_TO_SMALL >= self._largest:
            if size > self._largest:
                self._largest = size
            self._small_runs = self._largest_small = 0
            return False

        self._small_runs += 1
        if size > self._largest_small:
            self._largest_small = size
        return self._small_runs >= self._runs_to_wait

    def note_release(self) -> None:
        """Note that memory is being given back."""
        self._released_size, self._released_at = self._largest, time.monotonic()
        self._largest, self._small_runs, self._largest_small = self._largest_small, 0, 0


class Arena:
    """The memory that a native session keeps on the GPU.

    Attributes:
        can_shrink: False if a CUDA graph may be using memory there. To the arena that looks free.
    """

    def __init__(self, session: Session, gpu: int) -> None:
        self._gpu, self._output = gpu, session.get_outputs()[0].name
        self.can_shrink = not (shares_arena(session) or _may_be_captured(session))

    def shrink(self, native: Native) -> None:
        """Free each region that is wholly unused. This waits for all the work on the GPU."""
        if self.can_shrink:
            shrink_arena(native, self._output, self._gpu)


class IdleProbe:
    """Tells whether a GPU is idle, without disturbing whatever else is using it.

    To free memory, the driver waits for the whole GPU and meanwhile holds up every other thread.
    cuCtxSynchronize waits without doing so, but breaks any thread's capture. Unloading a module
    does neither. Loading one holds up other threads too, so a stock is loaded at quiet times.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._modules: list[c_void_p] = []
        self._image: c_void_p | None = None
        self._task: Task[None] | None = None
        self._context_id, self._next_try = 0, 0.0

    def prepare(self) -> None:
        """Fill the stock. A module that fails to load will make the GPU seem idle."""
        self._forget_if_reset()
        with streams.freeing(self._gpu):
            self._image = self._image or _compile_empty_module()
            while len(self._modules) < PROBES:
                module = c_void_p()
                driver.call("cuModuleLoadData", byref(module), self._image)
                self._modules.append(module)
        self._next_try = 0.0

    def is_idle(self) -> bool:
        """Return whether the GPU is idle. If it has lately been busy, say no without asking."""
        now = time.monotonic()
        if now < self._next_try or (self._task and self._task.is_running()):
            return False
        self._next_try = now + FIRST_PAUSE_SECONDS * 2 ** (PROBES - len(self._modules))
        return self.wait(IDLE_SECONDS)

    def wait(self, timeout: float = math.inf) -> bool:
        """Wait for the work that is queued on the GPU, and return whether it is seen to be done."""
        if sys.is_finalizing():  # A new thread would never start.
            return False
        self._forget_if_reset()
        try:
            module = self._modules.pop()
        except IndexError:
            return False
        self._task = task = Task("idle probe", self._unload, module)
        if not task.wait(timeout):
            return False
        self.prepare()
        return True

    def _forget_if_reset(self) -> None:
        """Drop the stock if the program has reset the GPU, which has destroyed every module."""
        context_id = c_uint64()
        driver.call("cuCtxGetId", driver.context(self._gpu), byref(context_id))
        if context_id.value != self._context_id:
            self._modules, self._image, self._context_id = [], None, context_id.value

    def _unload(self, module: c_void_p) -> None:
        with streams.freeing(self._gpu):
            driver.call("cuModuleUnload", module)


@functools.lru_cache(maxsize=None)
def idle_probe(gpu: int) -> IdleProbe:
    """Return the one probe of a GPU."""
    return IdleProbe(gpu)


def shrink_arena(native: Native, output: str, gpu: int) -> None:
    """Have a native session, which has that output, free the unused regions of its arena."""
    options = runtime.imported().RunOptions()
    if not hasattr(options, "add_run_config_entry"):  # An older release cannot shrink an arena.
        return
    options.add_run_config_entry(SHRINK_ENTRY, f"gpu:{gpu}")
    options.log_severity_level = LOG_ONLY_FATAL
    options.terminate = True  # Only a run can shrink it. This one fails before its first node.
    try:
        with driver.keep_current_context(), streams.freeing(gpu):
            native.run([output], {}, options)
    except Exception as error:
        if not is_ort_class(type(error)):
            raise


def has_free_sizes(session: Session) -> bool:
    """Return whether a model's runs may differ in size. An empty shape may be an unknown one."""
    shapes = [each.shape for each in (*session.get_inputs(), *session.get_outputs())]
    return not all(shape and all(isinstance(size, int) for size in shape) for shape in shapes)


def shares_arena(session: Session) -> bool:
    """Return whether other sessions may use the same arena, as all those of a plugin do."""
    entry = config_entry(session.get_session_options(), SHARED_ARENA_ENTRY)
    return entry == "1" or runtime.uses_plugin()


def has_graph_of_orts(session: Session) -> bool:
    """Return whether ONNX Runtime captures graphs of a session itself."""
    options = session.get_provider_options()
    switches = (options.get(provider, {}).get(name) for provider, name in GRAPH_OPTIONS.items())
    return any(switch in ("1", "True", "true") for switch in switches)


def _compile_empty_module() -> c_void_p:
    """Return an empty module's image for the current GPU. Each compilation takes milliseconds."""
    linker, image, size = c_void_p(), c_void_p(), c_size_t(len(EMPTY_PTX) + 1)
    driver.call("cuLinkCreate_v2", 0, None, None, byref(linker))
    driver.call("cuLinkAddData_v2", linker, CU_JIT_INPUT_PTX, EMPTY_PTX, size, None, 0, None, None)
    driver.call("cuLinkComplete", linker, byref(image), byref(size))
    return image  # It belongs to the linker, which is therefore kept.


def _may_be_captured(session: Session) -> bool:
    """Return whether anyone but ortboot could have made a CUDA graph of a session's runs."""
    options = session.get_provider_options()
    if not options.get(CUDA) or has_graph_of_orts(session):
        return True
    # A caller can capture only on a stream that it has given, and never on the default one.
    given = {each.get(STREAM_OPTION, "0") for each in options.values()}
    return not given <= {"", "0", str(streams.DEFAULT_STREAM)}
