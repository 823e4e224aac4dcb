"""RNN, GRU and LSTM. Every time step has the same few formulas, with other sizes in them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from moorage.graph.formula import INDEX
from moorage.graph.operators.activations import elu, softplus
from moorage.graph.operators.builder import Builder, Operand, Reader, Shape
from moorage.graph.operators.definition import BuiltIn
from moorage.graph.operators.terms import (
    Index,
    Term,
    checked,
    clamp,
    const,
    every,
    maximum,
    sigmoid,
    size,
    tanh,
    where,
    wide,
)
from moorage.graph.values import Node

MAX_STEPS = 2**15
Activation = Callable[[Term], Term]

_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda x: maximum(x, 0), ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (softplus, ()),
    "elu": (elu, (1.0,)),
    "leakyrelu": (lambda x, alpha: where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
"""Each function, with the defaults of the alpha and beta that it takes."""


def named_activations(
    op: Builder, defaults: tuple[str, ...]
) -> list[tuple[str, tuple[float, ...]]]:
    """Each of the node's activations: its name in lower case, and its alpha and beta."""
    given = [iter(op.sequence(f"activation_{name}", float)) for name in ("alpha", "beta")]
    names = map(str.lower, op.sequence("activations", str) or defaults)
    return [(name, tuple(map(next, given, _ACTIVATIONS[name][1]))) for name in names]


def _activations(op: Builder, defaults: tuple[str, ...]) -> Iterator[Activation]:
    for name, numbers in named_activations(op, defaults):
        yield functools.partial(_applied, _ACTIVATIONS[name][0], numbers)


def _applied(function: Callable[..., Term], numbers: tuple[float, ...], x: Term) -> Term:
    return function(x, *numbers)


class _Pass:
    """One direction through the sequence. A subclass adds a cell."""

    gates: int
    defaults: tuple[str, ...]

    def __init__(self, op: Builder, number: int, directions: int) -> None:
        self.op, self.number, self.x = op, number, op.input(0, rank=3)
        self.backwards = number == 1 or op.text("direction", "forward") == "reverse"
        self.axis_order = -1 if op.integer("layout", 0) else 1
        self.steps, self.batch = self.x.shape[:2][:: self.axis_order]
        self.hidden = op.integer("hidden_size", op.input(2, rank=3).shape[2])
        self.dtype, width = wide(self.x.dtype), self.gates * self.hidden
        self.weights = op.shaped(1, (directions, width, self.x.shape[2]))
        self.recurrence = op.shaped(2, (directions, width, self.hidden))
        self.bias = op.optional(3) and op.shaped(3, (directions, 2 * width))
        self.lengths = op.optional(4) and op.shaped(4, (self.batch,))
        self.state_shape = (*(directions, self.batch)[:: self.axis_order], self.hidden)
        count = len(self.defaults)
        functions = list(_activations(op, self.defaults * directions))
        self.functions = functions[number * count : (number + 1) * count]
        op.require(len(self.functions) == count, "it has too few activations")
        self.inputs = self.temporary("inputs", (self.steps, self.batch, width), self._project)
        self.sums = self.temporary("sums", (self.batch, width))
        self.states = self.temporary("states", (self.steps + 1, self.batch, self.hidden))
        self.each(self.states, self.initial(5), (const(0),))

    def temporary(self, label: str, shape: Shape, element: Reader | None = None) -> Operand:
        return self.op.temporary(f"{label}{self.number}", self.dtype, shape, element)

    def initial(self, position: int) -> Reader:
        given = self.op.optional(position) and self.op.shaped(position, self.state_shape)
        return lambda index: given[self.state_index(index)] if given else const(0, self.dtype)

    def state_index(self, index: Index) -> Index:
        return (*(size(self.number), index[0])[:: self.axis_order], index[1])

    def each(self, target: Operand, element: Reader, prefix: Index = ()) -> None:
        """Write `element` for each sample and unit."""
        self.op.write(target, (self.batch, self.hidden), lambda i: (prefix + i, element(i)))

    def run(self) -> None:
        self.op.require(self.steps <= MAX_STEPS, f"it has more than {MAX_STEPS} time steps")
        for step in range(self.steps if self.batch and self.hidden else 0):
            time = size(self.steps - 1 - step if self.backwards else step)
            self.step(size(step), time)

    def step(self, step: Term, time: Term) -> None:
        def state(index: Index) -> Term:
            return self.states[step, *index]

        def following(index: Index) -> Term:
            return where(self.live(time, index), new(index), state(index))

        self.op.write(self.sums, self.sums.shape, lambda i: (i, self.recur(state, *i)))
        new = self.cell(time, state)
        self.each(self.states, following, (step + 1,))

    def cell(self, time: Term, state: Reader) -> Reader:
        """Declare what else a step needs, and return its new hidden state."""
        raise NotImplementedError

    def live(self, time: Term, index: Index) -> Term:
        if self.lengths is None:
            return every(())
        return time < checked(self.lengths[index[0]].to(INDEX), self.steps + 1, wrap=False)

    def row(self, gate: int, unit: Term) -> Term:
        return unit + size(gate * self.hidden)

    def recur(self, state: Reader, sample: Term, row: Term) -> Term:
        weights, own = self.recurrence, size(self.number)
        dot = self.op.sum((self.hidden,), lambda k: state((sample, *k)) * weights[own, row, *k])
        return dot + (self.bias[own, self.row(self.gates, row)] if self.bias else 0)

    def gate(self, gate: int, time: Term, index: Index, added: Term | int = 0) -> Term:
        place = (index[0], self.row(gate, index[1]))
        return self.clipped(self.inputs[time, *place] + self.sums[place] + added)

    def clipped(self, value: Term) -> Term:
        if "clip" not in self.op.node.attributes:
            return value
        return clamp(value, -self.op.number("clip"), self.op.number("clip"))

    def _project(self, index: Index) -> Term:
        place, row, own = index[:2][:: self.axis_order], index[2], size(self.number)
        dot = self.op.sum(
            self.x.shape[2:], lambda k: self.x[place + k] * self.weights[own, row, *k]
        )
        return dot + (self.bias[own, row] if self.bias else 0)

    def finals(self) -> list[Reader]:
        return [lambda index: self.states[size(self.steps), *index]]

    def deliver(self, sequence: Operand, finals: list[Operand]) -> None:
        def assign(point: Index) -> tuple[Index, Term]:
            time, sample, unit = point
            step = size(self.steps) - time if self.backwards else time + 1
            value = where(self.live(time, (sample,)), self.states[step, sample, unit], 0)
            own = size(self.number)
            return (time, own, sample, unit) if self.axis_order > 0 else (
                sample,
                time,
                own,
                unit,
            ), value

        self.op.write(sequence, (self.steps, self.batch, self.hidden), assign)
        for target, final in zip(finals, self.finals(), strict=False):
            self._deliver_final(target, final)

    def _deliver_final(self, target: Operand, final: Reader) -> None:
        def assign(index: Index) -> tuple[Index, Term]:
            return self.state_index(index), where(self.live(const(0), index), final(index), 0)

        self.op.write(target, (self.batch, self.hidden), assign)


class _RNN(_Pass):
    """The cell of an RNN."""

    gates, defaults = 1, ("tanh",)

    def cell(self, time: Term, state: Reader) -> Reader:
        return lambda index: self.functions[0](self.gate(0, time, index))


class _GRU(_Pass):
    """The cell of a GRU."""

    gates, defaults = 3, ("sigmoid", "tanh")

    def __init__(self, op: Builder, number: int, directions: int) -> None:
        super().__init__(op, number, directions)
        late = op.integer("linear_before_reset", 0)
        self.reset_state = None if late else self.temporary("damped", (self.batch, self.hidden))

    def cell(self, time: Term, state: Reader) -> Reader:
        (gate_function, activate), reset_state = self.functions, self.reset_state

        def new(index: Index) -> Term:
            place = (index[0], self.row(2, index[1]))
            if reset_state:
                recurrent_sum = self.recur(reset_state.__getitem__, *place)
            else:
                recurrent_sum = gate_function(self.gate(1, time, index)) * self.sums[place]
            fresh = activate(self.clipped(self.inputs[time, *place] + recurrent_sum))
            update = gate_function(self.gate(0, time, index))
            return (1 - update) * fresh + update * state(index)

        if reset_state:
            self.each(
                reset_state, lambda index: gate_function(self.gate(1, time, index)) * state(index)
            )
        return new


class _LSTM(_Pass):
    """The cell of an LSTM."""

    gates, defaults = 4, ("sigmoid", "tanh", "tanh")

    def __init__(self, op: Builder, number: int, directions: int) -> None:
        super().__init__(op, number, directions)
        self.peepholes = op.optional(7) and op.shaped(7, (directions, 3 * self.hidden))
        self.cell_state = self.temporary("memory", (self.batch, self.hidden), self.initial(6))

    def cell(self, time: Term, state: Reader) -> Reader:
        (gate_function, activate, finish), cell_state = self.functions, self.cell_state

        def gate_value(gate: int, index: Index) -> Term:
            place = (size(self.number), self.row(gate, index[1]))
            peep = self.peepholes[place] * cell_state[index] if self.peepholes else 0
            return gate_function(self.gate(gate, time, index, peep))

        def next_cell_state(index: Index) -> Term:
            taken = gate_value(0, index)
            kept = 1 - taken if self.op.integer("input_forget", 0) else gate_value(2, index)
            value = kept * cell_state[index] + taken * activate(self.gate(3, time, index))
            return where(self.live(time, index), value, cell_state[index])

        self.each(cell_state, next_cell_state)
        return lambda index: gate_value(1, index) * finish(cell_state[index])

    def finals(self) -> list[Reader]:
        return [*super().finals(), self.cell_state.__getitem__]


def _unknown_activation(node: Node) -> str | None:
    for name in node.attributes.get("activations", ()):
        if str(name).lower() not in _ACTIVATIONS:
            return f"{node.op} is not defined for the activation {name!r}"
    return None


def _recurrent(name: str, signature: str, outputs: int, kind: type[_Pass]) -> BuiltIn:
    def define(op: Builder) -> None:
        directions = 2 if op.text("direction", "forward") == "bidirectional" else 1
        passes = [kind(op, number, directions) for number in range(directions)]
        first = passes[0]
        steps, batch, dtype = first.steps, first.batch, first.x.dtype
        leading = (steps, directions, batch) if first.axis_order > 0 else (batch, steps, directions)
        sequence = op.output(dtype, (*leading, first.hidden))
        finals = [op.output(dtype, first.state_shape, None, place) for place in range(1, outputs)]
        for each in passes:
            op.later(each.run)
            each.deliver(sequence, finals)

    choices = {"direction": ("forward", "reverse", "bidirectional")}
    return BuiltIn(name, signature, define, outputs, choices=choices, refusal=_unknown_activation)


TABLE = (
    _recurrent("RNN", "F F F F? X? F?", 2, _RNN),
    _recurrent("GRU", "F F F F? X? F?", 2, _GRU),
    _recurrent("LSTM", "F F F F? X? F? F? F?", 3, _LSTM),
)
