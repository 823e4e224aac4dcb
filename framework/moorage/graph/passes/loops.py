"""ONNX's Loop and Scan as planned loops, where inference found that their shapes hold steady."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from moorage.graph.edit import Names, map_bodies, substitute, walk, without_dead_code
from moorage.graph.loops import Loop, ScanAxis
from moorage.graph.passes.rewriter import Rewriter
from moorage.graph.values import Node, Subgraph, Tensor

_SMALL_STACKS = 1 << 20
"""Stacks of up to this many bytes get room for the most turns, though a loop may end sooner."""


def planned_scan(rewriter: Rewriter) -> bool:
    node = rewriter.origin
    if node.opset < 9 or not _is_steady(node):
        return False
    body, inputs = node.attributes["body"], tuple(filter(None, node.inputs))
    split = len(inputs) - node.attributes["num_scan_inputs"]
    loop = Loop(
        body=replace(body, inputs=(rewriter.tensor("turn", np.int64, ()), *body.inputs)),
        initial=inputs[:split],
        scanned=inputs[split:],
        scans=_scan_axes(node, "scan_input", body.inputs[split:]),
        stacks=_scan_axes(node, "scan_output", body.outputs[split:]),
    )
    rewriter.nodes.append(loop.node(node.name, _padded(node.outputs, len(body.outputs))))
    return True


def planned_loop(rewriter: Rewriter) -> bool:
    node = rewriter.origin
    if not _is_steady(node):
        return False
    trips, condition = node.input(0), node.input(1) or rewriter.constant(True, np.bool_)
    body: Subgraph = node.attributes["body"]
    initial, outputs = (
        tuple(filter(None, node.inputs[2:])),
        _padded(node.outputs, len(body.outputs) - 1),
    )
    stacks = (ScanAxis(),) * (len(outputs) - len(initial))
    if trips and _never_breaks(body) and (stacks or _is_true(condition)):
        if not _is_true(condition):
            choices = rewriter.flat(condition), rewriter.flat(trips)
            trips = rewriter.add("Where", *choices, 0, dtype=np.int64)
        loop = Loop(body=_unconditional(body), initial=initial, trips=trips, stacks=stacks)
        rewriter.nodes.append(loop.node(node.name, outputs))
        return True
    flag = body.inputs[1]
    inner = rewriter.inner()
    going = inner.flat(body.outputs[0], *flag.dims)
    loop = Loop(
        body=Subgraph((*body.nodes, *inner.nodes), body.inputs, (going, *body.outputs[1:])),
        initial=(rewriter.flat(condition, *flag.dims), *initial),
        trips=trips or rewriter.constant(np.iinfo(np.int64).max),
        stacks=stacks,
        conditional=True,
    )
    if not stacks:
        rewriter.nodes.append(loop.node(node.name, (None, *outputs)))
    elif _has_small_stacks(loop):
        _cut_to_length(rewriter, loop, outputs)
    else:
        _count_first(rewriter, loop, outputs)
    return True


def planned_branches(rewriter: Rewriter) -> bool:
    """An `If` in a loop, whose sides give the same shapes. Each is a loop of one turn or none."""
    node = rewriter.origin
    if any(tensor.shape is None or None in tensor.shape for tensor in node.writes):
        return False
    truth, sides = rewriter.flat(next(node.reads)), []
    for side, going in (("then_branch", truth), ("else_branch", rewriter.add("Not", truth))):
        branch: Subgraph = node.attributes[side]
        turn, flag = rewriter.tensor("turn", np.int64, ()), rewriter.tensor("taken", np.bool_, ())
        loop = Loop(
            body=Subgraph(branch.nodes, (turn, flag), (flag, *branch.outputs)),
            initial=(going,),
            trips=rewriter.constant(1),
            stacks=(ScanAxis(),) * len(branch.outputs),
            conditional=True,
        )
        sides.append(
            [t and rewriter.tensor(side, t.dtype, (1, *(t.shape or ()))) for t in node.outputs]
        )
        rewriter.nodes.append(loop.node(rewriter.name(side), (None, *sides[-1])))
    for output, yes, no in zip(node.outputs, *sides, strict=True):
        if output and yes:
            chosen = rewriter.add("Where", truth, yes, no, shape=yes.shape, dtype=output.dtype)
            rewriter.give(rewriter.add("Squeeze", chosen, [0], shape=output.shape), output)
    return True


def _cut_to_length(rewriter: Rewriter, loop: Loop, outputs: tuple[Tensor | None, ...]) -> None:
    """Run with room for the most turns, and keep what those that were taken have stacked."""
    count, split = rewriter.tensor("turns", np.int64, (1,)), len(loop.initial) - 1
    full_length = [t and rewriter.tensor("stack", t.dtype, t.shape) for t in outputs[split:]]
    results = (None, *outputs[:split], count, *full_length)
    rewriter.nodes.append(_counting(rewriter, loop).node(rewriter.origin.name, results))
    count = rewriter.count(count, cast("Tensor", loop.trips))
    for stack, output in zip(full_length, outputs[split:], strict=True):
        if stack and output:
            rewriter.give(rewriter.sliced(stack, 0, 0, count), output)


def _count_first(rewriter: Rewriter, loop: Loop, outputs: tuple[Tensor | None, ...]) -> None:
    """Run only what decides when the loop ends, and then all of it, for just so many turns."""
    count = rewriter.tensor("turns", np.int64, (1,))
    trial = _counting(rewriter, _deciding_part(loop))
    trial = replace(trial, body=_renamed(trial.body, rewriter.names))
    results = (*[None] * (len(trial.initial) - 1), count)
    rewriter.nodes.append(trial.node(rewriter.name("count"), results))
    counted = replace(
        loop, trips=rewriter.count(count, cast("Tensor", loop.trips)), conditional=False
    )
    rewriter.nodes.append(counted.node(rewriter.origin.name, (None, *outputs)))


def _counting(rewriter: Rewriter, loop: Loop) -> Loop:
    """The loop with one more carried value, which ends as the number of turns that it took."""
    inner, body = rewriter.inner(), loop.body
    before = inner.tensor("turns", np.int64, (1,))
    updates = (*loop.updates, inner.add("Add", before, 1))
    counted = Subgraph((*body.nodes, *inner.nodes), (*body.inputs, before), updates + loop.stacked)
    return replace(loop, body=counted, initial=(*loop.initial, rewriter.constant([0])))


def _deciding_part(loop: Loop) -> Loop:
    """The loop with only those carried values on which its condition depends."""
    kept = [0]
    while True:
        body = without_dead_code(replace(loop.body, outputs=tuple(loop.updates[at] for at in kept)))
        read = {t.name for t in (*body.outputs, *(t for node in body.nodes for t in node.reads))}
        needed = [at for at, tensor in enumerate(loop.carried) if not at or tensor.name in read]
        if needed == kept:
            break
        kept = needed
    body = replace(body, inputs=(loop.turn, *(loop.carried[at] for at in kept)))
    return replace(loop, body=body, initial=tuple(loop.initial[at] for at in kept), stacks=())


def _renamed(graph: Subgraph, names: Names) -> Subgraph:
    """A copy that can stand in one model with the original."""
    graphs = [
        graph,
        *(b for n in walk(graph) for b in n.attributes.values() if type(b) is Subgraph),
    ]
    own = [
        *(t for each in graphs for t in each.inputs),
        *(t for n in walk(graph) for t in n.writes),
    ]

    def with_new_nodes(each: Subgraph) -> Subgraph:
        nodes = (
            replace(map_bodies(n, with_new_nodes), name=names.fresh(n.name)) for n in each.nodes
        )
        return replace(each, nodes=tuple(nodes))

    return with_new_nodes(
        substitute(graph, {t.name: replace(t, name=names.fresh(t.name)) for t in own})
    )


def _is_steady(node: Node) -> bool:
    """Inference gives a body's inputs shapes only if the turns keep them."""
    body: Subgraph = node.attributes["body"]
    ends = (*body.inputs, *body.outputs)
    return all(tensor.dtype is not None and tensor.shape is not None for tensor in ends) and all(
        tensor is None or tensor.shape is not None for tensor in node.outputs
    )


def _is_true(tensor: Tensor) -> bool:
    return tensor.constant and tensor.nbytes == 1 and bool(tensor.value().item())


def _never_breaks(body: Subgraph) -> bool:
    """Whether the body's condition is true, or is the one that it was given."""
    copies = {next(n.writes).name: next(n.reads) for n in body.nodes if n.op == "Identity"}
    condition = body.outputs[0]
    while condition.name in copies:
        condition = copies[condition.name]
    return condition.name == body.inputs[1].name or _is_true(condition)


def _unconditional(body: Subgraph) -> Subgraph:
    turn, flag, *carried = body.inputs
    rest = without_dead_code(Subgraph(body.nodes, (turn, *carried), body.outputs[1:]))
    return substitute(rest, {flag.name: Tensor.of(flag.name, np.ones(flag.dims, bool))})


def _has_small_stacks(loop: Loop) -> bool:
    trips = loop.trips
    if not (trips and trips.constant and trips.nbytes == 8 and all(t.sized for t in loop.stacked)):
        return False
    return loop.count * sum(tensor.nbytes for tensor in loop.stacked) <= _SMALL_STACKS


def _scan_axes(node: Node, side: str, slices: tuple[Tensor, ...]) -> tuple[ScanAxis, ...]:
    axes = node.attributes.get(f"{side}_axes") or (0,) * len(slices)
    backwards = node.attributes.get(f"{side}_directions") or (0,) * len(slices)
    triples = zip(slices, axes, backwards, strict=True)
    return tuple(ScanAxis(axis % (len(t.shape or ()) + 1), bool(back)) for t, axis, back in triples)


def _padded(outputs: tuple[Tensor | None, ...], count: int) -> tuple[Tensor | None, ...]:
    return (*outputs, *[None] * (count - len(outputs)))
