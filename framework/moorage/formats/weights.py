"""Turns a file's tensors into constants. Those that are still on disk stay there until read."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import numpy as np
import onnx

from moorage.errors import ModelError
from moorage.formats.sources import SideFiles, Source
from moorage.graph.limits import check_shape
from moorage.graph.values import Array, Data, Tensor

_MAX_SPARSE_ELEMENTS = 2**28

# The types that a file packs several to a byte, and NumPy does not.
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4": 4, "FLOAT6": 6}


def dtype_of(element_type: int) -> np.dtype[Any] | None:
    """NumPy's type for one of ONNX's. Strings and the undefined type have none."""
    if element_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        return None
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelError(f"The model uses element type {element_type}, unknown to ONNX.") from None


def dense(name: str, proto: onnx.TensorProto, files: SideFiles) -> Tensor:
    """The constant that `proto` holds or points to. It keeps no reference to `proto`."""
    shape = tuple(proto.dims)
    check_shape(f"Weight {name!r}", shape)
    dtype = dtype_of(proto.data_type)
    if proto.data_location != onnx.TensorProto.EXTERNAL:
        return Tensor(name, dtype, shape, Data.of(_decode(name, proto)))
    if dtype is None:
        raise ModelError(f"Weight {name!r} is stored as raw bytes, but is not made of numbers.")
    length = -(-math.prod(shape) * _bits(proto.data_type, dtype) // 8)
    source, offset = _locate(name, proto, length, files)
    read = partial(_read, source, offset, length, proto.data_type, shape)
    return Tensor(name, dtype, shape, Data(read))


def sparse(name: str, proto: onnx.SparseTensorProto, files: SideFiles) -> Tensor:
    """A sparse constant, as the dense one that it stands for."""
    shape = tuple(proto.dims)
    check_shape(f"Weight {name!r}", shape)
    if math.prod(shape) > _MAX_SPARSE_ELEMENTS:
        raise ModelError(f"Sparse weight {name!r} stands for over 2**28 elements, the limit.")
    values, indices = (dense(name, part, files).value() for part in (proto.values, proto.indices))
    try:
        array = np.zeros(shape, values.dtype)
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(f"Sparse weight {name!r} has wrong indices: {error}.") from None
    return of_array(name, array)


def of_array(name: str, array: Array) -> Tensor:
    """A constant of numbers or of strings."""
    dtype = None if array.dtype.kind in "OUS" else array.dtype
    return Tensor(name, dtype, array.shape, Data.of(array))


def _bits(element_type: int, dtype: np.dtype[Any]) -> int:
    family = onnx.TensorProto.DataType.Name(element_type).split("E")[0]
    return _PACKED_BITS.get(family, 8 * dtype.itemsize)


def _decode(name: str, proto: onnx.TensorProto) -> Array:
    if proto.HasField("raw_data") and _has_typed_data(proto) and not proto.raw_data:
        proto = copy.deepcopy(proto)  # An empty `raw_data` is only a default that was stated.
        proto.ClearField("raw_data")
    try:
        return _canonical(onnx.numpy_helper.to_array(proto))
    except (ValueError, TypeError, KeyError, IndexError, MemoryError) as error:
        raise ModelError(
            f"The data of weight {name!r} does not fit its type and shape: {error}."
        ) from None


def _has_typed_data(proto: onnx.TensorProto) -> bool:
    fields = (proto.float_data, proto.double_data, proto.int32_data, proto.int64_data)
    return any((*fields, proto.uint64_data))


def _canonical(array: Array) -> Array:
    """Kernels take a bool to be 0 or 1, and a file may hold any byte."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype == np.bool_ else array


def _locate(name: str, proto: onnx.TensorProto, size: int, files: SideFiles) -> tuple[Source, int]:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location")
    if not location or not isinstance(location, str):
        raise ModelError(f"Weight {name!r} is in a side file, but the model does not name it.")
    try:
        offset, length = (int(entries.get(key) or 0) for key in ("offset", "length"))
    except ValueError:
        raise ModelError(f"The offset or length of weight {name!r} is not a number.") from None
    if length not in (0, size):  # As for onnxruntime, 0 leaves it to the shape.
        raise ModelError(f"Weight {name!r} has {length} bytes; its type and shape need {size}.")
    source = files[location]
    if not 0 <= offset <= source.size - size:
        raise ModelError(
            f"{source.name} is truncated: it has {source.size} bytes, and weight {name!r} "
            f"should lie from {offset} to {offset + size}. Export or download it again."
        )
    return source, offset


def _read(source: Source, offset: int, length: int, kind: int, shape: tuple[int, ...]) -> Array:
    raw = source.array(offset, length)
    dtype = np.dtype(dtype_of(kind))
    if _bits(kind, dtype) >= 8:
        return _canonical(raw.view(dtype).reshape(shape))
    packed = onnx.TensorProto(data_type=kind, dims=shape, raw_data=raw.tobytes())
    return onnx.numpy_helper.to_array(packed)
