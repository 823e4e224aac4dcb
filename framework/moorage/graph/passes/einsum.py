"""An Einsum of two inputs as a MatMul, between transposes that mostly cost nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from moorage.errors import ModelError
from moorage.graph import meaning
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.matrices import einsum_labels
from moorage.graph.operators.terms import FLOAT32
from moorage.graph.passes.rewriter import Rewriter
from moorage.graph.values import Dim, Tensor


class _Factor(NamedTuple):
    """One input of an Einsum, with the label of each of its axes."""

    tensor: Tensor
    labels: Sequence[str]

    def dim(self, label: str) -> Dim:
        return (self.tensor.shape or ())[self.labels.index(label)]


def product(rewriter: Rewriter) -> bool:
    """Unless it takes a diagonal, or has no sum that rows and columns share."""
    node, tensors = rewriter.origin, list(rewriter.origin.reads)
    plain = all(tensor.shape and tensor.dtype == FLOAT32 for tensor in tensors)
    if len(tensors) != 2 or not plain or meaning.undefined(node):
        return False
    try:
        words, kept = einsum_labels(Builder(node), [len(tensor.shape or ()) for tensor in tensors])
    except ModelError:
        return False
    left, right = sorted(map(_Factor, tensors, words), key=lambda factor: factor.tensor.constant)
    shared = [label for label in left.labels if label in right.labels]
    inner, batch = [c for c in shared if c not in kept], [c for c in kept if c in shared]
    rows, columns = (
        [c for c in kept if c in word and c not in shared] for _, word in (left, right)
    )
    if any(len(set(word)) < len(word) for word in words) or not inner or not rows + columns:
        return False
    if not columns:  # a backend has kernels for one row, but not for one column
        left, right, rows, columns = right, left, columns, rows
    a, b = (
        _ordered(rewriter, left, batch + rows + inner),
        _ordered(rewriter, right, batch + columns + inner),
    )
    a, b = _stretched(rewriter, a, b, inner), _stretched(rewriter, b, a, inner)
    stack = [_broadcast(a.dim(label), b.dim(label)) for label in batch]
    first, second = (_matrices(rewriter, each, len(batch), len(inner)) for each in (a, b))
    second = rewriter.transposed(second, *range(len(batch)), len(batch) + 1, len(batch))
    shape = (*stack, (first.shape or ())[-2], (second.shape or ())[-1])
    result = rewriter.add("MatMul", first, second, shape=shape)
    free = [rewriter.sizes(each.tensor, len(batch), -len(inner)) for each in (a, b)]
    sizes = rewriter.joined(rewriter.sizes(result, 0, -2), *free)
    dims = (*stack, *map(a.dim, rows), *map(b.dim, columns))
    result = rewriter.add("Reshape", result, sizes, shape=dims, allowzero=1)
    made = batch + rows + columns
    rewriter.give(rewriter.transposed(result, *map(made.index, kept)), next(node.writes))
    return True


def _ordered(rewriter: Rewriter, factor: _Factor, labels: Sequence[str]) -> _Factor:
    """With these axes in this order, and summed over its others."""
    tensor, own = factor
    left = [label for label in own if label in labels]
    if summed := [axis for axis, label in enumerate(own) if label not in labels]:
        shape = list(map(factor.dim, left))
        tensor = rewriter.add("ReduceSum", tensor, summed, shape=shape, keepdims=0)
    return _Factor(rewriter.transposed(tensor, *map(left.index, labels)), labels)


def _stretched(rewriter: Rewriter, own: _Factor, other: _Factor, inner: Sequence[str]) -> _Factor:
    """Einsum broadcasts the axes that it sums over too, which MatMul does not."""
    pairs = [(own.dim(label), other.dim(label)) for label in inner]
    if all(theirs == 1 or (isinstance(ours, int) and ours != 1) for ours, theirs in pairs):
        return own
    shape = (*(own.tensor.shape or ())[: -len(inner)], *(_broadcast(*pair) for pair in pairs))
    sizes = rewriter.sizes(other.tensor, -len(inner), None)
    return own._replace(tensor=rewriter.add("Expand", own.tensor, sizes, shape=shape))


def _broadcast(first: Dim, second: Dim) -> Dim:
    fixed = [dim for dim in (first, second) if isinstance(dim, int) and dim != 1]
    return fixed[0] if fixed else 1 if first == second == 1 else None


def _matrices(rewriter: Rewriter, factor: _Factor, batch: int, inner: int) -> Tensor:
    """With its free axes as one, and then its summed ones as one."""
    tensor, dims = factor.tensor, factor.tensor.shape or ()
    spans = (batch, -inner), (-inner, None)
    lengths = [
        rewriter.add("ReduceProd", rewriter.sizes(tensor, *span), shape=(1,)) for span in spans
    ]
    shape = (*dims[:batch], *(_product(dims[slice(*span)]) for span in spans))
    sizes = rewriter.joined(rewriter.sizes(tensor, 0, batch), *lengths)
    return rewriter.add("Reshape", tensor, sizes, shape=shape, allowzero=1)


def _product(dims: Sequence[Dim]) -> Dim:
    fixed = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(fixed) if len(fixed) == len(dims) else None
