"""A model with its inputs, and what `onnx.reference` makes of them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from moorage.errors import ModelError, UnsupportedError
from moorage.formats.load import load
from moorage.graph.values import Array, Subgraph
from moorage.testing._verdict import ConformanceError, expect

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-6}
"""By the bytes of a float: the error allowed, as a share of the largest expected value."""


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: Mapping[str, Array]
    published: tuple[Array, ...] | None = None
    """The outputs that ONNX gives with its own cases."""

    @cached_property
    def expected(self) -> dict[str, Array]:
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

    def shuffled(self, seed: int) -> Case:
        """The same model on other inputs. Shuffling keeps values in the operator's domain."""
        random = np.random.default_rng(seed)
        inputs = {
            name: random.permuted(array) if array.dtype.kind == "f" and array.ndim else array
            for name, array in self.inputs.items()
        }
        return replace(self, inputs=inputs, published=None)

    def verify(self, outputs: Mapping[str, Array]) -> None:
        for name, expected in self.expected.items():
            compare(f"output {name!r}", np.asarray(outputs[name]), expected, "onnx.reference")


def compare(what: str, actual: Array, expected: Array, oracle: str) -> None:
    kinds = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
    expect(kinds[0] == kinds[1], f"{what} is {kinds[0]}, and should be {kinds[1]}.")
    wrong = _differences(actual, expected)
    if not wrong.any():
        return
    place = tuple(int(index) for index in np.argwhere(wrong)[0])
    raise ConformanceError(
        f"{what} differs from {oracle} in {wrong.sum()} of {wrong.size} elements: "
        f"at {list(place)} it is {actual[place]!s}, and should be {expected[place]!s}."
    )


def _differences(actual: Array, expected: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(actual != expected)
    with np.errstate(all="ignore"):
        wide, truth = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(truth[np.isfinite(truth)]).max(initial=1e-3)
        allowed = _TOLERANCES[expected.itemsize] * largest
        return np.asarray(~np.isclose(wide, truth, rtol=0, atol=allowed, equal_nan=True))
