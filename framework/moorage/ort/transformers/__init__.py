"""The one part of onnxruntime's tools for transformers that libraries need in order to run."""

from moorage.ort.transformers import io_binding_helper

__all__ = ["io_binding_helper"]
