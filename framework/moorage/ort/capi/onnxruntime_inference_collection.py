"""Where onnxruntime defines its Python classes."""

from moorage.ort._binding import IOBinding
from moorage.ort._session import InferenceSession
from moorage.ort._values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
