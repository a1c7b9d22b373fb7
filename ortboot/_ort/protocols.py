"""Types for the parts of onnxruntime that ortboot uses. Only type checkers import this."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Protocol, Sequence

# This holds each provider's options, in the providers' order of precedence.
Providers = Mapping[str, Mapping[str, str]]


class SessionOptions(Protocol):
    """The class onnxruntime.SessionOptions."""

    enable_mem_pattern: bool
    enable_profiling: bool
    graph_optimization_level: object
    intra_op_num_threads: int
    log_severity_level: int
    optimized_model_filepath: str
    profile_file_prefix: str
    use_deterministic_compute: bool
    use_per_session_threads: bool

    def add_initializer(self, name: str, value: object) -> None: ...
    def add_session_config_entry(self, key: str, value: str) -> None: ...
    def get_session_config_entry(self, key: str) -> str: ...


class RunOptions(Protocol):
    """The class onnxruntime.RunOptions."""

    log_severity_level: int
    terminate: bool

    def add_run_config_entry(self, key: str, value: str) -> None: ...
    def get_run_config_entry(self, key: str) -> str: ...


class Binding(Protocol):
    """The native object of an onnxruntime.IOBinding."""

    def bind_input(self, name: str, *array_or_place: object) -> None: ...
    def bind_output(self, name: str, *place: object) -> None: ...
    def get_outputs(self) -> Sequence[Any]: ...
    def synchronize_outputs(self) -> None: ...


class Native(Protocol):
    """The native object of an onnxruntime.InferenceSession."""

    session_options: SessionOptions

    def run(
        self, names: Sequence[str], feed: Mapping[str, Any], options: RunOptions | None
    ) -> Sequence[Any]: ...
    def run_with_iobinding(self, binding: Binding, options: RunOptions | None) -> None: ...


class Session(Protocol):
    """The class onnxruntime.InferenceSession. Only `private` may use its private parts."""

    _model_bytes: bytes | None
    _model_path: str | None
    _sess: Native
    _sess_options: SessionOptions | None
    _sess_options_initial: SessionOptions | None

    def __init__(self, *arguments: object, **keywords: object) -> None: ...
    def disable_fallback(self) -> None: ...
    def end_profiling(self) -> str: ...
    def get_input_memory_infos(self) -> Sequence[Any]: ...
    def get_inputs(self) -> Sequence[Any]: ...
    def get_output_memory_infos(self) -> Sequence[Any]: ...
    def get_outputs(self) -> Sequence[Any]: ...
    def get_overridable_initializers(self) -> Sequence[Any]: ...
    def get_provider_graph_assignment_info(self) -> Sequence[Any]: ...
    def get_provider_options(self) -> dict[str, dict[str, str]]: ...
    def get_providers(self) -> Sequence[str]: ...
    def get_session_options(self) -> SessionOptions: ...
    def run(self, *arguments: Any) -> Sequence[Any]: ...


class Ort(Protocol):
    """The module onnxruntime."""

    __version__: str
    capi: Any
    GraphOptimizationLevel: Any
    InferenceSession: type[Session]
    IOBinding: Any
    OrtValue: Any
    RunOptions: Callable[[], RunOptions]
    SessionOptions: Callable[[], SessionOptions]

    def get_all_providers(self) -> Sequence[str]: ...
    def get_available_providers(self) -> Sequence[str]: ...
    def register_execution_provider_library(self, name: str, path: str) -> None: ...
    def set_default_logger_severity(self, severity: int) -> None: ...
