"""Finds functions that were written out step by step, and keeps the steps from spoiling them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from moorage.graph.edit import Names, without_dead_code
from moorage.graph.passes.widening import with_wide_norms
from moorage.graph.values import Node, Subgraph, Tensor


def stabilised(graph: Subgraph, names: Names, node_names: Names) -> Subgraph:
    """The graph with its spelt-out log-softmax, atan2 and float16 norms made safe."""
    writers = {tensor.name: node for node in graph.nodes for tensor in node.writes}
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += _atan2(node, writers, names, node_names) or [_merged(node, writers) or node]
    safe = tuple(with_wide_norms(nodes, names, node_names))
    return graph if safe == graph.nodes else without_dead_code(replace(graph, nodes=safe))


def _source(writers: Mapping[str, Node], node: Node | None, op: str, at: int = 0) -> Node | None:
    """The node that makes an input of `node`, if it is this standard operator."""
    tensor = node and node.input(at)
    writer = writers.get(tensor.name) if tensor else None
    return writer if writer and (writer.domain, writer.op) == ("", op) else None


def _atan2(node: Node, writers: Mapping[str, Node], names: Names, node_names: Names) -> list[Node]:
    """PyTorch's spelling, `where(x < 0, where(y > 0, a + pi, a - pi), a)` for `a = atan(y / x)`.

    Where y is 0 it is not what it stands for: it gives NaN for 0 at the origin, and -pi for pi to
    the left of it. The first and last bins of a real signal's spectrum always lie on that line.
    """
    source = partial(_source, writers)
    left = source(node, "Less") if (node.domain, node.op) == ("", "Where") else None
    slope, behind = source(source(node, "Atan", 2), "Div"), source(node, "Where", 1)
    if not left or not slope or not _tests_sign(left, slope.input(1)):
        return []
    (y, x), (condition, turned, angle) = slope.reads, node.reads
    nodes: list[Node] = []

    def add(op: str, like: Tensor, dtype: type | None, *inputs: Tensor, **given: int) -> Tensor:
        kind = np.dtype(dtype) if dtype else like.dtype
        result = Tensor(names.fresh(f"{node.name}/{op}"), kind, like.shape)
        nodes.append(Node(node_names.fresh(result.name), op, inputs, (result,), given, node.opset))
        return result

    # A cast tells zero from all else in every opset, which Equal does not.
    sides = [add("Cast", side, bool, side, to=onnx.TensorProto.BOOL) for side in (y, x)]
    zero = Tensor.of(names.fresh(f"{node.name}/zero"), np.zeros((), angle.dtype))
    defined = add("Where", angle, None, add("Or", angle, bool, *sides), angle, zero)
    if behind and (above := source(behind, "Greater")) and _tests_sign(above, y):
        signed = add("Add", y, None, y, add("Reciprocal", y, None, y))  # It tells 0 from -0.
        upper, *halves = behind.reads
        upper = add("Greater", upper, bool, signed, [*above.reads][1])
        turned = add("Where", turned, None, upper, *halves)
    return [*nodes, replace(node, inputs=(condition, turned, defined))]


def _tests_sign(comparison: Node, tensor: Tensor | None) -> bool:
    tested, zero = comparison.reads
    return bool(tensor and tested.name == tensor.name and zero.constant and not zero.value().any())


def _merged(log: Node, writers: Mapping[str, Node]) -> Node | None:
    """Let one ReduceLogSumExp compute `log(sum(exp(x - max(x))))`.

    That sum is 1 plus the other terms, and rounding it would make a confident log-probability 0.
    """
    source = partial(_source, writers)
    total = source(log, "ReduceSum") if (log.domain, log.op) == ("", "Log") else None
    powers = source(total, "Exp")
    if not total or not powers or not source(source(powers, "Sub"), "ReduceMax", 1):
        return None
    merged = replace(total, op="ReduceLogSumExp", name=log.name, outputs=log.outputs)
    axes = total.input(1)
    if total.opset >= 18 or total.opset < 13:
        return replace(merged, inputs=(*powers.inputs, *total.inputs[1:]))
    # In these opsets ReduceSum has its axes as an input, and ReduceLogSumExp as an attribute.
    if axes is None or not axes.constant or not axes.nbytes:
        return None
    named = tuple(axes.value().ravel().tolist())
    attributes = {"keepdims": total.attributes.get("keepdims", 1), "axes": named}
    return replace(merged, inputs=powers.inputs, attributes=attributes)
