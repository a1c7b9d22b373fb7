"""What is used of onnxruntime, which has no types of its own. Only type checkers import this."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Protocol, Sequence

Providers = Mapping[str, Mapping[str, str]]  # each provider's options, in order of precedence


class SessionOptions(Protocol):
    enable_profiling: bool
    intra_op_num_threads: int
    log_severity_level: int
    profile_file_prefix: str
    use_per_session_threads: bool

    def add_session_config_entry(self, key: str, value: str) -> None: ...


class Session(Protocol):
    _create_inference_session: Callable[..., object]

    def __init__(self, *arguments: object, **keywords: object) -> None: ...
    def disable_fallback(self) -> None: ...
    def end_profiling(self) -> str: ...
    def get_provider_options(self) -> Providers: ...
    def get_providers(self) -> Sequence[str]: ...
    def run(self, outputs: None, inputs: Mapping[str, Any]) -> Sequence[Any]: ...


class Ort(Protocol):
    """The module."""

    __version__: str
    InferenceSession: type[Session]
    SessionOptions: Callable[[], SessionOptions]

    def get_all_providers(self) -> Sequence[str]: ...
    def get_available_providers(self) -> Sequence[str]: ...
    def register_execution_provider_library(self, name: str, path: str) -> None: ...
