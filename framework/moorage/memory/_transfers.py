"""Moving a tensor's bytes between arrays and regions."""

from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moorage.errors import ProtectedError
from moorage.memory._block import MemorySource
from moorage.memory._handle import bytes_of
from moorage.memory._host import HostRegion
from moorage.memory._region import Bytes, Region, Span

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = Array | Span


class Described(Protocol):
    """What is known of the tensor that a value holds."""

    @property
    def name(self) -> str: ...
    @property
    def dims(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...


def put(value: Value, target: Span, size: int) -> None:
    if size == 0:
        return
    if not isinstance(value, Span):
        target.region.write(target.offset, bytes_of(np.ascontiguousarray(value)))
    elif _protected(value) and not _protected(target):
        raise ProtectedError("A protected tensor cannot be copied into unprotected memory.")
    else:
        value.region.copy_to(value.offset, target.region, target.offset, size)


def fetch(value: Value, tensor: Described) -> Array:
    """A fresh array of the value."""
    if not isinstance(value, Span):
        return np.array(value, order="C")
    if _protected(value):
        raise ProtectedError(f"Tensor {tensor.name!r} is protected, so the host cannot read it.")
    array = np.empty(tensor.dims, tensor.dtype)
    if array.size:
        value.region.read(value.offset, bytes_of(array))
    return array


def direct_bytes(region: Region) -> Bytes | None:
    """All of a region as an array, if it is memory that the host may touch without ceremony."""
    plain = type(region) is HostRegion and not region.bracketed
    return Span(region, 0, size := region.block.size).array((size,), np.uint8) if plain else None


def _protected(span: Span) -> bool:
    return span.region.block.source is MemorySource.DMA_BUF_PROTECTED
