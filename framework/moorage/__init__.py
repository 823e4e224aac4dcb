"""Run ONNX models on backends that are plugins, in memory that the caller owns."""

import pluggy

from moorage.errors import MoorageError

hookimpl = pluggy.HookimplMarker("moorage")

__all__ = ["MoorageError", "hookimpl"]
