"""Runs nodes on a dict of values, nested graphs included."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from moorage.errors import InputError, MoorageError, OutOfMemoryError
from moorage.plugins import Node, Subgraph, Tensor
from moorage_cpu._reference.operators import graphs_of, is_control_flow, operator

Values: TypeAlias = dict[str, Any]
"""Arrays, lists for sequences, and None for empty optionals. Names are unique in a model."""

_TRIAL_TURNS = 1000
"""The most turns of a loop inside a turn that is only tried for its shapes."""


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
        is_text = isinstance(value, str) or (
            isinstance(value, np.ndarray) and value.dtype != object
        )
        return np.asarray(value, object) if is_text else value
    if value is None:
        raise ValueError("an optional value is empty")
    return np.asarray(value).astype(tensor.dtype, copy=False)


class _Body:
    """A nested graph, as a function from its inputs to its outputs."""

    def __init__(self, graph: Subgraph, max_turns: int) -> None:
        self.graph = graph
        self._nodes = [executable(node, max_turns) for node in graph.nodes]

    def __call__(self, inputs: Sequence[Any], values: Values) -> list[Any]:
        values.update(zip((tensor.name for tensor in self.graph.inputs), inputs, strict=True))
        for execute in self._nodes:
            execute(values)
        return [values[tensor.name] for tensor in self.graph.outputs]

    def stacked(
        self, turns: Sequence[Sequence[Any]], skip: int, first: Sequence[Any], values: Values
    ) -> list[Any]:
        """What each turn gave for the outputs after `skip`, along a new first axis.

        If there were no turns, the shapes are those of a turn with the inputs `first`.
        """
        if turns:
            return [np.stack(column) for column in zip(*turns, strict=True)]
        outputs = self.graph.outputs[skip:]
        tried = {} if all(t.sized for t in outputs) else self._try(first, dict(values))
        shapes = [np.shape(tried[t.name]) if t.name in tried else _least(t) for t in outputs]
        return [_blank((0, *shape), t.dtype) for shape, t in zip(shapes, outputs, strict=True)]

    def _try(self, inputs: Sequence[Any], values: Values) -> Values:
        """A turn that was never meant to run, so a node may well fail, as on an empty list."""
        values.update(zip((tensor.name for tensor in self.graph.inputs), inputs, strict=True))
        for node in self.graph.nodes:
            try:
                executable(node, _TRIAL_TURNS)(values)
            except MoorageError:
                with suppress(Exception):
                    values.update(_placeholders(node, values))
        return values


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
        first = [np.zeros(turn.dims, np.int64), np.ones(flag.dims, bool), *carried]
        # The standard ignores the body's condition if the node has none. onnxruntime obeys it, and
        # that is how ONNX Script writes `break`.
        while going.item() and (trips is None or len(turns) < trips.item()):
            self._check_turn(len(turns))
            counters = np.full(turn.dims, len(turns), np.int64), going.reshape(flag.dims)
            going, *results = body([*counters, *carried], values)
            turns.append(results[len(carried) :])
            carried = results[: len(carried)]
        return [*carried, *body.stacked(turns, 1 + len(carried), first, values)]

    def _check_turn(self, turn: int) -> None:
        if turn >= self._max_turns:
            raise InputError(
                f"{self._node} has not ended after {turn} turns. "
                "If it needs more, raise the option 'max_turns' of backend 'reference'."
            )

    def _scan(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        body, attributes = self._bodies["body"], dict(self._node.attributes)
        attributes.setdefault("scan_input_directions", attributes.get("directions"))  # opset 8
        split = len(inputs) - attributes["num_scan_inputs"]
        carried, turns = inputs[:split], []
        scanned = [
            np.moveaxis(array, axis, 0)[::step]
            for array, axis, step in _with_axes_and_steps(inputs[split:], attributes, "scan_input")
        ]
        for slices in zip(*scanned, strict=True):
            results = body([*carried, *map(np.asarray, slices)], values)
            carried = results[:split]
            turns.append(results[split:])
        first = [*carried, *(_blank(array.shape[1:], array.dtype) for array in scanned)]
        stacks = _with_axes_and_steps(
            body.stacked(turns, split, first, values), attributes, "scan_output"
        )
        return [*carried, *(np.moveaxis(array[::step], 0, axis) for array, axis, step in stacks)]

    def _batched_scan(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        """In opset 8, every input and output has a batch axis in front."""
        lengths, *batched = inputs
        split = len(batched) - self._node.attributes["num_scan_inputs"]
        batch, longest = batched[split].shape[:2]
        if not batch:
            one = [_padded(array, 1) for array in batched]
            return [array[:0] for array in self._batched_scan([None, *one], values)]
        rows = []
        for index, length in enumerate([longest] * batch if lengths is None else lengths):
            row = [np.asarray(array[index]) for array in batched]
            results = self._scan([*row[:split], *(array[:length] for array in row[split:])], values)
            rows.append([*results[:split], *(_padded(array, longest) for array in results[split:])])
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def _map(self, inputs: list[Any], values: Values) -> Sequence[Any]:
        body = self._bodies["body"]
        columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
        rows = [body(row, values) for row in zip(*columns, strict=True)]
        return [[row[position] for row in rows] for position in range(len(body.graph.outputs))]


def _with_axes_and_steps(
    arrays: Sequence[Any], attributes: Mapping[str, Any], side: str
) -> list[tuple[Any, int, int]]:
    """Each array of a Scan, with its axis and its step along that."""
    axes = attributes.get(f"{side}_axes") or [0] * len(arrays)
    backwards = attributes.get(f"{side}_directions") or [0] * len(arrays)
    return list(zip(arrays, axes, (-1 if back else 1 for back in backwards), strict=True))


def _padded(array: Any, length: int) -> Any:
    return np.concatenate([array, _blank((length - len(array), *array.shape[1:]), array.dtype)])


def _blank(shape: Sequence[int], dtype: np.dtype[Any] | None) -> Any:
    is_text = dtype is None or dtype.kind == "O"
    return np.full(shape, "", object) if is_text else np.zeros(shape, dtype)


def _placeholders(node: Node, values: Values) -> Values:
    """Outputs for a node that failed: of the shapes that onnx infers, with 0 for an open size."""
    given = {t.name: np.asarray(values[t.name]) for t in node.reads if t.dtype is not None}
    fed = {name: Tensor(name, array.dtype, array.shape) for name, array in given.items()}
    small = {name: Tensor.of(name, array) for name, array in given.items() if array.size <= 64}
    inputs = tuple(tensor for name, tensor in fed.items() if name not in small)
    model = Subgraph((node.with_tensors(fed | small),), inputs, ()).to_onnx()
    import onnx  # not for every runtime

    found = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in found}
    return {t.name: _blank(shapes.get(t.name) or _least(t), t.dtype) for t in node.writes}


def _least(tensor: Tensor) -> list[int]:
    return [dim if isinstance(dim, int) else 0 for dim in tensor.shape or ()]
