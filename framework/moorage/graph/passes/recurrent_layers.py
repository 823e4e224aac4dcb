"""RNN, GRU and LSTM as one product of all their inputs, and a loop over time for each direction.

The formulas in `operators.recurrent` say the same one step after another, for other backends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, cast

import numpy as np

from moorage.graph import meaning
from moorage.graph.loops import Loop, ScanAxis
from moorage.graph.operators.builder import Builder
from moorage.graph.operators.recurrent import named_activations
from moorage.graph.operators.terms import wide
from moorage.graph.passes.rewriter import Rewriter
from moorage.graph.values import Dim, Tensor

_ACTIVATIONS = {op.lower(): op for op in (
    "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "Elu", "LeakyRelu", "ThresholdedRelu",
    "HardSigmoid",
)}  # fmt: skip


def looped_layer(rewriter: Rewriter) -> bool:
    """Rewrite a recurrent layer, unless its weights' shapes are open or wrong."""
    node = rewriter.origin
    if meaning.undefined(node) or not (layer := _Layer(rewriter)).has_valid_weights():
        return False
    layer.write()
    return True


class _Layer:
    """All that both directions share. Its tensors have time first, whatever the node's layout."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, self.node = rewriter, rewriter.origin
        self.cell, self._x = _CELLS[self.node.op], next(self.node.reads)
        self.dtype = wide(np.dtype(self._x.dtype))
        self._direction = self.node.attributes.get("direction", "forward")
        self.directions = 2 if self._direction == "bidirectional" else 1
        self._by_batch = bool(self.node.attributes.get("layout", 0))
        stated = self.node.attributes.get("hidden_size", self._last_size(2))
        self.hidden = stated if isinstance(stated, int) else 0
        self.width = self.cell.gates * self.hidden
        self.functions = named_activations(Builder(self.node), self.cell.defaults * self.directions)

    def has_valid_weights(self) -> bool:
        depth = self._last_size(1)
        shapes = {1: (self.width, depth), 2: (self.width, self.hidden)}
        wanted = shapes | {3: (2 * self.width,), 7: (3 * self.hidden,)}
        given = ((self.node.input(at), (self.directions, *shape)) for at, shape in wanted.items())
        return (
            all(t is None or (t.sized and t.nbytes and t.shape == shape) for t, shape in given)
            and (self._x.shape is None or len(self._x.shape) == 3)
            and len(self.functions) >= len(self.cell.defaults) * self.directions
        )

    def write(self) -> None:
        rewriter = self.rewriter
        axes = (1, 0, 2) if self._by_batch else (0, 1, 2)
        x = rewriter.cast(rewriter.transposed(self._x, *axes), self.dtype)
        self._steps, self.batch, _ = cast("tuple[Dim, ...]", x.shape)
        steps, batch = rewriter.sizes(x, 0, 1), rewriter.sizes(x, 1, 2)
        initial = [self._initial(5 + at, batch) for at in range(self.cell.states)]
        lengths = self._lengths(steps, batch)
        live = lengths and self._live(lengths, steps)
        passes = [self._pass(number, x, initial, live) for number in range(self.directions)]
        for position, output in enumerate(self.node.outputs):
            if output is None:
                continue
            results = [each[position - 1] for each in passes]
            if lengths and position:
                started = self._less(rewriter.constant(0), lengths, (self.batch, 1))
                results = [self._where(rewriter, started, each) for each in results]
            rewriter.give(rewriter.cast(self._joined(results), np.dtype(self._x.dtype)), output)

    def weights(self, position: int, number: int, start: int, stop: int) -> Tensor | None:
        """Some of one direction's: columns of a right factor, or elements of a vector."""
        if (tensor := self.node.input(position)) is None:
            return None
        rewriter, (_, rows, *rest) = self.rewriter, tensor.dims
        all_rows = rewriter.flat(tensor, self.directions * rows, *rest)
        own = rewriter.sliced(all_rows, 0, number * rows + start, number * rows + stop)
        return rewriter.cast(rewriter.transposed(own, 1, 0) if rest else own, self.dtype)

    def _last_size(self, position: int) -> Dim:
        tensor = self.node.input(position)
        return tensor.shape[-1] if tensor and tensor.shape else None

    def _initial(self, position: int, batch: Tensor) -> Tensor:
        """As [directions, batch, hidden]. The reshape refuses one of another size."""
        rewriter, shape = self.rewriter, (self.directions, self.batch, self.hidden)
        sizes = rewriter.add("Concat", [self.directions], batch, [self.hidden], axis=0, shape=(3,))
        if (given := self.node.input(position)) is None:
            return rewriter.add("Expand", rewriter.constant(0, self.dtype), sizes, shape=shape)
        ordered = rewriter.transposed(given, *((1, 0, 2) if self._by_batch else (0, 1, 2)))
        label = "initial_h" if position == 5 else "initial_c"
        fitted = rewriter.add("Reshape", ordered, sizes, shape=shape, label=label, allowzero=1)
        return rewriter.cast(fitted, self.dtype)

    def _lengths(self, steps: Tensor, batch: Tensor) -> Tensor | None:
        """As [batch, 1]. Each is looked up among those that it may be, so a wrong one fails."""
        if (given := self.node.input(4)) is None:
            return None
        rewriter, label = self.rewriter, "sequence_lens"
        sizes = rewriter.add("Concat", batch, [1], axis=0, shape=(2,))
        column = rewriter.add(
            "Reshape", given, sizes, shape=(self.batch, 1), label=label, allowzero=1
        )
        lengths, past = rewriter.cast(column, np.int64), rewriter.add("Add", steps, 1)
        negative = self._less(lengths, rewriter.constant(0), (self.batch, 1))
        index = rewriter.add("Where", negative, past, lengths, dtype=np.int64)
        return rewriter.add("Gather", self._range(past), index, shape=(self.batch, 1), label=label)

    def _live(self, lengths: Tensor, steps: Tensor) -> Tensor:
        """As [steps, batch, 1]: whether a sample has such a step."""
        times = self.rewriter.add(
            "Unsqueeze", self._range(steps), [1, 2], shape=(self._steps, 1, 1)
        )
        return self._less(times, lengths, (self._steps, self.batch, 1))

    def _range(self, stop: Tensor) -> Tensor:
        return self.rewriter.add("Range", 0, self.rewriter.flat(stop), 1, shape=(None,))

    def _less(self, left: Tensor, right: Tensor, shape: Sequence[Dim]) -> Tensor:
        return self.rewriter.add("Less", left, right, shape=shape, dtype=np.bool_)

    def _where(
        self, rewriter: Rewriter, truth: Tensor, yes: Tensor, no: Tensor | None = None
    ) -> Tensor:
        otherwise = no or rewriter.constant(0, self.dtype)
        return rewriter.add("Where", truth, yes, otherwise, shape=yes.shape, dtype=self.dtype)

    def _pass(
        self, number: int, x: Tensor, initial: Sequence[Tensor], live: Tensor | None
    ) -> list[Tensor]:
        """One direction's last states, and then its hidden state at every time."""
        rewriter, body, shape = self.rewriter, self.rewriter.inner(), (self.batch, self.hidden)
        cell = self.cell(self, number, body)
        weights = self.weights(1, number, 0, self.width)
        inputs = rewriter.add("MatMul", x, weights, shape=(self._steps, self.batch, self.width))
        if bias := cell.bias():
            inputs = rewriter.add("Add", inputs, bias)
        scanned = (inputs, live) if live else (inputs,)
        slices = [body.tensor("slice", t.dtype, (t.shape or ())[1:]) for t in scanned]
        states = [body.tensor("state", self.dtype, shape) for _ in initial]
        updates = cell.step(slices[0], *states)
        shown = updates[0]
        if live:
            pairs = zip(updates, states, strict=True)
            updates = [self._where(body, slices[1], new, old) for new, old in pairs]
            shown = self._where(body, slices[1], updates[0])
        stacked = [shown] if self.node.outputs[0] else []
        way = ScanAxis(0, number == 1 or self._direction == "reverse")
        loop = Loop(
            body=body.graph(
                [body.tensor("turn", np.int64, ()), *states, *slices], updates + stacked
            ),
            initial=tuple(rewriter.add("Gather", each, number, shape=shape) for each in initial),
            scanned=scanned,
            scans=(way,) * len(scanned),
            stacks=(way,) * len(stacked),
        )
        results = [rewriter.tensor("last", self.dtype, shape) for _ in states]
        results += (rewriter.tensor("sequence", self.dtype, (self._steps, *shape)) for _ in stacked)
        rewriter.nodes.append(loop.node(rewriter.name("loop"), results))
        return results

    def _joined(self, results: Sequence[Tensor]) -> Tensor:
        """The directions' results as one, in the node's layout."""
        rewriter, time = self.rewriter, (results[0].shape or ())[:-2]
        one, both = ((*time, count, self.batch, self.hidden) for count in (1, len(results)))
        parts = [rewriter.add("Unsqueeze", each, [len(time)], shape=one) for each in results]
        whole = (
            rewriter.add("Concat", *parts, axis=len(time), shape=both) if parts[1:] else parts[0]
        )
        if not self._by_batch:
            return whole
        return rewriter.transposed(whole, *((2, 0, 1, 3) if time else (1, 0, 2)))


class _Cell:
    """One time step in one direction. A subclass has its gates."""

    gates: ClassVar[int]
    states: ClassVar[int] = 1
    defaults: ClassVar[tuple[str, ...]]

    def __init__(self, layer: _Layer, number: int, body: Rewriter) -> None:
        self.layer, self.number, self.body, self.add = layer, number, body, body.add
        self.attributes = layer.node.attributes

    def step(self, inputs: Tensor, *states: Tensor) -> list[Tensor]:
        """The new states, given the product of this step's input with its weights, and `bias`."""
        raise NotImplementedError

    def bias(self) -> Tensor | None:
        own, recurrent = self.biases(0, self.gates), self.biases(self.gates, 2 * self.gates)
        return own and self.layer.rewriter.add("Add", own, recurrent)

    def biases(self, first: int, last: int) -> Tensor | None:
        return self.weights(3, first, last)

    def weights(self, position: int, first: int, last: int) -> Tensor | None:
        hidden = self.layer.hidden
        return self.layer.weights(position, self.number, first * hidden, last * hidden)

    def recurrent_sum(self, state: Tensor, first: int, last: int, added: Tensor | None) -> Tensor:
        """The product of a state with the recurrent weights of some gates."""
        shape = (self.layer.batch, (last - first) * self.layer.hidden)
        product = self.add("MatMul", state, self.weights(2, first, last), shape=shape)
        return self.add("Add", product, added) if added else product

    def split(self, sums: Tensor, count: int) -> list[Tensor]:
        hidden = self.layer.hidden
        return [self.body.sliced(sums, 1, at * hidden, (at + 1) * hidden) for at in range(count)]

    def gate(self, function: int, value: Tensor) -> Tensor:
        if (clip := self.attributes.get("clip")) is not None:
            value = self.add("Clip", value, self.number_of(-clip), self.number_of(clip))
        return self.activated(function, value)

    def activated(self, function: int, value: Tensor) -> Tensor:
        name, numbers = self.layer.functions[self.number * len(self.defaults) + function]
        if name in _ACTIVATIONS:
            given = dict(zip(("alpha", "beta"), numbers, strict=False))
            return self.add(_ACTIVATIONS[name], value, **given)  # type: ignore[arg-type]
        alpha, beta = map(self.number_of, numbers)
        if name == "affine":
            return self.add("Add", self.add("Mul", value, alpha), beta)
        return self.add("Mul", self.add("Tanh", self.add("Mul", value, beta)), alpha)

    def complement(self, value: Tensor) -> Tensor:
        return self.add("Sub", self.number_of(1), value, shape=value.shape)

    def number_of(self, value: float) -> Tensor:
        return self.body.constant(value, self.layer.dtype)


class _RNN(_Cell):
    """A step of an RNN."""

    gates, defaults = 1, ("tanh",)

    def step(self, inputs: Tensor, *states: Tensor) -> list[Tensor]:
        return [self.gate(0, self.recurrent_sum(states[0], 0, 1, inputs))]


class _GRU(_Cell):
    """A step of a GRU."""

    gates, defaults = 3, ("sigmoid", "tanh")

    def bias(self) -> Tensor | None:
        return self.biases(0, 3) if self.attributes.get("linear_before_reset") else super().bias()

    def step(self, inputs: Tensor, *states: Tensor) -> list[Tensor]:
        add, (state,), given = self.add, states, self.split(inputs, 3)
        if self.attributes.get("linear_before_reset"):
            sums = self.split(self.recurrent_sum(state, 0, 3, self.biases(3, 6)), 3)
            update, reset = (add("Add", given[at], sums[at]) for at in (0, 1))
            candidate = add("Add", given[2], add("Mul", self.gate(0, reset), sums[2]))
        else:
            both = self.body.sliced(inputs, 1, 0, 2 * self.layer.hidden)
            update, reset = self.split(self.recurrent_sum(state, 0, 2, both), 2)
            candidate = self.recurrent_sum(add("Mul", self.gate(0, reset), state), 2, 3, given[2])
        kept = self.gate(0, update)
        fresh = add("Mul", self.complement(kept), self.gate(1, candidate))
        return [add("Add", fresh, add("Mul", kept, state))]


class _LSTM(_Cell):
    """A step of an LSTM."""

    gates, states, defaults = 4, 2, ("sigmoid", "tanh", "tanh")

    def step(self, inputs: Tensor, *states: Tensor) -> list[Tensor]:
        add, (state, cell_state) = self.add, states
        sums = self.split(self.recurrent_sum(state, 0, 4, inputs), 4)

        def gate_value(gate: int, seen: Tensor) -> Tensor:
            peepholes = self.weights(7, gate, gate + 1)
            peeped = peepholes and add("Add", sums[gate], add("Mul", seen, peepholes))
            return self.gate(0, peeped or sums[gate])

        taken = gate_value(0, cell_state)
        kept = (
            self.complement(taken)
            if self.attributes.get("input_forget")
            else gate_value(2, cell_state)
        )
        cell_state = add(
            "Add", add("Mul", kept, cell_state), add("Mul", taken, self.gate(1, sums[3]))
        )
        return [add("Mul", gate_value(1, cell_state), self.activated(2, cell_state)), cell_state]


_CELLS: dict[str, type[_Cell]] = {"RNN": _RNN, "GRU": _GRU, "LSTM": _LSTM}
