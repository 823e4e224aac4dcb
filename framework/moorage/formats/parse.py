"""Parses an ONNX file without reading its large weights.

Protobuf would hold every weight in memory, twice while it parses. So the wire format is walked
first, and each large payload is replaced by a short *stub* in the same field. Protobuf then applies
its own rules to fields that repeat or come in any order. Last, each stub that is left becomes a
note of where its payload is, in the form of side-file data.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from moorage.errors import ModelError
from moorage.formats import lookalikes
from moorage.formats.sources import THIS_FILE, Source
from moorage.graph.limits import MAX_NESTING, MAX_STRUCTURE_BYTES, too_deep

_LARGE = 4096
_MAX_FIELDS = 1_000_000
"""Past this many, the rest is left to protobuf, which is far quicker at walking."""
_MAX_TENSOR_FIELDS = 1000
"""The same for one tensor, which may give each element a field of its own."""

_VARINT, _FIXED_64, _SIZED, _GROUP_START, _GROUP_END, _FIXED_32 = range(6)
_FIXED_LENGTHS = {_FIXED_64: 8, _FIXED_32: 4, _GROUP_START: 0, _GROUP_END: 0}

# By message, the fields that lead to tensors.
_FIELDS_TO_TENSORS = {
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
        TensorProto.RAW_DATA_FIELD_NUMBER: "bytes",
        TensorProto.FLOAT_DATA_FIELD_NUMBER: "floats",  # Packed, they are the same as raw bytes.
    },
}


class _Field(NamedTuple):
    """Where one field of a protobuf message lies in the file."""

    number: int
    wire_type: int
    start: int
    content: int
    end: int


def parse(source: Source, filename: str = "") -> onnx.ModelProto:
    """The model in `source`. Its large tensors refer to the location `THIS_FILE`."""
    if not source.size:
        raise ModelError(f"{source.name} is empty. Export or download it again.")
    try:
        model = _parse(source)
        check_complete(model, source.name)
    except ModelError:
        what = lookalikes.identify(source.read(0, lookalikes.HEAD_BYTES), filename)
        if what is None:
            raise
        raise ModelError(f"{source.name} is not an ONNX model: {what}.") from None
    finally:
        source.check_unchanged()
    return model


def check_complete(model: onnx.ModelProto, name: str) -> None:
    """Refuse a message that lacks what every model has. Protobuf requires no field."""
    parts = {
        "graph": model.HasField("graph"),
        "opset": model.opset_import,
        "output": model.graph.output,
    }
    for part, present in parts.items():
        if not present:
            raise ModelError(f"{name} is not an ONNX model, or is truncated: it has no {part}.")


def _parse(source: Source) -> onnx.ModelProto:
    stubs, model = _Stubs(source), onnx.ModelProto()
    try:
        model.ParseFromString(_Walk(source, stubs).message("model", 0, source.size, depth=0))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep() from None
        raise ModelError(
            f"{source.name} is not an ONNX model, or is truncated or damaged. "
            "Export or download it again."
        ) from None
    for tensor in tensors_of(model.graph):
        stubs.resolve(tensor)
    return model


def tensors_of(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    """Every tensor that `_FIELDS_TO_TENSORS` leads to."""
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from tensors_of(attribute.g)


class _Stubs:
    """Stand-ins for payloads: a random mark that no file can foresee, an offset and a length.

    They are hexadecimal digits, which are also ordinary floats, and so fit either field.
    """

    _PLACE_DIGITS = 32

    def __init__(self, source: Source) -> None:
        self._source = source
        self._mark = os.urandom(16).hex().encode()

    def make(self, offset: int, length: int) -> bytes:
        return b"%s%016x%016x" % (self._mark, offset, length)

    def resolve(self, tensor: TensorProto) -> None:
        """Point the tensor at its payload, if that is one stub."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return
        payload = tensor.raw_data
        if not payload and tensor.data_type in (TensorProto.FLOAT, TensorProto.COMPLEX64):
            payload = np.array(tensor.float_data, "<f4").tobytes()
        first, *stubbed = payload.split(self._mark)
        if not stubbed:
            return
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
        if not first and [len(part) for part in stubbed] == [self._PLACE_DIGITS]:
            _refer(tensor, *self._place(stubbed[0]))
        else:  # Floats in several runs are not in one place, so they are read now.
            tensor.raw_data = b"".join([first, *map(self._filled, stubbed)])

    def _place(self, digits: bytes) -> tuple[int, int]:
        return int(digits[:16], 16), int(digits[16:32], 16)

    def _filled(self, part: bytes) -> bytes:
        return self._source.array(*self._place(part)).tobytes() + part[self._PLACE_DIGITS :]


def _refer(tensor: TensorProto, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", THIS_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


class _Walk:
    """Copies a file's messages, with stubs in place of their large payloads."""

    def __init__(self, source: Source, stubs: _Stubs) -> None:
        self._source = source
        self._stubs = stubs
        self._fields_left = _MAX_FIELDS
        self._bytes_left = MAX_STRUCTURE_BYTES

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        """The message between two offsets."""
        if depth > MAX_NESTING + 1:
            raise too_deep()
        parts = []
        most = _MAX_TENSOR_FIELDS if kind == "tensor" else _MAX_FIELDS
        for field in self._fields(start, end, most):
            inner = _FIELDS_TO_TENSORS[kind].get(field.number)
            if inner and field.end - field.content >= _LARGE:
                parts += [self._copy(start, field.start), self._slim(inner, field, depth)]
                start = field.end
        return b"".join([*parts, self._copy(start, end)])

    def _slim(self, kind: str, field: _Field, depth: int) -> bytes:
        length = field.end - field.content
        if kind in _FIELDS_TO_TENSORS:
            content = self.message(kind, field.content, field.end, depth + (kind == "graph"))
        elif kind == "floats" and length % 4:
            raise DecodeError
        else:
            content = self._stubs.make(field.content, length)
        return _encode(field.number << 3 | _SIZED) + _encode(len(content)) + content

    def _copy(self, start: int, end: int) -> bytes:
        self._bytes_left -= end - start
        if self._bytes_left < 0:
            raise ModelError(f"{self._source.name} has over 2 GiB that are not raw weights.")
        return self._source.read(start, end - start)

    def _fields(self, position: int, end: int, most: int) -> Iterator[_Field]:
        """A message's own fields. ONNX has no groups, so what lies in one is some tool's own."""
        groups = 0
        while position < end and most and self._fields_left:
            most -= 1
            self._fields_left -= 1
            field = self._field(position)
            groups += (field.wire_type == _GROUP_START) - (field.wire_type == _GROUP_END)
            if field.end > end or not field.number or groups < 0:
                raise DecodeError
            if not groups:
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
        elif wire_type in _FIXED_LENGTHS:
            length = _FIXED_LENGTHS[wire_type]
        else:
            raise DecodeError
        return _Field(tag >> 3, wire_type, start, start + used, start + used + length)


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
