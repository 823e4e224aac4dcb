"""Moving a tensor's bytes between arrays and regions."""

from typing import TypeAlias

import numpy as np

from moorage.errors import ProtectedError
from moorage.graph.values import Array, Tensor
from moorage.memory import MemorySource, Span
from moorage.memory._handle import bytes_of
from moorage.memory._host import HostRegion

Value: TypeAlias = Array | Span


def put(value: Value, target: Span, size: int) -> None:
    if size == 0:
        return
    if not isinstance(value, Span):
        target.region.write(target.offset, bytes_of(np.ascontiguousarray(value)))
    elif _protected(value) and not _protected(target):
        raise ProtectedError("A protected tensor cannot be copied into unprotected memory.")
    else:
        value.region.copy_to(value.offset, target.region, target.offset, size)


def fetch(value: Value, tensor: Tensor) -> Array:
    """A fresh array of the value."""
    if not isinstance(value, Span):
        return np.array(value, order="C")
    if _protected(value):
        raise ProtectedError(f"Tensor {tensor.name!r} is protected, so the host cannot read it.")
    array = np.empty(tensor.dims, tensor.dtype)
    if array.size:
        value.region.read(value.offset, bytes_of(array))
    return array


def direct_view(span: Span, tensor: Tensor) -> Array | None:
    """The tensor as an array, if it lies in memory that the host may touch without ceremony."""
    plain = type(span.region) is HostRegion and not span.region.bracketed
    return span.array(tensor.dims, np.dtype(tensor.dtype)) if plain else None


def _protected(span: Span) -> bool:
    return span.region.block.source is MemorySource.DMA_BUF_PROTECTED
