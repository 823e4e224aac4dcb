"""What is known about an operator before any shape is, and the decorator that records it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from moorage.graph.operators.builder import MAX_FORMULA_RANK, Builder
from moorage.graph.operators.terms import DType, Term
from moorage.graph.values import Node

DTYPES: Mapping[int, DType] = {
    code: np.dtype(name)
    for code, name in {
        1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
        9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    }.items()
}  # fmt: skip
"""The dtypes that formulas have, by their numbers in ONNX."""

_CLASSES = {
    letter: frozenset(dtype for dtype in DTYPES.values() if dtype.kind in kinds)
    for letter, kinds in {"T": "biuf", "N": "iuf", "F": "f", "I": "iu", "B": "b", "X": "i"}.items()
}

Define: TypeAlias = Callable[[Builder], None]


@dataclass(frozen=True, slots=True)
class Parameter:
    """One input of a built-in operator, as its definition's signature describes it."""

    variable: str
    static: bool
    optional: bool
    repeats: bool


@dataclass(frozen=True)
class BuiltIn:
    """An operator that Moorage defines itself, in every opset."""

    name: str
    signature: str
    """A word for each input: T for any dtype, N number, F float, I integer, B bool, X index.

    Inputs with equal words share a dtype, indices aside; a digit tells words apart. Then `!`
    marks a static input, `?` an optional one, and `*` one that repeats.
    """
    define: Define
    outputs: int | None = 1
    """The most that a node may have. None is any number."""
    domain: str = ""
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """For the attributes of which only some values are defined, those values."""
    refusal: Callable[[Node], str | None] | None = None
    view: bool = False
    pointwise: Callable[..., Term] | None = None
    """From a builder and a term for each input to the result, in the output's dtype."""

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        words = re.findall(r"(\w+)(\S*)", self.signature)
        return tuple(Parameter(name, "!" in mark, "?" in mark, "*" in mark) for name, mark in words)

    @cached_property
    def static(self) -> tuple[int, ...]:
        return tuple(place for place, parameter in enumerate(self.parameters) if parameter.static)

    def undefined(self, node: Node) -> str | None:
        reason = self._arity(node) or self._dtypes(node) or self._attributes(node)
        return reason or (self.refusal(node) if self.refusal else None)

    def _arity(self, node: Node) -> str | None:
        for position, parameter in enumerate(self.parameters):
            if not parameter.optional and node.input(position) is None:
                return f"{self.name} needs input {position}"
        extra = node.inputs[len(self.parameters) :]
        if extra and not (self.parameters and self.parameters[-1].repeats and all(extra)):
            return f"{self.name} is not defined with {len(node.inputs)} inputs"
        if not any(node.outputs) or (self.outputs and any(node.outputs[self.outputs :])):
            return f"{self.name} is not defined with {len(list(node.writes))} outputs"
        return None

    def _dtypes(self, node: Node) -> str | None:
        bound: dict[str, DType] = {}
        for position, tensor in enumerate(node.inputs):
            if tensor is None:
                continue
            variable = self.parameters[min(position, len(self.parameters) - 1)].variable
            dtype = tensor.dtype
            if dtype is None or dtype not in _CLASSES[variable[0]]:
                kind = "anything but a tensor of numbers" if dtype is None else dtype
                return f"{self.name} is not defined for {kind} as input {position}"
            if variable != "X" and bound.setdefault(variable, dtype) != dtype:
                return f"{self.name} is not defined for a mix of {bound[variable]} and {dtype}"
            if len(tensor.shape or ()) > MAX_FORMULA_RANK:
                return f"{self.name} is not defined for more than {MAX_FORMULA_RANK} dimensions"
        return None

    def _attributes(self, node: Node) -> str | None:
        for name, values in self.choices.items():
            value = node.attributes.get(name)
            if value is not None and not (isinstance(value, int | str) and value in values):
                return f"{self.name} is not defined for {name}={value!r}"
        return None


def operator(name: str, signature: str, **details: Any) -> Callable[[Define], BuiltIn]:
    """Make a function the definition of an operator. `details` are the fields of `BuiltIn`."""
    return lambda define: BuiltIn(name, signature, define, **details)
