"""Finds how a file stores a constant that the graph shows as floats."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from moorage.graph.values import Array, Node, Tensor

Float = Literal["float32", "float16", "bfloat16"]

_LEVELS: dict[str, Literal["int4", "int8"]] = {
    f"{sign}int{bits}": "int8" if bits == 8 else "int4" for sign in ("", "u") for bits in (2, 4, 8)
}
_HALVES: dict[str, Float] = {"float16": "float16", "bfloat16": "bfloat16"}
_BLOCK_FACTOR = 8
"""A block must be a multiple of this, so that it fills whole words."""
_WHOLE_FACTOR = 16
"""A block that has all of a channel is rounded up to a multiple of this."""


@dataclass(frozen=True, slots=True)
class Storage:
    """The form in which constant weights can be kept without loss.

    Quantised weights are unsigned *levels*. Each output channel's are cut into *blocks*, and a
    weight is its level less the block's zero point, times the block's scale.
    """

    dtype: Float | Literal["int4", "int8"] = "float32"
    block: int = 0
    """The levels in a block, a multiple of 8. With one scale for each channel, it has them all."""
    scales: Float = "float32"
    zeros: bool = False
    """Whether zero points are stored. If not, they are all `middle`."""
    coarse: bool = False
    """Whether the model allows the other factor to be rounded to 8 bits, a block at a time."""

    @property
    def bits(self) -> int:
        return {"int4": 4, "int8": 8, "float32": 32}.get(self.dtype, 16)

    @property
    def quantised(self) -> bool:
        return self.bits <= 8

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)


@dataclass(frozen=True, slots=True, eq=False)
class Weights:
    """A constant as a matrix with a row for each output channel, and the tensors that hold it.

    A convolution's row runs over the taps, and within each tap over the input channels.
    """

    storage: Storage
    values: Tensor
    axis: int
    """That of `values` along which the output channels lie."""
    scales: Tensor | None = None
    zeros: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor, axis: int, dtypes: Collection[str]) -> Weights:
        """The narrowest form among `dtypes` that a constant has, or else float32."""
        forms = reversed(list(_forms(tensor, axis)))
        return next((w for w in forms if w.storage.dtype in dtypes), cls(Storage(), tensor, axis))

    @classmethod
    def quantised(
        cls, levels: Tensor, axis: int, scales: Tensor, zeros: Tensor | None, block: int = 0
    ) -> Weights:
        """With no `block`, each channel is one."""
        depth = math.prod(levels.dims) // levels.dims[axis]
        block = block if 0 < block < depth else -(-depth // _WHOLE_FACTOR) * _WHOLE_FACTOR
        storage = Storage(_LEVELS[str(levels.dtype)], block, _narrowest(scales.value()))
        uneven = bool((_zero_points(levels, zeros, storage) != storage.middle).any())
        return cls(replace(storage, zeros=uneven), levels, axis, scales, zeros)

    @property
    def shape(self) -> tuple[int, int]:
        channels = self.values.dims[self.axis]
        return channels, math.prod(self.values.dims) // channels

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for weights that come from the same tensors in the same way."""
        return self.axis, *(t and t.name for t in (self.values, self.scales, self.zeros))

    def matrix(self, value: Array) -> Array:
        """The value of `values` as levels, or as floats of their own type. It may be strided."""
        rows = np.moveaxis(value, self.axis, 0)
        rows = np.moveaxis(rows, 1, -1).reshape(self.shape)
        return _unsigned(rows, self.storage) if self.storage.quantised else rows

    def parameters(self) -> list[Array]:
        """The scales and any zero points, in the types of `storage`, as [channels, blocks]."""
        if self.scales is None:
            return []
        found = [_narrowed(self.scales.value(), self.storage.scales)]
        if self.storage.zeros:
            found.append(_zero_points(self.values, self.zeros, self.storage))
        shape = (self.shape[0], -(-self.shape[1] // self.storage.block))
        by_channel = (np.moveaxis(p, self.axis, 0) if p.ndim > 1 else p for p in found)
        return [
            np.broadcast_to(p.reshape(len(p) if p.size > 1 else 1, -1), shape) for p in by_channel
        ]

    def equals(self, other: Weights) -> bool:
        """Exporters often write tied weights twice, so this compares values where it must."""
        forms = ((replace(w.storage, coarse=False), w.shape) for w in (self, other))
        if len(set(forms)) > 1:
            return False
        if self.key == other.key:
            return True
        if not all(map(np.array_equal, self.parameters(), other.parameters())):
            return False
        ours, theirs = (w.matrix(w.values.value()) for w in (self, other))
        return np.array_equal(ours[0], theirs[0]) and np.array_equal(ours, theirs)


def _forms(tensor: Tensor, axis: int, *, coarse: bool = False) -> Iterator[Weights]:
    """From the constant back to the file, each form in which it could be kept."""
    if half := _HALVES.get(str(tensor.dtype)):
        yield Weights(Storage(half), tensor, axis)
    elif tensor.dtype == np.float32:
        yield Weights(Storage(), tensor, axis)
    node = tensor.origin
    if node is None or node.domain or (source := node.input(0)) is None:
        return
    if node.op == "Identity":
        yield from _forms(source, axis, coarse=bool(node.attributes.get("coarse")))
    elif node.op == "Cast" and tensor.dtype == np.float32:
        yield from _forms(source, axis, coarse=coarse)
    elif node.op == "Transpose" and len(tensor.dims) == 2:
        yield from _forms(source, (node.attributes.get("perm") or (1, 0))[axis], coarse=coarse)
    elif node.op == "DequantizeLinear" and (found := _dequantised(node, axis, coarse)):
        yield found


def _dequantised(node: Node, axis: int, coarse: bool) -> Weights | None:
    """None unless there is one scale in all, for each channel, or for each block of a channel."""
    levels, scales, zeros = (t and _unwidened(t) for t in map(node.input, range(3)))
    assert levels is not None and scales is not None
    rank, block = len(levels.dims), 0
    if any(math.prod(t.dims) > 1 for t in (scales, zeros) if t):
        block = node.attributes.get("block_size", 0)
        across = node.attributes.get("axis", 1) % rank == axis
        if across == (block > 0) or (block > 0 and rank != 2):
            return None
    if str(levels.dtype) not in _LEVELS:
        return None
    found = Weights.quantised(levels, axis, scales, zeros, block)
    storage = replace(found.storage, coarse=coarse)
    return None if storage.block % _BLOCK_FACTOR else replace(found, storage=storage)


def _unwidened(tensor: Tensor) -> Tensor:
    """The levels of under 8 bits that the load made these bytes from, if it did."""
    node = tensor.origin
    source = node.input(0) if node and node.op == "Cast" else None
    return source if source and _LEVELS.get(str(source.dtype)) == "int4" else tensor


def _unsigned(levels: Array, storage: Storage) -> Array:
    """Signed levels are moved up by half their range."""
    if levels.dtype.name.endswith("int2"):
        plain = levels.astype(np.int8).view(np.uint8)
    else:
        plain = levels.view(np.uint8)
    moved = plain + np.uint8(0 if levels.dtype.name.startswith("u") else storage.middle)
    moved &= 2 * storage.middle - 1
    return moved


def _zero_points(levels: Tensor, zeros: Tensor | None, storage: Storage) -> Array:
    return _unsigned(np.atleast_1d(zeros.value() if zeros else np.zeros(1, levels.dtype)), storage)


def _narrowest(scales: Array) -> Float:
    """The scales of a model that was trained in 16 bits often need no more, whatever their type."""
    wide = scales.astype(np.float32)
    if not (wide.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    with np.errstate(all="ignore"):
        return "float16" if np.array_equal(wide.astype(np.float16), wide) else "float32"


def _narrowed(scales: Array, dtype: Float) -> Array:
    """NumPy has no bfloat16, so this gives its bits."""
    wide = np.atleast_1d(scales).astype(np.float32)
    if dtype == "bfloat16":
        return (wide.view(np.uint32) >> 16).astype(np.uint16)
    return wide.astype(dtype, copy=False)
