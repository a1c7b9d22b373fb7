"""Opening a session that has a runner, and sending the session's methods to it.

The methods are set on the instance. So its class stays what it was, and no other session changes.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Callable, Mapping

from ortboot._data.providers import CPU, CUDA, GRAPH_OPTION, STREAM_OPTION
from ortboot._errors import log
from ortboot._inference import memory
from ortboot._inference.runner import Runner
from ortboot._ort import construct, failures, out_of_memory, runtime
from ortboot._ort.model import is_ort_format
from ortboot._session import create, slow_model, state
from ortboot._system.ort_install import release_of

if TYPE_CHECKING:
    from ortboot._inference.streams import Stream
    from ortboot._ort.protocols import Ort, Session
    from ortboot._ort.request import SessionRequest

    Method = Callable[..., Any]

# A session with graphs has to know when the program uses any of these.
OTHER_METHODS = ("io_binding", "run_async", "run_with_ort_values", "run_with_ortvaluevector")
METHODS = ("run", "run_with_iobinding", *OTHER_METHODS)
# These are the attributes that a session gains, besides the methods.
RUNNER, RUNNERS_METHODS, STREAMS = "_ortboot_runner", "_ortboot_methods", "_ortboot_streams"
RECREATE = "_create_inference_session"


def open_on_gpu(request: SessionRequest, constructor: create.Constructor[Session]) -> Session:
    """Create a session as `create.open_on_gpu` does, and give it a runner."""
    session, stream = create.open_on_gpu(request, functools.partial(_construct, constructor))
    finish(session, request, stream)
    return session


def finish(session: Session, request: SessionRequest, graph_stream: Stream | None = None) -> None:
    """Take the last steps for a GPU session that has passed every check."""
    # CuPy destroys a stream together with its object, and ONNX Runtime has only the address.
    if request.streams:
        vars(session)[STREAMS] = request.streams
    plain = construct.plain_view(runtime.imported(), session)
    if _is_on_cuda(plain):
        runner = Runner(runtime.imported(), plain, keep_memory=request.keep_memory)
        if graph_stream:
            _add_graphs(runner, graph_stream, request.providers[CUDA])
        _attach(session, runner)
    slow_model.warn_if_slow(plain, request.model)


def release_memory(session: Session) -> None:
    """Give back what any session holds on the GPU and is not using."""
    if RUNNER in vars(session):
        vars(session)[RUNNER].release_memory()
    elif _is_on_cuda(session):
        Runner(runtime.imported(), session, keep_memory=True).release_memory()


def runners_method(session: Session, name: str) -> Method | None:
    """Return what serves one of METHODS for a session, or None if ONNX Runtime's own does."""
    method: Method | None = vars(session).get(RUNNERS_METHODS, {}).get(name)
    return method


def _is_on_cuda(session: Session) -> bool:
    """Return whether CUDA comes before the CPU among a session's providers."""
    return next((name for name in session.get_providers() if name in (CUDA, CPU)), CPU) == CUDA


def _construct(
    constructor: create.Constructor[Session], ort: Ort, request: SessionRequest
) -> tuple[Session, Stream | None]:
    """Call a constructor, with any stream for graphs, and a second time if memory is short."""
    stream = None
    if request.has_graphs_of_ours(release_of(ort.__version__)):
        from ortboot._inference.streams import Stream

        stream = Stream(int(request.device))
        request = request.with_stream_for_graphs(stream.handle)
    is_ort_model = is_ort_format(request.model)
    if is_ort_model:
        constructor = functools.partial(_construct_from_ort_format, constructor)
    try:
        return constructor(ort, request), stream
    except Exception as error:
        if not out_of_memory.is_shown_by(error):
            raise
        failures.release_frames(error)
        out_of_memory.free_elsewhere(error, int(request.device))
    return constructor(ort, request), stream


def _construct_from_ort_format(
    constructor: create.Constructor[Session], ort: Ort, request: SessionRequest
) -> Session:
    """Try an .ort model as ONNX, and construct the session from whichever form can run."""
    from ortboot._ort import ort_format  # Few models are in that format.

    trial = ort_format.try_as_onnx(ort, request)
    if trial.replacement:
        log("the .ort model is loaded as ONNX, as it lacks copies between the CPU and the GPU")
        request = request._replace(model=trial.replacement)
    session = constructor(ort, request)
    state.placements[session._sess] = trial.placed
    return session


def _add_graphs(runner: Runner, stream: Stream, options: Mapping[str, str]) -> None:
    from ortboot._inference.graphs import Graphs

    ort, session = runtime.imported(), runner.session
    runner.graphs = Graphs(ort, session, stream, options)
    # The options are reported as they were given, so that they can serve for another session.
    callers_stream = options.get(STREAM_OPTION, "0")
    session._provider_options.setdefault(CUDA, {}).update(
        {GRAPH_OPTION: "1", STREAM_OPTION: callers_stream},
        has_user_compute_stream=str(int(callers_stream != "0")),
    )
    # The creating thread has a set of ONNX Runtime's buffers to itself until its first run. After
    # this one, all threads use the same set, as `GraphCache.note_run` assumes.
    memory.shrink_arena(ort, session, runner.device_id)


def _attach(session: Session, runner: Runner) -> None:
    methods: dict[str, Method] = {"run": runner.run}
    if runner.graphs:
        methods["run_with_iobinding"] = runner.run_with_iobinding
        for name in OTHER_METHODS:
            methods[name] = functools.partial(runner.call_other_method, name)

    own_class = construct.own_class(runtime.imported())
    for name, method in methods.items():
        # A subclass's own method has to come first. `patch` leads its super() call to the runner.
        if getattr(type(session), name, None) is getattr(own_class, name, ()):
            vars(session)[name] = method
    recreate = functools.partial(_recreate, weakref.ref(session), runner.keeps_memory)
    vars(session).update({RECREATE: recreate, RUNNERS_METHODS: methods, RUNNER: runner})


def _recreate(
    reference: weakref.ref[Session], keep_memory: bool, *arguments: Any, **keywords: Any
) -> None:
    """Replace the runner when `set_providers` replaces the native session."""
    session = reference()
    assert session is not None
    _detach(session)
    getattr(type(session), RECREATE)(session, *arguments, **keywords)
    plain = construct.plain_view(runtime.imported(), session)
    if RUNNER not in vars(session) and _is_on_cuda(plain):
        _attach(session, Runner(runtime.imported(), plain, keep_memory=keep_memory))


def _detach(session: Session) -> None:
    attributes = vars(session)
    attributes.pop(RUNNER, None)
    for name, method in attributes.pop(RUNNERS_METHODS, {}).items():
        if attributes.get(name) is method:
            del attributes[name]
