"""Another name for `onnxruntime_pybind11_state`, as in onnxruntime."""

from moorage.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
