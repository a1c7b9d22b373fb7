"""Types for the parts of onnxruntime that ortboot uses. Only type checkers import this."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Protocol, Sequence

# This holds each provider's options, in the providers' order of precedence.
Providers = Mapping[str, Mapping[str, str]]


class SessionOptions(Protocol):
    """The class onnxruntime.SessionOptions."""

    enable_profiling: bool
    graph_optimization_level: object
    intra_op_num_threads: int
    log_severity_level: int
    profile_file_prefix: str
    use_per_session_threads: bool

    def add_session_config_entry(self, key: str, value: str) -> None: ...
    def get_session_config_entry(self, key: str) -> str: ...


class Session(Protocol):
    """The class onnxruntime.InferenceSession, with the private parts that `patch` relies on."""

    _create_inference_session: Callable[..., object]
    _model_bytes: bytes | None
    _model_path: str | None
    _sess_options: SessionOptions | None
    _sess_options_initial: SessionOptions | None

    def __init__(self, *arguments: object, **keywords: object) -> None: ...
    def disable_fallback(self) -> None: ...
    def end_profiling(self) -> str: ...
    def get_inputs(self) -> Sequence[Any]: ...
    def get_provider_graph_assignment_info(self) -> Sequence[Any]: ...
    def get_provider_options(self) -> Providers: ...
    def get_providers(self) -> Sequence[str]: ...
    def get_session_options(self) -> SessionOptions: ...
    def run(self, outputs: None, inputs: Mapping[str, Any]) -> Sequence[Any]: ...


class Ort(Protocol):
    """The module onnxruntime."""

    __version__: str
    capi: Any
    GraphOptimizationLevel: Any
    InferenceSession: type[Session]
    SessionOptions: Callable[[], SessionOptions]

    def get_all_providers(self) -> Sequence[str]: ...
    def get_available_providers(self) -> Sequence[str]: ...
    def register_execution_provider_library(self, name: str, path: str) -> None: ...
    def set_default_logger_severity(self, severity: int) -> None: ...
