"""From a sized model to the graph of one training step: forward, loss, backward and updates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moorage.compilation.compiled import StateTensor
from moorage.graph.edit import without_dead_code
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.training import _forward
from moorage.training._losses import Loss
from moorage.training._model import Weight
from moorage.training._optimisers import Optimiser
from moorage.training._rules import RULES
from moorage.training._tape import Tape

DISPOSABLE = "disposable"
LAYER_SCOPE = "layer_scope"
_HEAVY = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class TrainingStep:
    """The graph of one step, and the tensors at its ends."""

    graph: Subgraph
    output: Tensor
    """The model's."""
    targets: Tensor
    rates: Tensor
    loss: Tensor
    pools: Mapping[str, str]


def derive(
    forward: Subgraph,
    weights: Sequence[Weight],
    regions: Sequence[Sequence[StateTensor]],
    loss: Loss,
    optimiser: Optimiser,
) -> TrainingStep:
    """`forward` has one output, and the weights among its inputs."""
    return _Derivation(forward, weights, regions, optimiser).step(loss)


class _Derivation:
    """Reverse-mode differentiation of one sized model."""

    def __init__(
        self,
        forward: Subgraph,
        weights: Sequence[Weight],
        regions: Sequence[Sequence[StateTensor]],
        optimiser: Optimiser,
    ) -> None:
        self._variables = {weight.name: own for weight, *own in zip(weights, *regions, strict=True)}
        ends = (name for region in regions for each in region for name in (each.name, each.output))
        self._forward, self._tape, self._update = forward, Tape(forward, ends), optimiser._update()
        self._rates = self._tape.input("rates", np.float32, (len(optimiser._rates(1)),))
        self._stored = {weight.name: (weight, self._weight_input(weight)) for weight in weights}
        self._gradients: dict[str, Tensor] = {}
        self._ready: list[str] = []
        """The weights whose gradients are whole, and that have not moved yet."""
        self._variables_in: list[Tensor] = []
        self._variables_out: list[Tensor] = []
        self._pools: dict[str, str] = {}

    def step(self, loss: Loss) -> TrainingStep:
        tape, (output,) = self._tape, self._forward.outputs
        first = len(tape.nodes)
        _forward.record(tape, self._forward.nodes, output, self._stored)
        scratch = (*tape.recomputed, *(tensor.name for tensor in tape.choices.values()))
        self._pools |= dict.fromkeys(scratch, LAYER_SCOPE)
        nodes, tape.subject = tape.nodes[first:], "loss"
        targets = loss.targets(tape, output)
        value, self._gradients[output.name] = loss.record(tape, output, targets)
        self._backward(nodes)
        fed = (tensor for tensor in self._forward.inputs if tensor.name not in self._stored)
        inputs = (*fed, targets, self._rates, *self._variables_in)
        graph = without_dead_code(
            Subgraph(tuple(tape.nodes), inputs, (value, *self._variables_out))
        )
        return TrainingStep(graph, output, targets, self._rates, value, self._pools)

    def _weight_input(self, weight: Weight) -> Tensor:
        """The input that holds a weight. The model may see it through a Transpose."""
        tensor = Tensor(weight.name, np.dtype(np.float32), weight.shape)
        if weight.axes is None:
            return tensor
        stored = Tensor(self._variables[weight.name][0].name, tensor.dtype, weight.stored_shape)
        self._tape.subject = weight.name
        self._tape.transpose(stored, np.argsort(weight.axes).tolist())
        self._tape.rename(tensor)
        return stored

    def _backward(self, nodes: Sequence[Node]) -> None:
        active = _forward.dependents(nodes, self._stored)
        path = [node for node in nodes if any(tensor.name in active for tensor in node.writes)]
        uses = Counter(tensor.name for node in path for tensor in node.reads)
        waiting = uses.copy()
        for node in reversed(path):
            # Weights move as early as can be, to free their gradients; but not before the
            # pointwise work that a backend fuses with the kernels that still read them.
            if node.op in _HEAVY:
                self._update_ready_weights()
            gradient = self._gradients.pop(next(node.writes).name, None)
            for position, tensor in reversed(list(enumerate(node.inputs))):
                if tensor and tensor.name in active:
                    if gradient:
                        self._add_contribution(
                            node, gradient, position, tensor, uses[tensor.name] > 1
                        )
                    waiting[tensor.name] -= 1
                    if tensor.name in self._stored and not waiting[tensor.name]:
                        self._ready.append(tensor.name)
        self._update_ready_weights()

    def _add_contribution(
        self, node: Node, gradient: Tensor, position: int, tensor: Tensor, shared: bool
    ) -> None:
        tape, first = self._tape, len(self._tape.nodes)
        tape.subject = tensor.name
        contribution = RULES[node.op](tape, node, gradient, position)
        made = [t.name for each in tape.nodes[first:] for t in each.writes]
        self._pools |= dict.fromkeys(made, LAYER_SCOPE)
        if tape.base(contribution) in made:
            # A weight's gradient is used up by its update, and a contribution by its sum.
            passing = shared or tensor.name in self._stored or (node.op in _HEAVY and position > 0)
            self._pools[tape.base(contribution)] = DISPOSABLE if passing else ""
        earlier = self._gradients.get(tensor.name)
        self._gradients[tensor.name] = (
            tape("Add", earlier, contribution) if earlier else contribution
        )

    def _update_ready_weights(self) -> None:
        for name in self._ready:
            if gradient := self._gradients.pop(name, None):
                self._update_weight(*self._stored[name], gradient)
        self._ready.clear()

    def _update_weight(self, weight: Weight, stored: Tensor, gradient: Tensor) -> None:
        tape, (op, attributes, _) = self._tape, self._update
        tape.subject = weight.name
        if weight.axes:
            gradient = tape.transpose(gradient, weight.axes)
        variables = self._variables[weight.name]
        olds = [replace(stored, name=each.name) for each in variables]
        news = [replace(stored, name=each.output) for each in variables]
        tape.several(len(olds), op, self._rates, gradient, *olds, **attributes)
        tape.rename(*news)
        self._variables_in += olds
        self._variables_out += news
