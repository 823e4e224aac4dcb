"""The shapes of a Loop or a Scan whose turns are *steady*: each carries on what shapes it got."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from moorage.formats.symbols import Symbols
from moorage.graph.values import Dim, Node, Subgraph, Tensor

_Shape: TypeAlias = tuple[Dim, ...]


class SteadyShapes:
    """Guesses a body's inputs from its node's, and then sees whether its outputs bear that out.

    An open size of a carried value gets a symbol of its own. So the body is simplified on nothing
    but fixed sizes, and those must be shown to hold.
    """

    def __init__(self, node: Node, loose: Sequence[Tensor], symbols: Symbols) -> None:
        """`loose` are the body's inputs with their dtypes."""
        self._node, self._loose, self._symbols = node, loose, symbols
        self._skipped = 2 if node.op == "Loop" else 0
        given = node.inputs[self._skipped :]
        self._given = [t for t in given if t and t.dtype is not None and t.shape is not None]
        self._typed = len(self._given) == len(given) and (node.op == "Loop" or node.opset >= 9)
        self._carried = len(given) - node.attributes.get("num_scan_inputs", 0)
        self._length: Dim = None

    def inputs(self) -> list[Tensor] | None:
        shapes = [tensor.shape or () for tensor in self._given]
        scanned, least = shapes[self._carried :], int(self._node.op == "Scan")
        if not self._typed or self._carried < 0 or len(scanned) < least:
            return None
        if (axes := self._axes("scan_input", [len(shape) for shape in scanned])) is None:
            return None
        guesses = [self._symbols.renewed(shape) for shape in shapes[: self._carried]]
        for shape, axis in zip(scanned, axes, strict=True):
            guesses.append(shape[:axis] + shape[axis + 1 :])
            self._length = shape[axis]
        pairs = zip(self._loose[self._skipped :], guesses, strict=True)
        return [*self._loose[: self._skipped], *(replace(t, shape=shape) for t, shape in pairs)]

    def outputs(self, body: Subgraph) -> list[Tensor | None] | None:
        """The node's, given the body as it was typed with `inputs`."""
        flags, results = body.outputs[: self._skipped // 2], body.outputs[self._skipped // 2 :]
        if len(results) < max(self._carried, len(self._node.outputs)):
            return None
        if any(t.dtype is None or t.shape is None for t in results):
            return None
        if any(flag.dtype != np.bool_ for flag in flags):
            return None
        own, stacked = (
            body.inputs[self._skipped :],
            [t.shape or () for t in results[self._carried :]],
        )
        shapes = list(map(self._kept, self._given[: self._carried], own, results))
        axes = self._axes("scan_output", [len(shape) + 1 for shape in stacked])
        if axes is None or None in shapes:
            return None
        shapes += (
            (*s[:axis], self._length, *s[axis:]) for s, axis in zip(stacked, axes, strict=True)
        )
        triples = zip(self._node.outputs, results, shapes, strict=False)
        return [t and Tensor(t.name, result.dtype, shape) for t, result, shape in triples]

    def _kept(self, first: Tensor, own: Tensor, update: Tensor) -> _Shape | None:
        """The shape of a carried value after any number of turns, if a turn keeps it."""
        before, during, after = (tensor.shape or () for tensor in (first, own, update))
        if len(after) != len(before) or update.dtype != first.dtype:
            return None
        kept: list[Dim] = []
        for start, given, result in zip(before, during, after, strict=True):
            if self._symbols.is_among(result, (start, given)):
                kept.append(start)
            elif self._symbols.has_name_of(result, start):
                kept += self._symbols.renewed([start])
            else:
                return None
        return tuple(kept)

    def _axes(self, side: str, ranks: Sequence[int]) -> list[int] | None:
        """None if the attributes do not fit. The run then says so."""
        axes = self._node.attributes.get(f"{side}_axes") or (0,) * len(ranks)
        ways = self._node.attributes.get(f"{side}_directions") or ranks
        if not len(axes) == len(ways) == len(ranks):
            return None
        pairs = list(zip(axes, ranks, strict=True))
        return [a % r for a, r in pairs] if all(-r <= a < r for a, r in pairs) else None
