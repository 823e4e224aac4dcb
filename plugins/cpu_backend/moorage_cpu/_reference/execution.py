"""Runs nodes on a dict of values, nested graphs included."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from moorage.errors import InputError, MoorageError, OutOfMemoryError
from moorage.plugins import Node, Subgraph, Tensor
from moorage_cpu._reference.operators import graphs_of, is_control_flow, operator

Values: TypeAlias = dict[str, Any]
"""Arrays, lists for sequences, and None for empty optionals. Names are unique in a model."""


def executable(node: Node, max_turns: int) -> Callable[[Values], None]:
    """What adds a node's outputs to the values that it is given."""
    if is_control_flow(node):
        return partial(_execute, node, _ControlFlow(node, max_turns).run)
    compute = operator(node)
    return partial(_execute, node, lambda inputs, _: compute(inputs))


def _execute(
    node: Node, compute: Callable[[list[Any], Values], Sequence[Any]], values: Values
) -> None:
    try:
        results = compute([values[t.name] if t else None for t in node.inputs], values)
        for position, tensor in enumerate(node.outputs):
            if tensor:
                values[tensor.name] = _typed(tensor, results[position])
    except MoorageError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{node} ran out of memory on backend 'reference'. {error}"
        ) from None
    except Exception as error:
        reason = error.__cause__ or error
        raise InputError(
            f"{node} cannot compute these inputs on backend 'reference': {reason!s:.300}"
        ) from error


def _typed(tensor: Tensor, value: Any) -> Any:
    if tensor.dtype is None:
        return value
    if value is None:
        raise ValueError("an optional value is empty")
    return np.asarray(value).astype(tensor.dtype, copy=False)


class _Body:
    def __init__(self, graph: Subgraph, max_turns: int) -> None:
        self.graph = graph
        self._nodes = [executable(node, max_turns) for node in graph.nodes]

    def __call__(self, inputs: Sequence[Any], values: Values) -> list[Any]:
        values.update(zip((tensor.name for tensor in self.graph.inputs), inputs, strict=True))
        for execute in self._nodes:
            execute(values)
        return [values[tensor.name] for tensor in self.graph.outputs]


class _ControlFlow:
    """If, Loop, Scan and SequenceMap. onnx's evaluator has only some forms of each."""

    def __init__(self, node: Node, max_turns: int) -> None:
        self._node = node
        self._max_turns = max_turns
        self._bodies = {name: _Body(graph, max_turns) for name, graph in graphs_of(node).items()}
        scan = self._scan if node.opset >= 9 else self._batched_scan
        self.run = {"If": self._if, "Loop": self._loop, "Scan": scan}.get(node.op, self._map)

    def _if(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        return self._bodies["then_branch" if inputs[0].item() else "else_branch"]((), values)

    def _loop(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        trips, condition = [*inputs, None, None][:2]
        body, carried = self._bodies["body"], inputs[2:]
        going = np.array(True) if condition is None else condition
        turn, flag = body.graph.inputs[:2]
        turns: list[list[Any]] = []
        while going.item() and (trips is None or len(turns) < trips.item()):
            self._check_turn(len(turns))
            counters = np.full(turn.dims, len(turns), np.int64), going.reshape(flag.dims)
            going, *results = body([*counters, *carried], values)
            turns.append(results[len(carried) :])
            carried = results[: len(carried)]
        return [*carried, *_stacked(turns, body.graph.outputs[1 + len(carried) :])]

    def _check_turn(self, turn: int) -> None:
        if turn >= self._max_turns:
            raise InputError(
                f"{self._node} has not ended after {turn} turns. "
                "If it needs more, raise the option 'max_turns' of backend 'reference'."
            )

    def _scan(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        body, attributes = self._bodies["body"], self._node.attributes
        split = len(inputs) - attributes["num_scan_inputs"]
        carried, turns = inputs[:split], []
        scanned = [
            np.moveaxis(array, axis, 0)[::step]
            for array, axis, step in _ways(inputs[split:], attributes, "scan_input")
        ]
        for slices in zip(*scanned, strict=True):
            results = body([*carried, *map(np.asarray, slices)], values)
            carried = results[:split]
            turns.append(results[split:])
        stacks = _ways(_stacked(turns, body.graph.outputs[split:]), attributes, "scan_output")
        return [*carried, *(np.moveaxis(array[::step], 0, axis) for array, axis, step in stacks)]

    def _batched_scan(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        """In opset 8, every input and output has a batch axis in front."""
        lengths, *batched = inputs
        if lengths is not None or any(self._node.attributes.get("directions", ())):
            raise ValueError("`sequence_lens` and `directions` need the Scan of opset 9 or later")
        rows = [self._scan(list(row), values) for row in zip(*batched, strict=True)]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def _map(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        body = self._bodies["body"]
        columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
        rows = [body(row, values) for row in zip(*columns, strict=True)]
        return [[row[position] for row in rows] for position in range(len(body.graph.outputs))]


def _ways(
    arrays: Sequence[Any], attributes: Mapping[str, Any], side: str
) -> list[tuple[Any, int, int]]:
    """Each array of a Scan, with its axis and its step along that."""
    axes = attributes.get(f"{side}_axes") or [0] * len(arrays)
    backwards = attributes.get(f"{side}_directions") or [0] * len(arrays)
    return list(zip(arrays, axes, (-1 if back else 1 for back in backwards), strict=True))


def _stacked(turns: Sequence[Sequence[Any]], outputs: Sequence[Tensor]) -> list[Any]:
    """What each turn gave for each output, along a new first axis."""
    if turns:
        return [np.stack(column) for column in zip(*turns, strict=True)]
    shapes = [[dim if isinstance(dim, int) else 0 for dim in t.shape or ()] for t in outputs]
    return [np.empty((0, *shape), t.dtype) for shape, t in zip(shapes, outputs, strict=True)]
