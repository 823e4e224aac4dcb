"""How large a model may be. Files are untrusted, so each limit is checked before work is done."""

import math
from collections.abc import Sequence

from moorage.errors import ModelError
from moorage.graph.values import Dim

OLDEST_OPSET = 7
MAX_NODES = 200_000
MAX_NESTING = 24
"""Of graphs in graphs, and of functions that call functions."""
MAX_RANK = 32
MAX_ELEMENTS = 2**40
MAX_STRUCTURE_BYTES = 2**31 - 1
"""Protobuf's own limit. Weights that stay in the file do not count."""
HOST_BYTES = 1 << 24
"""Of a value that decides a shape."""


def too_deep() -> ModelError:
    return ModelError(f"The model's graphs or types are nested more than {MAX_NESTING} deep.")


def check_shape(what: str, shape: Sequence[Dim]) -> None:
    """Refuse a shape whose size or strides could overflow."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has {len(shape)} dimensions; the limit is {MAX_RANK}.")
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if any(size < 0 for size in sizes):
        raise ModelError(f"{what} has a negative dimension: {tuple(shape)}.")
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ModelError(f"{what} has shape {tuple(shape)}; the limit is 2**40 elements.")
