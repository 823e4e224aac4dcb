"""Cases for `moorage check`, worked out in NumPy: an operator or two of each family.

Each function has the name of the one that expands its operator.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins import Case


def _noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _attended(query: NDArray[Any], key: NDArray[Any], value: NDArray[Any]) -> NDArray[Any]:
    weights = np.exp(query @ key.swapaxes(-1, -2) * query.shape[-1] ** -0.5)
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ value)


def fused_gemm() -> Iterator[Case]:
    a, b, c = _noise(3, 5), _noise(4, 5), _noise(4)
    yield Case([a, b, c], [np.maximum(a @ b.T + c, 0)], {"transB": 1, "activation": "Relu"})


def skip_rms_norm() -> Iterator[Case]:
    x, skip, gain = _noise(2, 3, 8), _noise(1, 3, 8), _noise(8)
    total = x + skip
    y = total / np.sqrt(np.mean(total**2, -1, keepdims=True)) * gain
    yield Case([x, skip, gain], [y, None, None, total])


def multi_head_attention() -> Iterator[Case]:
    query, key = _noise(2, 3, 8), _noise(2, 5, 8)
    halves = [_attended(query[..., h], key[..., h], -key[..., h]) for h in (slice(4), slice(4, 8))]
    yield Case([query, key, -key], [np.concatenate(halves, -1)], {"num_heads": 2})


def matmul_n_bits() -> Iterator[Case]:
    x, scales = _noise(2, 32), _noise(3, 2)
    levels = np.random.default_rng(0).integers(0, 16, (3, 2, 16), np.uint8)
    packed = levels[..., ::2] | levels[..., 1::2] << 4
    weights = ((levels.astype(np.float32) - 8) * scales[..., None]).reshape(3, 32)
    yield Case([x, packed, scales], [x @ weights.T], {"K": 32, "N": 3, "block_size": 16})


def add() -> Iterator[Case]:
    a, b = np.array([0, 10, 200, 255], np.uint8), np.array([0, 30, 100, 255], np.uint8)
    one, two, zero = np.array(1, np.float32), np.array(2, np.float32), np.array(10, np.uint8)
    yield Case([a, one, zero, b, two, zero, one, zero], [np.array([0, 50, 255, 255], np.uint8)])


def reduce_mean() -> Iterator[Case]:
    x, scale, zero = np.array([[2, 4, 9], [-8, 0, 5]], np.int8), np.float32(0.5), np.int8(1)
    inputs = [x, *map(np.asarray, (scale, zero, scale / 2, zero))]
    yield Case(inputs, [np.array([9, -3], np.int8)], {"axes": [1], "keepdims": 0})
