"""Lets nodes that only move elements work on 8-bit levels, where a model has them on floats."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from moorage.graph.values import Node, Tensor
from moorage.plugins.compiler._data_flow import DataFlow, scalar
from moorage.plugins.compiler._quantisers import Quantiser

_MOVES = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Resize"),
    *("Slice", "SpaceToDepth", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def moving_levels(nodes: Sequence[Node], outputs: Collection[str]) -> Sequence[Node]:
    """The nodes, where a QuantizeLinear that only undoes a DequantizeLinear is the move between."""
    if not any(node.op == "QuantizeLinear" for node in nodes):
        return nodes
    flow = DataFlow(nodes, outputs)
    return [_as_move(node, flow) or node for node in nodes]


def _as_move(node: Node, flow: DataFlow) -> Node | None:
    after = Quantiser.of(node) if node.op == "QuantizeLinear" else None
    move = flow.producer(after.source, *_MOVES) if after else None
    if after is None or move is None or not 1e-30 < (scalar(after.scale) or 0) < 1e30:
        return None
    count, result = len(move.inputs) if move.op == "Concat" else 1, next(node.writes)
    inputs: list[Tensor | None] = list(move.inputs)
    for position, moved in enumerate(move.inputs[:count]):
        before = Quantiser.of(flow.producer(moved, "DequantizeLinear"))
        if not (before and before.source.dtype == result.dtype and _alike(before, after)):
            return None
        inputs[position] = before.source
    mode = move.attributes.get("mode")
    if move.op == "Resize" and (mode != "nearest" or "crop" in str(move.attributes)):
        return None
    if move.op == "Pad":
        if len(inputs) == 1 or (move.input(2) and scalar(move.input(2)) != 0):
            return None
        inputs[2:3] = [after.zero]
    return replace(move, inputs=tuple(inputs), outputs=(result,))


def _alike(first: Quantiser, second: Quantiser) -> bool:
    zeros = [scalar(each.zero) if each.zero else 0 for each in (first, second)]
    return scalar(first.scale) == scalar(second.scale) and None not in zeros and len({*zeros}) == 1
