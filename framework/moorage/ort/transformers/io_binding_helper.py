"""From the types of a session's inputs and outputs to those of NumPy and PyTorch."""

import importlib
from typing import Any

import onnx

from moorage.errors import InputError
from moorage.ort._values import dtype_of, type_name

__all__ = ["TypeHelper"]

_ELEMENTS = {f"tensor({type_name(code)})": code for code in onnx.TensorProto.DataType.values()[1:]}


class TypeHelper:
    """Converts names such as "tensor(float)"."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[Any]:
        if ort_type not in _ELEMENTS:
            raise InputError(f"{ort_type!r:.60} is not a tensor's type, such as 'tensor(float)'.")
        scalar: type[Any] = dtype_of(_ELEMENTS[ort_type]).type
        return scalar

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = dtype_of(TypeHelper.ort_type_to_numpy_type(ort_type)).name
        if (found := getattr(importlib.import_module("torch"), name, None)) is None:
            raise InputError(f"PyTorch has no type for {ort_type!r}.")
        return found
