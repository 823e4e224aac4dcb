"""The model's own nodes, in the form that is cheapest to differentiate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from moorage.graph import meaning
from moorage.graph.operators.attributes import epsilon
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
    relus = _pairs(nodes, output, "Relu", "MaxPool")
    convolutions = {
        norm: convolution
        for norm, convolution in _pairs(nodes, output, "Conv", "BatchNormalization").items()
        if list(convolution.reads)[1].name in active
    }
    absorbed = {*relus.values(), *convolutions.values()}
    for node in nodes:
        tape.subject = next(node.writes).name
        if node in absorbed:
            continue
        if tape.subject not in active and node not in relus:
            tape.nodes.append(node)
        elif node in convolutions:
            _normed_convolution(tape, convolutions[node], node)
        elif node in relus:
            _pool_first(tape, relus[node], node)
        else:
            _FORMS.get(node.op, _unchanged)(tape, node)


def _pairs(nodes: Sequence[Node], output: Tensor, first: str, second: str) -> dict[Node, Node]:
    """By each `second` node, the `first` node whose result is its input 0 and nothing else."""
    uses = Counter([output.name, *(tensor.name for node in nodes for tensor in node.reads)])
    plain = [node for node in nodes if not node.domain and not any(node.outputs[1:])]
    producers = {next(node.writes).name: node for node in plain if node.op == first}
    sources = {node: next(node.reads).name for node in plain if node.op == second}
    return {
        n: producers[name] for n, name in sources.items() if name in producers and uses[name] == 1
    }


def _unchanged(tape: Tape, node: Node) -> None:
    tape.nodes.append(node)


def _max_pool(tape: Tape, node: Node) -> None:
    result, geometry = next(node.writes), attributes_of(meaning.window(node))
    tape.nodes.append(node)
    tape.choices[result.name] = tape("PoolChoice", next(node.reads), result, **geometry)


def _pool_first(tape: Tape, relu: Node, pool: Node) -> None:
    """A Relu and a MaxPool commute, and only the pooled result then has to be kept."""
    between = replace(next(pool.writes), name=next(relu.writes).name)
    _max_pool(tape, replace(pool, inputs=relu.inputs, outputs=(between,)))
    tape.nodes.append(replace(relu, inputs=(between,), outputs=pool.outputs))


def _gain_and_shift(tape: Tape, norm: Node, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A batch norm that is frozen, so that its statistics are the stored ones, of `x + offset`."""
    _, scale, bias, mean, variance = norm.reads
    spread = tape("Sqrt", tape("Add", variance, epsilon(norm)))
    gain, centre = tape("Div", scale, spread), tape("Sub", mean, offset) if offset else mean
    return gain, tape("Sub", bias, tape("Mul", centre, gain))


def _batch_norm(tape: Tape, node: Node) -> None:
    x, (gain, shift) = next(node.reads), _gain_and_shift(tape, node)
    column = gain.dims + (1,) * (len(x.dims) - 2)
    tape("Add", tape("Mul", x, tape.reshape(gain, column)), tape.reshape(shift, column))
    tape.rename(next(node.writes))


def _normed_convolution(tape: Tape, convolution: Node, norm: Node) -> None:
    """With the gain in the filters, its gradient follows from theirs, and no image is kept."""
    image, filters, *bias = convolution.reads
    gain, shift = _gain_and_shift(tape, norm, *bias)
    scaled = tape("Mul", filters, tape.reshape(gain, gain.dims + (1,) * (len(filters.dims) - 1)))
    tape.recomputed[scaled.name] = tape.nodes[-1]
    tape.nodes.append(replace(convolution, inputs=(image, scaled, shift), outputs=norm.outputs[:1]))


def _layer_norm(tape: Tape, node: Node) -> None:
    x, scale, *bias = node.reads
    axes = list(range(node.attributes.get("axis", -1) % len(x.dims), len(x.dims)))
    centred = tape("Sub", x, tape("ReduceMean", x, axes))
    variance = tape("ReduceMean", tape("Mul", centred, centred), axes)
    spread = tape("Sqrt", tape("Add", variance, epsilon(node)))
    scaled = tape("Mul", tape("Div", centred, spread), scale)
    if bias:
        tape("Add", scaled, bias[0])
    tape.rename(next(node.writes))


_FORMS: Mapping[str, Callable[[Tape, Node], None]] = {
    "BatchNormalization": _batch_norm,
    "GlobalMaxPool": _max_pool,
    "LayerNormalization": _layer_norm,
    "MaxPool": _max_pool,
}
