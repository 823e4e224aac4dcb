"""A list that a Loop appends to, and that is then stacked, as a stack of the Loop's own.

That is how PyTorch exports `outputs.append(h)` and `torch.stack(outputs)`. Without the sequence,
the loop has only tensors, and can be planned.
"""

from __future__ import annotations

import string
from collections import Counter
from dataclasses import replace

from moorage.graph.edit import map_bodies, walk, with_bodies
from moorage.graph.values import Node, Subgraph, Tensor

_EINSUM_OPSET = 12


def without_lists(graph: Subgraph) -> Subgraph:
    """It looks at no types, so it can come before inference."""
    if not any(_is(node, "ConcatFromSequence") for node in walk(graph)):
        return graph
    graph = replace(graph, nodes=tuple(map_bodies(node, without_lists) for node in graph.nodes))
    uses, nodes = _uses(graph), list(graph.nodes)
    places = {tensor.name: at for at, node in enumerate(nodes) for tensor in node.writes}
    empty = {t.name for node in nodes if _is(node, "SequenceEmpty") for t in node.writes}
    for at, node in enumerate(graph.nodes):
        if _is(node, "ConcatFromSequence") and (moved := _as_move(node)):
            (listed,) = node.reads
            source = places.get(listed.name) if uses[listed.name] == 1 else None
            if source is not None and (loop := _stacking(nodes[source], listed, empty)):
                nodes[source], nodes[at] = loop, moved
    return replace(graph, nodes=tuple(nodes))


def _is(node: Node, op: str) -> bool:
    return node.op == op and not node.domain and node.definition is None


def _uses(graph: Subgraph) -> Counter[str]:
    return Counter(t.name for t in (*graph.outputs, *(t for n in graph.nodes for t in n.reads)))


def _as_move(concat: Node) -> Node | None:
    """What takes a stack's first axis to where the node wants it, whatever its rank."""
    axis = concat.attributes.get("axis")
    if concat.attributes.get("new_axis") != 1 or not isinstance(axis, int) or abs(axis) > 16:
        return None
    if axis == 0:
        return replace(concat, op="Identity", attributes={})
    passed = string.ascii_lowercase[: axis if axis > 0 else -1 - axis]
    equation = f"z{passed}...->{passed}z..." if axis > 0 else f"z...{passed}->...z{passed}"
    moved = replace(concat, op="Einsum", attributes={"equation": equation})
    return moved if concat.opset >= _EINSUM_OPSET else None


def _stacking(loop: Node, listed: Tensor, empty: set[str]) -> Node | None:
    """The loop with `listed` as its last output, if each turn only appends one tensor to that."""
    if not _is(loop, "Loop") or not isinstance(body := loop.attributes.get("body"), Subgraph):
        return None
    at = [tensor and tensor.name for tensor in loop.outputs].index(listed.name)
    fits = len(body.inputs) == len(loop.inputs) and len(body.outputs) == len(loop.outputs) + 1
    if not fits or (first := loop.input(at + 2)) is None or first.name not in empty:
        return None
    old, new, uses = body.inputs[at + 2], body.outputs[at + 1], _uses(body)
    appends = (n for n in body.nodes if _is(n, "SequenceInsert") and len(list(n.reads)) == 2)
    append = next((node for node in appends if next(node.reads).name == old.name), None)
    if (
        append is None
        or next(append.writes).name != new.name
        or uses[old.name] + uses[new.name] > 2
    ):
        return None
    stacking = Subgraph(
        tuple(node for node in body.nodes if node is not append),
        body.inputs[: at + 2] + body.inputs[at + 3 :],
        (*body.outputs[: at + 1], *body.outputs[at + 2 :], list(append.reads)[1]),
    )
    inputs = loop.inputs[: at + 2] + loop.inputs[at + 3 :]
    outputs = (*loop.outputs[:at], *loop.outputs[at + 1 :], listed)
    return with_bodies(replace(loop, inputs=inputs, outputs=outputs), {"body": stacking})
