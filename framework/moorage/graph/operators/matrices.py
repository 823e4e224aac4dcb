"""Matrix products and their generalisation, Einsum."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from moorage.graph.operators.attributes import Product
from moorage.graph.operators.builder import Builder, Operand, Reader, Shape, T, narrowed
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import Index, Term, const, real
from moorage.graph.values import Node

_MAX_FACTORS = 3


def multiplied(
    op: Builder, a: Operand, b: Operand, left: Reader, right: Reader
) -> tuple[Shape, Reader]:
    """The shape and elements of NumPy's `a @ b`, given how the two are read."""
    op.require(a.rank and b.rank, "it cannot multiply scalars")
    depth = a.shape[-1]
    op.require(depth == b.shape[max(b.rank - 2, 0)], "the inner dimensions differ")
    batch = op.broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()

    def element(index: Index) -> Term:
        stack, rest = index[: len(batch)], index[len(batch) :]
        row = narrowed(stack, batch, a.shape[:-2]) + rest[: len(rows)]
        matrix, column = narrowed(stack, batch, b.shape[:-2]), rest[len(rows) :]
        return op.sum((depth,), lambda k: left(row + k) * right(matrix + k + column))

    return batch + rows + columns, element


@operator("MatMul", "N N")
def matmul(op: Builder) -> None:
    a, b = op.input(0), op.input(1)
    op.output(a.dtype, *multiplied(op, a, b, a.__getitem__, b.__getitem__))


def _scaled(value: Term, factor: float) -> Term:
    if value.dtype.kind == "f" or (factor % 1 == 0 and 0 <= factor <= np.iinfo(value.dtype).max):
        return value * factor
    if value.dtype.kind == "i" and factor < 0:
        return -_scaled(value, -factor)
    return (value.to(real(value.dtype)) * factor).to(value.dtype)


@operator("Gemm", "N N N?")
def gemm(op: Builder) -> None:
    a, b, c = op.input(0, 2 if op.node.opset < 29 else None), op.input(1, rank=2), op.optional(2)
    alpha, beta, (transpose_a, transpose_b) = Product.of(op.node)
    left, (depth, columns) = _transposed(a.shape, transpose_a), _transposed(b.shape, transpose_b)
    op.require(left[-1:] == (depth,), "the inner dimensions differ")
    shape = (*left[:-1], columns)
    op.require_broadcast(c, shape)

    def element(index: Index) -> Term:
        def product(k: Index) -> Term:
            return (
                a[_transposed(index[:-1] + k, transpose_a)]
                * b[_transposed(k + index[-1:], transpose_b)]
            )

        added = _scaled(c.broadcast(index, shape), beta) if c and beta else 0
        return _scaled(op.sum((depth,), product), alpha) + added

    op.output(a.dtype, shape, element)


def _transposed(items: tuple[T, ...], transpose: int) -> tuple[T, ...]:
    return items[:-2] + items[-2:][::-1] if transpose else items


def _labels(op: Builder, word: str, spare: int) -> list[str]:
    """A label for each axis. The `spare` ones of an ellipsis are numbered from the right."""
    op.require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", word), "its equation is malformed")
    head, dots, tail = word.partition("...")
    return [*head, *(str(place) for place in range(spare if dots else 0, 0, -1)), *tail]


def _many_factors(node: Node) -> str | None:
    # One loop nest over all the labels is far more work than a chain of products.
    many = len(node.inputs) > _MAX_FACTORS
    return f"Einsum is not defined for more than {_MAX_FACTORS} inputs" if many else None


def einsum_labels(op: Builder, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the output's."""
    given, arrow, wanted = op.text("equation").replace(" ", "").partition("->")
    words = given.split(",")
    op.require(len(words) == len(ranks), "its equation does not name each input")
    spares = [rank - len(word.replace(".", "")) for rank, word in zip(ranks, words, strict=True)]
    labels = [_labels(op, word, spare) for word, spare in zip(words, spares, strict=True)]
    op.require(list(map(len, labels)) == list(ranks), "its equation does not name each axis")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    kept, named = _labels(op, wanted, max(spares)), {label for own in labels for label in own}
    op.require(len(named & {*kept}) == len(kept), "its output has an unknown or double label")
    return labels, kept


@operator("Einsum", "N*", refusal=_many_factors)
def einsum(op: Builder) -> None:
    factors = op.inputs()
    labels, kept = einsum_labels(op, [x.rank for x in factors])
    extents: dict[str, int] = {}
    for x, own in zip(factors, labels, strict=True):
        for label, dim in zip(own, x.shape, strict=True):
            (extents[label],) = op.broadcast((extents.get(label, 1),), (dim,))
    summed = [label for label in extents if label not in kept]

    def product(point: Index) -> Term:
        places = dict(zip(kept + summed, point, strict=True))

        def read(x: Operand, own: list[str]) -> Term:
            axes = zip(own, x.shape, strict=True)
            return x[[places[label] if dim == extents[label] else const(0) for label, dim in axes]]

        return functools.reduce(Term.__mul__, map(read, factors, labels))

    shape, inner = (tuple(extents[label] for label in group) for group in (kept, summed))
    op.output(factors[0].dtype, shape, lambda index: op.sum(inner, lambda k: product(index + k)))
