"""Weights of 2, 4 or 8 bits with a scale for each block, as ONNX's blocked DequantizeLinear."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from moorage.plugins import Expansion, Tensor
from moorage_ort_operators._checks import rank, refuse_given, require, size, unsupported

Array = NDArray[Any]


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """A byte for each of the first `count` numbers of every row. The lowest bits come first."""
    each = 8 // bits
    levels = np.empty((*packed.shape[:-1], packed.shape[-1] * each), np.uint8)
    for position in range(each):
        levels[..., position::each] = (packed >> position * bits) & (2**bits - 1)
    return levels[..., :count]


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise unsupported(f"bits={bits}")
    require(block_size > 0 and block_size % (8 // bits) == 0, "a block must fill whole bytes")


def _count(tensor: Tensor) -> int:
    return math.prod(size(tensor, axis) for axis in range(rank(tensor)))


def matmul_n_bits(
    graph: Expansion,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` only permits a coarser product: at 4, one that rounds `a` to 8 bits."""
    refuse_given(weight_prepacked=weight_prepacked)
    _check_blocks(bits, block_size)
    require(
        K > 0 and N > 0 and b.dtype == np.uint8, "it needs bytes of weights, and K and N above 0"
    )
    blocks = -(-K // block_size)
    if not _count(b):
        raise unsupported("an empty matrix of weights")
    require(_count(b) == N * blocks * block_size * bits // 8, "its weights do not fit K and N")
    require(_count(scales) == N * blocks, "it needs a scale for each block")
    whole = zeros is None or zeros.dtype == np.uint8
    if zeros:
        needed = N * (-(-blocks * bits // 8) if whole else blocks)
        require(_count(zeros) == needed, "it needs a zero point for each block")
    scales = graph.Reshape(scales, [N, blocks])
    if whole and groups is None:
        levels = _levels(graph, b, bits, (N, K), centred=zeros is None)
        zeros = zeros and _levels(graph, zeros, bits, (N, blocks), centred=False)
        weights = graph.DequantizeLinear(levels, scales, zeros, axis=1, block_size=block_size)
    else:
        if zeros and whole:
            zeros = _levels(graph, zeros, bits, (N, blocks), centred=False, dtype=np.uint8)
        levels = _levels(graph, b, bits, (N, K), centred=False, dtype=np.uint8)
        groups = (
            graph.Slice(groups, [0], [K]) if groups else graph.constant(np.arange(K) // block_size)
        )
        weights = _by_groups(graph, levels, scales, zeros, groups, 2 ** (bits - 1))
    y = graph.MatMul(a, graph.Transpose(graph.coarse(weights) if accuracy_level == 4 else weights))
    return graph.Add(y, bias) if bias else y


def _levels(
    graph: Expansion,
    packed: Tensor,
    bits: int,
    shape: tuple[int, int],
    *,
    centred: bool,
    dtype: Any = None,
) -> Tensor:
    """Packed numbers in ONNX's own narrow type: signed if the middle of their range is zero."""
    if not packed.constant:
        spread = _spread(graph, graph.Reshape(packed, [shape[0], -1]), bits)
        levels = graph.Slice(spread, [0], [shape[1]], [1])
        return _centred(graph, levels, bits) if centred else levels
    kinds = (np.uint8, np.int8) if bits == 8 else (ml_dtypes.uint4, ml_dtypes.int4)
    dtype = dtype or kinds[centred]

    def unpack(value: Array) -> Array:
        levels = _unpacked(value.reshape(shape[0], -1), bits, shape[1])
        if centred:
            levels = (levels - np.uint8(2 ** (bits - 1))) & (255 if bits == 8 else 15)
        return np.asarray(levels.view(dtype))

    return graph.derived(unpack, packed, dtype=dtype, shape=shape)


def _centred(graph: Expansion, levels: Tensor, bits: int) -> Tensor:
    return graph.Sub(graph.Cast(levels, to=np.int16), np.int16(2 ** (bits - 1)))


def _by_groups(
    graph: Expansion,
    levels: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor,
    middle: int,
) -> Tensor:
    """What DequantizeLinear cannot say: zero points that are fractions, or blocks in any order."""
    require(groups.shape == levels.dims[1:], "g_idx needs a block for each row")

    def weights(levels: Array, scales: Array, groups: Array, zeros: Array | None = None) -> Array:
        zero = middle if zeros is None else zeros.reshape(scales.shape)[:, groups]
        return np.asarray((levels.astype(np.float32) - zero) * scales[:, groups])

    given = (levels, scales, groups, *filter(None, [zeros]))
    if not all(tensor.constant for tensor in given):
        zeros = zeros and graph.CastLike(graph.Reshape(zeros, scales.dims), scales)
        zero = graph.Gather(zeros, groups, axis=1) if zeros else float(middle)
        centred = graph.Sub(graph.CastLike(levels, scales), zero)
        return graph.Mul(centred, graph.Gather(scales, groups, axis=1))
    return graph.derived(weights, *given, dtype=np.dtype(scales.dtype), shape=levels.dims)


def gather_block_quantised(
    graph: Expansion,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range gives zeros."""
    if str(data.dtype) not in ("uint8", "int4", "uint4"):
        raise unsupported(f"data of {data.dtype}")
    _check_blocks(bits, block_size)
    axes = range(-rank(data), rank(data))
    require(gather_axis in axes and quantize_axis in axes, "an axis is out of range")
    along, blocked = gather_axis % rank(data), quantize_axis % rank(data)
    length, packed = size(data, along), data.dtype == np.uint8
    indices = graph.Cast(indices, to=np.int64)
    safe = graph.Clip(indices, -length, length - 1)
    kept = graph.Equal(safe, indices)
    if trailing := rank(data) - along - 1:
        kept = graph.Unsqueeze(kept, list(range(-trailing, 0)))
    if packed and bits < 8:
        require(along < blocked == rank(data) - 1, "packed data has its blocks along the last axis")
    given = filter(None, (data, scales, zeros))
    if (rank(data), along, blocked) == (2, 0, 1) and all(tensor.constant for tensor in given):
        table = _table(graph, data, scales, zeros, bits, block_size)
        return graph.Where(kept, graph.Gather(table, safe), 0.0)
    if packed and bits < 8:
        zeros = zeros and graph.Slice(_spread(graph, zeros, bits), [0], [size(scales, -1)], [-1])
    elif not packed:
        data, zeros = _in_bytes(graph, data), zeros and _in_bytes(graph, zeros)

    def dequantised(levels: Tensor, scales: Tensor, zeros: Tensor | None, axis: int) -> Tensor:
        if packed and zeros is None:
            levels = _centred(graph, levels, bits)
        return graph.DequantizeLinear(levels, scales, zeros, axis=axis, block_size=block_size)

    def rows(table: Tensor) -> Tensor:
        return graph.Gather(table, safe, axis=along)

    if along == blocked:
        return graph.Where(kept, rows(dequantised(data, scales, zeros, blocked)), 0.0)
    levels = _spread(graph, rows(data), bits) if packed and bits < 8 else rows(data)
    axis = blocked if blocked < along else blocked - rank(data)
    return graph.Where(kept, dequantised(levels, rows(scales), zeros and rows(zeros), axis), 0.0)


def _table(
    graph: Expansion, data: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_size: int
) -> Tensor:
    """A constant matrix in the form of MatMulNBits' weights, so that the two may be stored once."""
    if data.dtype == np.uint8:
        rows, blocks = size(data, 0), size(scales, -1)
        if zeros:
            needed = rows * -(-blocks * bits // 8)
            require(_count(zeros) == needed, "it needs a zero point for each block")
        data = _levels(graph, data, bits, (rows, size(data, 1) * 8 // bits), centred=zeros is None)
        zeros = zeros and _levels(graph, zeros, bits, (rows, blocks), centred=False)
    return graph.DequantizeLinear(data, scales, zeros, axis=1, block_size=block_size)


def _in_bytes(graph: Expansion, narrow: Tensor) -> Tensor:
    dtype = np.int8 if narrow.dtype == ml_dtypes.int4 else np.uint8
    return graph.derived(np.asarray, narrow, dtype=dtype, shape=narrow.dims)


def _spread(graph: Expansion, packed: Tensor, bits: int) -> Tensor:
    """`_unpacked`, as a part of the run."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    shifted = graph.BitShift(graph.Unsqueeze(packed, [-1]), shifts, direction="RIGHT")
    levels = graph.BitwiseAnd(shifted, np.uint8(2**bits - 1))
    return graph.Reshape(levels, [0] * (rank(packed) - 1) + [size(packed, -1) * len(shifts)])
