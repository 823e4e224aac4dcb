"""Parses an ONNX file without reading its large weights.

Protobuf would hold every weight in memory, twice while it parses. So the wire format is walked
first, and each large payload is replaced by a note of where it is, in the form of side-file data.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from moorage.errors import ModelError
from moorage.graph.limits import MAX_NESTING, MAX_STRUCTURE_BYTES, too_deep
from moorage.graph.sources import THIS_FILE, Source

_LARGE = 4096
_MAX_FIELDS = 1_000_000
"""Past this many, the rest is left to protobuf, which is far quicker at walking."""

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5

# By message, the fields that lead to tensors.
_LEADS = {
    "model": {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph"},
    "graph": {
        onnx.GraphProto.NODE_FIELD_NUMBER: "node",
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "tensor",
    },
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {
        onnx.AttributeProto.T_FIELD_NUMBER: "tensor",
        onnx.AttributeProto.G_FIELD_NUMBER: "graph",
    },
    "tensor": {
        onnx.TensorProto.RAW_DATA_FIELD_NUMBER: "payload",
        onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER: "payload",  # Packed floats are the same bytes.
    },
}

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export the model to ONNX",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"<!doctype": "a web page. Download the raw file instead",
    b"<html": "a web page. Download the raw file instead",
}


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    end: int


def parse(source: Source) -> onnx.ModelProto:
    """The model in `source`. Its large tensors refer to the location `THIS_FILE`."""
    _refuse_lookalikes(source)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(_Walk(source).message("model", 0, source.size, depth=0))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep() from None
        raise ModelError(
            f"{source.name} is not an ONNX model, or is truncated or damaged. "
            "Export or download it again."
        ) from None
    return model


def _refuse_lookalikes(source: Source) -> None:
    if not source.size:
        raise ModelError(f"{source.name} is empty. Export or download it again.")
    start = source.read(0, 32).lower()
    for signature, what in _LOOKALIKES.items():
        if start.startswith(signature.lower()):
            raise ModelError(f"{source.name} is not an ONNX model: it is {what}.")


class _Walk:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._fields_left = _MAX_FIELDS
        self._bytes_left = MAX_STRUCTURE_BYTES

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        """The message between two offsets, less its large payloads."""
        if depth > MAX_NESTING + 1:
            raise too_deep()
        parts = []
        for field in self._fields(start, end):
            inner = _LEADS[kind].get(field.number)
            if inner and field.end - field.content >= _LARGE:
                parts += [self._copy(start, field.start), self._slim(inner, field, depth)]
                start = field.end
        return b"".join([*parts, self._copy(start, end)])

    def _slim(self, kind: str, field: _Field, depth: int) -> bytes:
        if kind == "payload":
            return _reference(field.content, field.end - field.content)
        content = self.message(kind, field.content, field.end, depth + (kind == "graph"))
        return _encode(field.number << 3 | _SIZED) + _encode(len(content)) + content

    def _copy(self, start: int, end: int) -> bytes:
        self._bytes_left -= end - start
        if self._bytes_left < 0:
            raise ModelError(f"{self._source.name} has over 2 GiB that are not raw weights.")
        return self._source.read(start, end - start)

    def _fields(self, position: int, end: int) -> Iterator[_Field]:
        while position < end and self._fields_left:
            self._fields_left -= 1
            field = self._field(position)
            if field.end > end or not field.number:
                raise DecodeError
            yield field
            position = field.end

    def _field(self, start: int) -> _Field:
        head = self._source.read(start, 20)
        tag, used = _decode(head, 0)
        wire_type = tag & 7
        if wire_type == _SIZED:
            length, used = _decode(head, used)
        elif wire_type == _VARINT:
            length = _decode(head, used)[1] - used
        elif wire_type in (_FIXED_64, _FIXED_32):
            length = 8 if wire_type == _FIXED_64 else 4
        else:
            raise DecodeError
        return _Field(tag >> 3, start, start + used, start + used + length)


def _reference(offset: int, length: int) -> bytes:
    """The fields of a tensor that say where its payload is. Protobuf merges them with the rest."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", THIS_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _decode(data: bytes, start: int) -> tuple[int, int]:
    """A varint, and the position after it."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError


def _encode(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
