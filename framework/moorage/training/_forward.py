"""The model's own nodes, in the form that is cheapest to differentiate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from moorage.graph import meaning
from moorage.graph.values import Node, Tensor
from moorage.training._tape import Tape
from moorage.training._windows import attributes_of


def dependents(nodes: Iterable[Node], weights: Collection[str]) -> set[str]:
    """The weights, and every tensor of floats that changes with them."""
    found = set(weights)
    for node in nodes:
        if any(tensor.name in found for tensor in node.reads):
            found.update(t.name for t in node.writes if t.dtype is None or t.dtype.kind == "f")
    return found


def record(tape: Tape, nodes: Sequence[Node], output: Tensor, weights: Collection[str]) -> None:
    active = dependents(nodes, weights)
    for node in _pooled_first(nodes, output):
        result = next(node.writes)
        tape.subject = result.name
        op = node.op if result.name in active else None
        if op == "BatchNormalization":
            _batch_norm(tape, node)
        elif op == "LayerNormalization":
            _layer_norm(tape, node)
        else:
            tape.nodes.append(node)
        if op in ("GlobalMaxPool", "MaxPool"):
            geometry = attributes_of(meaning.window(node))
            tape.choices[result.name] = tape("PoolChoice", next(node.reads), result, **geometry)


def _pooled_first(nodes: Sequence[Node], output: Tensor) -> Iterable[Node]:
    """A Relu and a MaxPool commute, and only the pooled result then has to be kept."""
    uses = Counter([output.name, *(tensor.name for node in nodes for tensor in node.reads)])
    relus = {next(n.writes).name: n for n in nodes if (n.domain, n.op) == ("", "Relu")}
    pools = (n for n in nodes if (n.domain, n.op, len(n.outputs)) == ("", "MaxPool", 1))
    sources = {pool: next(pool.reads).name for pool in pools}
    pairs = {
        pool: relus[name] for pool, name in sources.items() if name in relus and uses[name] == 1
    }
    moved = set(pairs.values())
    for node in nodes:
        if relu := pairs.get(node):
            between = replace(next(node.writes), name=sources[node])
            yield replace(node, inputs=relu.inputs, outputs=(between,))
            yield replace(relu, inputs=(between,), outputs=node.outputs)
        elif node not in moved:
            yield node


def _batch_norm(tape: Tape, node: Node) -> None:
    """Frozen: the statistics are the stored ones."""
    x, scale, bias, mean, variance = node.reads
    spread = tape("Sqrt", tape("Add", variance, node.attributes.get("epsilon", 1e-5)))
    gain = tape("Div", scale, spread)
    shift = tape("Sub", bias, tape("Mul", mean, gain))
    column = gain.dims + (1,) * (len(x.dims) - 2)
    tape("Add", tape("Mul", x, tape.reshape(gain, column)), tape.reshape(shift, column))
    tape.rename(next(node.writes))


def _layer_norm(tape: Tape, node: Node) -> None:
    x, scale, *bias = node.reads
    axes = list(range(node.attributes.get("axis", -1) % len(x.dims), len(x.dims)))
    centred = tape("Sub", x, tape("ReduceMean", x, axes))
    variance = tape("ReduceMean", tape("Mul", centred, centred), axes)
    spread = tape("Sqrt", tape("Add", variance, node.attributes.get("epsilon", 1e-5)))
    scaled = tape("Mul", tape("Div", centred, spread), scale)
    if bias:
        tape("Add", scaled, bias[0])
    tape.rename(next(node.writes))
