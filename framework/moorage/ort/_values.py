"""`OrtValue`, a tensor in host memory, and the names and numbers of element types."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from moorage.ort import _errors


def type_name(element: int) -> str:
    """An ONNX element type as onnxruntime spells it, such as "float" or "int64"."""
    return str(onnx.TensorProto.DataType.Name(element)).lower()


def dtype_of(element: int | DTypeLike) -> np.dtype[Any]:
    """An element type is given as NumPy's, or by its number in ONNX."""
    try:
        if isinstance(element, int):
            return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
        return np.dtype(element)
    except (KeyError, TypeError):
        raise _errors.RuntimeException(f"{element!r:.60} is not an element type.") from None


def check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise _errors.NotImplemented(
            f"moorage.ort does not support tensors on {device_type!r}, only on 'cpu'. "
            "For a device's memory, use Runtime.allocate_tensor and Network.bind."
        )


def array_at(address: int, shape: Sequence[int], element: int | DTypeLike) -> NDArray[Any]:
    """An array over the caller's memory, which the caller vouches for and keeps alive."""
    dtype = dtype_of(element)
    if dtype.hasobject or any(size < 0 for size in shape):
        raise _errors.RuntimeException(f"A pointer cannot be bound as {dtype}{list(shape)}.")
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if address <= 0:
        raise _errors.RuntimeException(f"A tensor of {nbytes} bytes cannot lie at {address}.")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_byte * nbytes).from_address(address)))


class OrtValue:
    """A tensor in host memory. It shares that memory with the array that it was made from."""

    def __init__(self, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSU":
            raise _errors.RuntimeException(
                f"An OrtValue is an array of numbers, not {array!r:.60}."
            )
        self._array = np.asarray(array, order="C")

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        check_device(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], onnx_element_type: int) -> Self:
        """The same bits as another type, such as bfloat16, which NumPy lacks."""
        return cls(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: int | DTypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> Self:
        check_device(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        return cls(np.from_dlpack(data))

    def numpy(self) -> NDArray[Any]:
        return self._array.view()

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        array, own = np.asarray(data), self._array
        if array.size != own.size or array.dtype != own.dtype:
            raise _errors.RuntimeException(
                f"An OrtValue of {own.dtype}{list(own.shape)} cannot be updated "
                f"from {array.dtype}{list(array.shape)}."
            )
        own[...] = array.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_type(self) -> str:
        return f"tensor({type_name(self.element_type())})"

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()
