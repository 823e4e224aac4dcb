"""Reasons about sizes that are not known until a run.

Exporters compute each reshape's target from `Shape`, `Gather` and `Concat`. Following those small
vectors element by element shows which sizes are fixed, and which are merely passed along.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from moorage.graph.limits import MAX_RANK
from moorage.graph.values import Dim, Node, Tensor

Size: TypeAlias = int | str
"""A number, or the symbol of a size. A symbol never stands for a negative number."""
Sizes: TypeAlias = tuple[Size, ...]

_BROADCASTING = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Where", "And", "Or", "Equal", "Less", "Greater"),
        *("LessOrEqual", "GreaterOrEqual"),  # before opset 16, onnx does not even give their rank
    }
)


class Symbols:
    """The symbols of one model, and the integer vectors that are made of them."""

    def __init__(self) -> None:
        self._hints: dict[str, str | None] = {}
        self._parts: dict[str, frozenset[str]] = {}
        self._broadcasts: dict[frozenset[str], str] = {}
        self._vectors: dict[str, Sizes] = {}

    def _fresh(self, hint: str | None = None) -> str:
        symbol = f"\x01{len(self._hints)}"  # No exporter starts a name so.
        self._hints[symbol] = hint
        return symbol

    def name_unknowns(self, tensor: Tensor) -> Tensor:
        """The tensor with a new symbol for each size that has none."""
        if tensor.shape is None or tensor.sized:
            return tensor
        return replace(tensor, shape=tuple(map(self._size, tensor.shape)))

    def _size(self, dim: Dim) -> Size:
        if isinstance(dim, int) or (dim is not None and dim in self._hints):
            return dim
        return self._fresh(dim)

    def hinted(self, tensor: Tensor) -> Tensor:
        """The tensor with the model's own names in place of symbols."""
        if tensor.shape is None or tensor.sized:
            return tensor
        shape = (self._hints[dim] if isinstance(dim, str) else dim for dim in tensor.shape)
        return replace(tensor, shape=tuple(shape))

    def renewed(self, shape: Sequence[Dim]) -> tuple[Dim, ...]:
        """The shape with new symbols, which have the old ones' names."""
        return tuple(self._fresh(self._hints[d]) if isinstance(d, str) else d for d in shape)

    def is_among(self, dim: Dim, sizes: Collection[Dim]) -> bool:
        """Whether a size is sure to be one of these, or what some of them broadcast to."""
        return all(part in sizes for part in self._origins(dim))

    def has_name_of(self, dim: Dim, other: Dim) -> bool:
        """Whether the model names two open sizes alike. A run may still make them differ."""
        name = self._hints[other] if isinstance(other, str) else None
        names = (isinstance(part, str) and self._hints[part] for part in self._origins(dim))
        return all(each == name for each in names) and name is not None

    def _origins(self, dim: Dim) -> Collection[Dim]:
        return self._parts.get(dim, {dim}) if isinstance(dim, str) else {dim}

    def checkpoint(self) -> Callable[[], None]:
        """What forgets the vectors that are followed from now on."""
        return partial(setattr, self, "_vectors", dict(self._vectors))

    def vector(self, tensor: Tensor | None) -> Sizes | None:
        """The elements of a short int64 vector or scalar, if they are known."""
        if tensor is None or tensor.dtype != np.int64 or not tensor.sized or len(tensor.dims) > 1:
            return None
        if tensor.constant and math.prod(tensor.dims) <= MAX_RANK:
            return tuple(tensor.value().reshape(-1).tolist())
        return self._vectors.get(tensor.name)

    def follow(self, node: Node) -> Sizes | None:
        """Work out and remember the elements of a typed node's output, if it is such a vector."""
        output = node.outputs[0]
        if node.domain or output is None or output.dtype != np.int64 or not output.sized:
            return None
        elements = _elements(node, [self.vector(tensor) for tensor in node.inputs])
        if elements is None or len(output.dims) > 1 or len(elements) != math.prod(output.dims):
            return None
        self._vectors[output.name] = elements
        return elements

    def refine(self, node: Node, outputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The node's outputs, with the sizes that onnx's inference could not follow."""
        shape = None if node.domain else self._shape(node)
        if shape is None or outputs[0] is None:
            return outputs
        return [replace(outputs[0], shape=shape), *outputs[1:]]

    def _shape(self, node: Node) -> tuple[Dim, ...] | None:
        shapes = [tensor.shape if tensor else None for tensor in node.inputs]
        if node.op in _BROADCASTING:
            return self.broadcast(shapes)
        if node.op == "MatMul":
            return self._product(*shapes)
        if node.op == "Expand":
            return self.broadcast([shapes[0], self._target(node.input(1))])
        if node.op == "ConstantOfShape":
            return self._target(node.input(0))
        if node.op == "Reshape":
            return _reshaped(shapes[0], self._target(node.input(1)), node.attributes)
        return None

    def _target(self, tensor: Tensor | None) -> tuple[Dim, ...] | None:
        """The shape that a vector spells. Its length alone gives the rank."""
        if tensor is None or not tensor.sized or len(tensor.dims) != 1 or tensor.dims[0] > MAX_RANK:
            return None
        return self.vector(tensor) or (None,) * tensor.dims[0]

    def _product(self, a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> tuple[Dim, ...] | None:
        if a is None or b is None or len(a) < 2 or len(b) < 2:
            return None
        return (*(self.broadcast([a[:-2], b[:-2]]) or ()), a[-2], b[-1])

    def broadcast(self, shapes: Sequence[Sequence[Dim] | None]) -> tuple[Dim, ...] | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        rank = max(map(len, known))
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in known]
        return tuple(self._meet(dims) for dims in zip(*padded, strict=True))

    def _meet(self, dims: Sequence[Dim]) -> Size:
        """The size that these broadcast to. Meeting one of them again changes nothing."""
        sizes = [self._size(dim) for dim in dims if dim != 1]
        numbers = [size for size in sizes if isinstance(size, int)]
        if numbers or len(set(sizes)) <= 1:
            return [*numbers, *sizes, 1][0]
        parts = frozenset[str]().union(*(self._parts.get(str(s), {str(s)}) for s in sizes))
        if len(parts) > MAX_RANK:
            return self._fresh()
        if parts not in self._broadcasts:
            self._broadcasts[parts] = symbol = self._fresh(self._hints[str(sizes[0])])
            self._parts[symbol] = parts
        return self._broadcasts[parts]


def _elements(node: Node, vectors: Sequence[Sizes | None]) -> Sizes | None:
    if node.op == "Shape":
        shape = next(node.reads).shape
        span = slice(node.attributes.get("start"), node.attributes.get("end"))
        return None if shape is None else tuple(dim for dim in shape[span] if dim is not None)
    known = [vector for vector in vectors if vector is not None]
    if node.op not in _RULES or len(known) < len(vectors):
        return None
    return _RULES[node.op](node, known)


def _numbers(vector: Sizes) -> list[int] | None:
    numbers = [size for size in vector if isinstance(size, int)]
    return numbers if len(numbers) == len(vector) else None


def _gather(node: Node, vectors: Sequence[Sizes]) -> Sizes | None:
    data, indices = vectors[0], _numbers(vectors[1])
    if indices is None or not all(-len(data) <= index < len(data) for index in indices):
        return None
    return tuple(data[index] for index in indices)


def _slice(node: Node, vectors: Sequence[Sizes]) -> Sizes | None:
    data, *rest = vectors
    starts, ends = rest[:2] or (node.attributes["starts"], node.attributes["ends"])
    bounds = _numbers((*starts, *ends))
    if bounds is None or len(bounds) != 2 or rest[3:] not in ([], [(1,)]):
        return None
    return data[bounds[0] : bounds[1]]


def _concat(node: Node, vectors: Sequence[Sizes]) -> Sizes | None:
    joined = tuple(size for vector in vectors for size in vector)
    return joined if len(joined) <= MAX_RANK else None


def _unchanged(node: Node, vectors: Sequence[Sizes]) -> Sizes:
    return vectors[0]


_RULES: Mapping[str, Callable[[Node, Sequence[Sizes]], Sizes | None]] = {
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Unsqueeze": _unchanged,
    "Squeeze": _unchanged,
    "Reshape": _unchanged,
}


def _reshaped(
    source: Sequence[Dim] | None, target: Sequence[Dim] | None, attributes: Mapping[str, int]
) -> tuple[Dim, ...] | None:
    if target is None:
        return None
    shape = list(target)
    if not attributes.get("allowzero"):
        copied = [*(source or ()), *[None] * len(target)]
        shape = [_or_copied(size, old) for size, old in zip(target, copied, strict=False)]
    if -1 in shape:
        position = shape.index(-1)
        shape[position] = _quotient(source, shape[:position] + shape[position + 1 :])
    return tuple(shape)


def _or_copied(size: Dim, old: Dim) -> Dim:
    """A 0 in a reshape's target stands for the old size, and a symbol may turn out to be 0."""
    if isinstance(size, str):
        return size if size == old else None
    return old if size == 0 else size


def _quotient(whole: Sequence[Dim] | None, known: Sequence[Dim]) -> Dim:
    if whole is None or None in whole or None in known:
        return None
    left = Counter(size for size in whole if isinstance(size, str))
    left.subtract(size for size in known if isinstance(size, str))
    above, below = (math.prod(s for s in part if isinstance(s, int)) for part in (whole, known))
    if below <= 0 or above % below or min(left.values(), default=0) < 0:
        return None
    symbols = list(left.elements())
    if not symbols:
        return above // below
    return symbols[0] if len(symbols) == 1 and above == below else None
