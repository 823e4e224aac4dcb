"""Run ONNX models on backends that are plugins, in memory that the caller owns."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import pluggy

from moorage.errors import MoorageError

if TYPE_CHECKING:
    from moorage.graph.frames import Frame
    from moorage.runtime.binding import Binding
    from moorage.runtime.network import Network
    from moorage.runtime.report import Report
    from moorage.runtime.runtime import Runtime
    from moorage.runtime.state import State

__all__ = ["Binding", "Frame", "MoorageError", "Network", "Report", "Runtime", "State", "hookimpl"]

hookimpl = pluggy.HookimplMarker("moorage")

# Imported on first use, so that the planner or `moorage --help` does not pay for the runtime.
_HOMES = {
    "Binding": "moorage.runtime.binding",
    "Frame": "moorage.graph.frames",
    "Network": "moorage.runtime.network",
    "Report": "moorage.runtime.report",
    "Runtime": "moorage.runtime.runtime",
    "State": "moorage.runtime.state",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'moorage' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
