"""Run ONNX models on backends that are plugins, in memory that the caller owns."""

from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

from moorage._lazy import import_on_use
from moorage.errors import MoorageError

if TYPE_CHECKING:
    from moorage.graph.frames import Frame
    from moorage.runtime.binding import Binding
    from moorage.runtime.network import Network
    from moorage.runtime.report import Report
    from moorage.runtime.runtime import Runtime
    from moorage.runtime.state import State

__all__ = [
    "DEMO_MODEL",
    "Binding",
    "Frame",
    "MoorageError",
    "Network",
    "Report",
    "Runtime",
    "State",
    "hookimpl",
]

hookimpl = pluggy.HookimplMarker("moorage")
"""The decorator that marks a function as a plugin's hook."""

DEMO_MODEL = Path(__file__).parent / "cli" / "assets" / "digits.onnx"
"""A small classifier of handwritten digits: float32 `input` [batch, 1, 8, 8] gives `logits`."""

# Imported on first use, so that the planner or `moorage --help` does not pay for the runtime.
_MODULES = {
    "Binding": "moorage.runtime.binding",
    "Frame": "moorage.graph.frames",
    "Network": "moorage.runtime.network",
    "Report": "moorage.runtime.report",
    "Runtime": "moorage.runtime.runtime",
    "State": "moorage.runtime.state",
}

import_on_use(globals(), _MODULES)
