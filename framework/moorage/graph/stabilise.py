"""Finds a log-softmax that was written out step by step, and keeps its small terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from moorage.graph.edit import without_dead_code
from moorage.graph.values import Node, Subgraph


def stabilised(graph: Subgraph) -> Subgraph:
    """Let one ReduceLogSumExp compute each `log(sum(exp(x - max(x))))`.

    That sum is 1 plus the other terms, and rounding it would make a confident log-probability 0.
    """
    writers = {tensor.name: node for node in graph.nodes for tensor in node.writes}
    nodes = tuple(_merged(node, writers) or node for node in graph.nodes)
    return graph if nodes == graph.nodes else without_dead_code(replace(graph, nodes=nodes))


def _merged(log: Node, writers: Mapping[str, Node]) -> Node | None:
    def source(node: Node | None, op: str, position: int = 0) -> Node | None:
        tensor = node and node.input(position)
        writer = writers.get(tensor.name) if tensor else None
        return writer if writer and (writer.domain, writer.op) == ("", op) else None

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
