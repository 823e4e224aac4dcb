"""A model with its inputs, and what an oracle makes of them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from moorage.errors import ModelError, UnsupportedError
from moorage.formats.load import load
from moorage.graph.meaning import evaluate, undefined
from moorage.graph.values import Array, Subgraph
from moorage.testing._verdict import ConformanceError, expect

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-6}
"""By the bytes of a float: the error allowed, as a share of the largest expected value."""


@dataclass(frozen=True, eq=False)
class Case:
    """A model to check a backend on, with its inputs and its oracle."""

    name: str
    model: onnx.ModelProto
    inputs: Mapping[str, Array]
    published: tuple[Array, ...] | None = None
    """The outputs that ONNX gives with its own cases."""
    oracle: Literal["onnx.reference", "formulas", "NumPy"] = "onnx.reference"
    """The formulas are the operators' own, on NumPy. A node that has none goes to the first.

    With "NumPy", `published` was worked out for these very inputs.
    """
    each: bool = False
    """Whether each float is held to its own size, and not to the largest in its output."""

    @cached_property
    def expected(self) -> dict[str, Array]:
        if self.oracle == "NumPy" and self.published is not None:
            names = (output.name for output in self.model.graph.output)
            return dict(zip(names, self.published, strict=True))
        if self.oracle == "formulas" and self.graph and not any(map(undefined, self.graph.nodes)):
            return _evaluated(self.graph, self.inputs)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            feeds: dict[str, Any] = {name: array.copy() for name, array in self.inputs.items()}
            results = ReferenceEvaluator(self.model).run(None, feeds)
        pairs = zip(self.model.graph.output, results, strict=True)
        return {output.name: np.asarray(result) for output, result in pairs}

    @cached_property
    def graph(self) -> Subgraph | None:
        """The model as a backend gets it; None if the loader refuses it or leaves nothing to do."""
        try:
            graph = load(self.model)
        except (ModelError, UnsupportedError):
            return None
        return graph if graph.nodes else None

    @cached_property
    def undisputed(self) -> bool:
        """Whether the reference evaluator runs it, and agrees with the published outputs."""
        try:
            if self.published is not None:
                self.verify(dict(zip(self.expected, self.published, strict=True)))
        except Exception:  # the evaluator raises whatever NumPy does
            return False
        return True

    @cached_property
    def with_weights(self) -> Case:
        """The same case, with every input but the first stored in the model."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        first, *others = self.inputs
        del model.graph.input[1:]
        model.graph.initializer.extend(numpy_helper.from_array(self.inputs[n], n) for n in others)
        inputs = {first: self.inputs[first]}
        return replace(self, name=f"{self.name} (constant operands)", model=model, inputs=inputs)

    @property
    def setting(self) -> str:
        """For a failure's message: the attributes of a case of one node."""
        first, *others = self.model.graph.node
        plain = [
            each for each in first.attribute if not each.HasField("g") and not each.HasField("t")
        ]
        values = (onnx.helper.get_attribute_value(each) for each in plain)
        texts = (value.decode() if isinstance(value, bytes) else value for value in values)
        listed = ", ".join(f"{each.name}={text}" for each, text in zip(plain, texts, strict=True))
        return f" The node is {first.op_type} with {listed:.300}." if listed and not others else ""

    def shuffled(self, seed: int) -> Case:
        """The same model on other inputs. Shuffling keeps values in the operator's domain."""
        if self.oracle == "NumPy":
            return self
        random = np.random.default_rng(seed)
        inputs = {
            name: random.permuted(array) if array.dtype.kind == "f" and array.ndim else array
            for name, array in self.inputs.items()
        }
        return replace(self, inputs=inputs, published=None)

    def verify(self, outputs: Mapping[str, Array]) -> None:
        faults = []
        oracle = "its operator's formulas" if self.oracle == "formulas" else self.oracle
        for name, expected in self.expected.items():
            try:
                compare(f"output {name!r}", np.asarray(outputs[name]), expected, oracle, self.each)
            except ConformanceError as error:
                faults.append(f"{error}{self._operands(name, error)}")
        expect(not faults, "\n".join(faults))

    def _operands(self, output: str, error: ConformanceError) -> str:
        """For a function of inputs, element by element: their values where it went wrong."""
        if not self.each or not isinstance(error, _Differs):
            return ""
        producers = {node.output[0]: node for node in self.model.graph.node}
        node = producers[output.removeprefix("masked_")]
        arrays = [self.inputs[name] for name in node.input if name in self.inputs]
        place = error.place[:1] if node.op_type.startswith("Reduce") else error.place
        return f" It is {node.op_type} of {' and '.join(str(array[place]) for array in arrays)}."


def _evaluated(graph: Subgraph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    values = {tensor.name: tensor.value() for tensor in graph.constants} | dict(inputs)
    for node in graph.nodes:
        results = evaluate(
            node, [values[tensor.name] if tensor else None for tensor in node.inputs]
        )
        pairs = zip(node.outputs, results, strict=False)
        values |= {tensor.name: np.array(result) for tensor, result in pairs if tensor}
    return {tensor.name: values[tensor.name] for tensor in graph.outputs}


class _Differs(ConformanceError):
    """A result that is not the oracle's."""

    place: tuple[int, ...]


def compare(what: str, actual: Array, expected: Array, oracle: str, each: bool = False) -> None:
    kinds = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
    expect(kinds[0] == kinds[1], f"{what} is {kinds[0]}, and should be {kinds[1]}.")
    if expected.dtype.kind == "b":  # NumPy would take any byte but 0 as true
        actual, expected = actual.view(np.uint8), expected.astype(np.uint8)
    wrong = _differences(actual, expected, each)
    if not wrong.any():
        return
    place = tuple(int(index) for index in np.argwhere(wrong)[0])
    error = _Differs(
        f"{what} differs from {oracle} in {wrong.sum()} of {wrong.size} elements: "
        f"at {list(place)} it is {actual[place]!s}, and should be {expected[place]!s}."
    )
    error.place = place
    raise error


def _differences(actual: Array, expected: Array, each: bool) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        wide, truth = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(truth[np.isfinite(truth)]).max(initial=1e-2)
        share = _TOLERANCES[expected.itemsize]
        relative, absolute = (share, share / 10) if each else (0, share * largest)
        return np.asarray(~np.isclose(wide, truth, relative, absolute, equal_nan=True))
