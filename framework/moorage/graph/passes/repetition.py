"""ONNX's Loop and Scan as planned loops, where inference found that their shapes hold steady."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from moorage.graph.edit import Names, map_bodies, substitute, walk, without_dead_code
from moorage.graph.loops import Loop, Way
from moorage.graph.passes.sketch import Sketch
from moorage.graph.values import Node, Subgraph, Tensor

_SMALL_STACKS = 1 << 20
"""Stacks of up to this many bytes get room for the most turns, though a loop may end sooner."""


def planned_scan(sketch: Sketch) -> bool:
    node = sketch.origin
    if node.opset < 9 or not _is_steady(node):
        return False
    body, inputs = node.attributes["body"], tuple(filter(None, node.inputs))
    split = len(inputs) - node.attributes["num_scan_inputs"]
    loop = Loop(
        body=replace(body, inputs=(sketch.tensor("turn", np.int64, ()), *body.inputs)),
        initial=inputs[:split],
        scanned=inputs[split:],
        scans=_ways(node, "scan_input", body.inputs[split:]),
        stacks=_ways(node, "scan_output", body.outputs[split:]),
    )
    sketch.nodes.append(loop.node(node.name, _padded(node.outputs, len(body.outputs))))
    return True


def planned_loop(sketch: Sketch) -> bool:
    node = sketch.origin
    if not _is_steady(node):
        return False
    trips, condition = node.input(0), node.input(1) or sketch.constant(True, np.bool_)
    body: Subgraph = node.attributes["body"]
    initial, outputs = (
        tuple(filter(None, node.inputs[2:])),
        _padded(node.outputs, len(body.outputs) - 1),
    )
    stacks = (Way(),) * (len(outputs) - len(initial))
    if trips and _never_breaks(body) and (stacks or _is_true(condition)):
        if not _is_true(condition):
            choices = sketch.flat(condition), sketch.flat(trips)
            trips = sketch.add("Where", *choices, 0, dtype=np.int64)
        loop = Loop(body=_unconditional(body), initial=initial, trips=trips, stacks=stacks)
        sketch.nodes.append(loop.node(node.name, outputs))
        return True
    flag = body.inputs[1]
    inner = sketch.inner()
    going = inner.flat(body.outputs[0], *flag.dims)
    loop = Loop(
        body=Subgraph((*body.nodes, *inner.nodes), body.inputs, (going, *body.outputs[1:])),
        initial=(sketch.flat(condition, *flag.dims), *initial),
        trips=trips or sketch.constant(np.iinfo(np.int64).max),
        stacks=stacks,
        conditional=True,
    )
    if not stacks:
        sketch.nodes.append(loop.node(node.name, (None, *outputs)))
    elif _has_small_stacks(loop):
        _cut_to_length(sketch, loop, outputs)
    else:
        _count_first(sketch, loop, outputs)
    return True


def planned_branches(sketch: Sketch) -> bool:
    """An `If` in a loop, whose sides give the same shapes. Each is a loop of one turn or none."""
    node = sketch.origin
    if any(tensor.shape is None or None in tensor.shape for tensor in node.writes):
        return False
    truth, sides = sketch.flat(next(node.reads)), []
    for side, going in (("then_branch", truth), ("else_branch", sketch.add("Not", truth))):
        branch: Subgraph = node.attributes[side]
        turn, flag = sketch.tensor("turn", np.int64, ()), sketch.tensor("taken", np.bool_, ())
        loop = Loop(
            body=Subgraph(branch.nodes, (turn, flag), (flag, *branch.outputs)),
            initial=(going,),
            trips=sketch.constant(1),
            stacks=(Way(),) * len(branch.outputs),
            conditional=True,
        )
        sides.append(
            [t and sketch.tensor(side, t.dtype, (1, *(t.shape or ()))) for t in node.outputs]
        )
        sketch.nodes.append(loop.node(sketch.name(side), (None, *sides[-1])))
    for output, yes, no in zip(node.outputs, *sides, strict=True):
        if output and yes:
            chosen = sketch.add("Where", truth, yes, no, shape=yes.shape, dtype=output.dtype)
            sketch.give(sketch.add("Squeeze", chosen, [0], shape=output.shape), output)
    return True


def _cut_to_length(sketch: Sketch, loop: Loop, outputs: tuple[Tensor | None, ...]) -> None:
    """Run with room for the most turns, and keep what those that were taken have stacked."""
    count, split = sketch.tensor("turns", np.int64, (1,)), len(loop.initial) - 1
    roomy = [t and sketch.tensor("stack", t.dtype, t.shape) for t in outputs[split:]]
    results = (None, *outputs[:split], count, *roomy)
    sketch.nodes.append(_counting(sketch, loop).node(sketch.origin.name, results))
    count = sketch.count(count, cast("Tensor", loop.trips))
    for stack, output in zip(roomy, outputs[split:], strict=True):
        if stack and output:
            sketch.give(sketch.sliced(stack, 0, 0, count), output)


def _count_first(sketch: Sketch, loop: Loop, outputs: tuple[Tensor | None, ...]) -> None:
    """Run only what decides when the loop ends, and then all of it, for just so many turns."""
    count = sketch.tensor("turns", np.int64, (1,))
    trial = _counting(sketch, _deciding_part(loop))
    trial = replace(trial, body=_renamed(trial.body, sketch.names))
    results = (*[None] * (len(trial.initial) - 1), count)
    sketch.nodes.append(trial.node(sketch.name("count"), results))
    counted = replace(
        loop, trips=sketch.count(count, cast("Tensor", loop.trips)), conditional=False
    )
    sketch.nodes.append(counted.node(sketch.origin.name, (None, *outputs)))


def _counting(sketch: Sketch, loop: Loop) -> Loop:
    """The loop with one more carried value, which ends as the number of turns that it took."""
    inner, body = sketch.inner(), loop.body
    before = inner.tensor("turns", np.int64, (1,))
    updates = (*loop.updates, inner.add("Add", before, 1))
    counted = Subgraph((*body.nodes, *inner.nodes), (*body.inputs, before), updates + loop.stacked)
    return replace(loop, body=counted, initial=(*loop.initial, sketch.constant([0])))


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


def _ways(node: Node, side: str, slices: tuple[Tensor, ...]) -> tuple[Way, ...]:
    axes = node.attributes.get(f"{side}_axes") or (0,) * len(slices)
    backwards = node.attributes.get(f"{side}_directions") or (0,) * len(slices)
    triples = zip(slices, axes, backwards, strict=True)
    return tuple(Way(axis % (len(t.shape or ()) + 1), bool(back)) for t, axis, back in triples)


def _padded(outputs: tuple[Tensor | None, ...], count: int) -> tuple[Tensor | None, ...]:
    return (*outputs, *[None] * (count - len(outputs)))
