"""Operators on sequences and optionals. A sequence is a list; an optional is its value, or None."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from moorage.plugins import Node


def _position(items: list[Any], given: Any, past_end: bool = False) -> int:
    """Counted from the front. Exporters write it as a scalar, or as a vector of one element."""
    last = len(items) - 1 + past_end
    position = last if given is None else int(given.item())
    if not -len(items) <= position <= last:
        raise ValueError(f"position {position} is outside a sequence of {len(items)}")
    return position + len(items) * (position < 0)


def _insert(node: Node, items: list[Any], item: Any, position: Any = None) -> list[Any]:
    place = _position(items, position, past_end=True)
    return [[*items[:place], item, *items[place:]]]


def _erase(node: Node, items: list[Any], position: Any = None) -> list[Any]:
    place = _position(items, position)
    return [items[:place] + items[place + 1 :]]


def _split(node: Node, x: Any, sizes: Any = None) -> list[Any]:
    axis = node.attributes["axis"]
    length = x.shape[axis]
    if sizes is None and not node.attributes["keepdims"]:
        return [[np.asarray(piece, x.dtype) for piece in np.moveaxis(x, axis, 0)]]
    if sizes is None or not sizes.ndim:
        size = 1 if sizes is None else int(sizes)
        if size < 1:
            raise ValueError(f"pieces cannot have the size {size}")
        sizes = np.diff([*range(0, length, size), length])
    if sizes.sum() != length or (sizes < 0).any():
        raise ValueError(f"pieces of {sizes.tolist()} do not make up an axis of {length}")
    return [np.split(x, np.cumsum(sizes), axis)[:-1]]


def _concatenate(node: Node, items: list[Any]) -> list[Any]:
    join: Any = np.stack if node.attributes["new_axis"] else np.concatenate
    return [join(items, node.attributes["axis"])]


OPERATORS: Mapping[str, Callable[..., list[Any]]] = {
    "SequenceEmpty": lambda node: [[]],
    "SequenceConstruct": lambda node, *items: [list(items)],
    "SequenceLength": lambda node, items: [len(items)],
    "SequenceAt": lambda node, items, position: [items[_position(items, position)]],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenate,
    "Optional": lambda node, value=None: [value],
    "OptionalHasElement": lambda node, value=None: [value is not None],
    "OptionalGetElement": lambda node, value: [value],
    "Identity": lambda node, value: [value],
}
