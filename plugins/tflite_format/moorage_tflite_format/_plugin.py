"""The hook of the plugin "tflite_format". The reader is imported when such a file first comes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import moorage
from moorage.plugins import ModelFile, ModelFormat

if TYPE_CHECKING:
    import onnx

MOORAGE_API_VERSION = 3


def _recognises(head: bytes) -> bool:
    """A flatbuffer starts with the offset of its root, and then names its schema."""
    return head[4:8] == b"TFL3"


def _read(file: ModelFile) -> onnx.ModelProto:
    from moorage_tflite_format._translation import translate

    return translate(file)


@moorage.hookimpl
def moorage_model_formats() -> list[ModelFormat]:
    return [ModelFormat("TensorFlow Lite", recognises=_recognises, read=_read)]
