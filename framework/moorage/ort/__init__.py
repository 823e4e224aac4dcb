"""The Python API of onnxruntime, on Moorage. `install` makes `import onnxruntime` give it."""

from typing import TYPE_CHECKING, NoReturn

from moorage.ort import capi, transformers
from moorage.ort._binding import IOBinding
from moorage.ort._environment import (
    __version__,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from moorage.ort._errors import MissingNameError
from moorage.ort._install import install, uninstall
from moorage.ort._model import ModelMetadata, NodeArg
from moorage.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from moorage.ort._session import InferenceSession
from moorage.ort._values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "transformers",
    "uninstall",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise MissingNameError(name)
