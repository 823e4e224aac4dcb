"""Operators that Moorage does not define itself: what a plugin says of one, and what a node keeps.

Every runtime imports this module, so it needs neither onnx nor the framework's own operators.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from moorage.errors import MoorageError, PluginError
from moorage.graph.values import PRIVATE_DOMAIN, Array, Node, Subgraph

if TYPE_CHECKING:
    import onnx

    from moorage.graph.operators.definition import BuiltIn

_MEANINGS = ("expand", "elementwise", "formulas", "numpy")


@dataclass(frozen=True)
class Case:
    """Inputs for an operator, and the outputs that it must give. `moorage check` runs it."""

    inputs: Sequence[Array | None]
    outputs: Sequence[Array | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator that a plugin adds, with exactly one of four functions as its meaning.

    Each function takes a node's inputs by position, with None for one that is left out, and its
    attributes by keyword. So the signature says which nodes fit, and gives the defaults.
    """

    domain: str
    name: str
    _: KW_ONLY
    expand: Callable[..., Any] | None = None
    """As other operators: from an `Expansion` and tensors, to the outputs."""
    elementwise: Callable[..., Any] | None = None
    """As a formula for one element: from `Formulas` and the inputs' elements, to the output's."""
    formulas: Callable[..., Any] | None = None
    """From `Formulas` and indexable inputs, to a function of an index for each output."""
    numpy: Callable[..., Any] | None = None
    """On the host: from read-only arrays, to arrays."""
    infer: Callable[..., Any] | None = None
    """For `formulas` and `numpy`: from tensors, to a list of each output's (dtype, shape).

    By default there is one output, like the first input.
    """
    opsets: range | None = None
    """The versions of the domain that this definition is for. By default, all."""
    cases: Callable[[], Iterable[Case]] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.domain, str) and isinstance(self.name, str) and self.name):
            raise PluginError(f"An operator's domain and name are strings, unlike those of {self}.")
        if self.domain == "ai.onnx":
            object.__setattr__(self, "domain", "")
        if self.domain == PRIVATE_DOMAIN:
            raise PluginError(f"The operator domain {self.domain!r} is reserved. Choose another.")
        if sum(getattr(self, way) is not None for way in _MEANINGS) != 1:
            raise PluginError(f"Operator {self} needs exactly one of {', '.join(_MEANINGS)}.")
        for role in (*_MEANINGS, "infer", "cases"):
            if not (getattr(self, role) is None or callable(getattr(self, role))):
                raise PluginError(f"`{role}` of operator {self} must be a function.")
        if self.infer and (self.expand or self.elementwise):
            raise PluginError(f"Operator {self} takes no `infer`: its meaning gives its shapes.")
        if self.opsets is not None and not (
            isinstance(self.opsets, range) and self.opsets and self.opsets.step == 1
        ):
            raise PluginError(f"`opsets` of operator {self} must be a range, such as range(1, 3).")

    def __str__(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else str(self.name)


@dataclass(frozen=True, eq=False)
class Definition:
    """Where a node's meaning comes from, if not from Moorage. It goes wherever the node goes."""

    operator: Operator | None = None
    plugin: str = ""
    function: onnx.FunctionProto | None = None
    """The model's own function, with the node's attributes filled in."""
    formulas: BuiltIn | None = None
    body: Subgraph | None = None
    """For a node that stays whole, what it stands for. Its inputs are the node's, in order."""
    refusal: str | None = None
    """Why the plugin's operator does not cover this node."""
    sized: bool = False
    """Whether the plugin's `infer` gives every size, once the inputs have theirs."""

    @property
    def on_host(self) -> bool:
        """Whether it is a NumPy function, which `moorage.plugins.evaluate` runs."""
        return bool(self.operator and self.operator.numpy and not self.refusal)

    @contextmanager
    def blamed(self, node: Node) -> Iterator[None]:
        """Turns the plugin's stray exceptions into errors that name it."""
        try:
            yield
        except (MoorageError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"Plugin {self.plugin!r} raised {type(error).__name__} ({error!s:.300}) for {node}."
            ) from error


Definitions: TypeAlias = Mapping[tuple[str, str], Sequence[Definition]]
"""One runtime's operators, by domain and name."""


def covers(operator: Operator, opset: int) -> bool:
    return operator.opsets is None or opset in operator.opsets


def signature_mismatch(operator: Operator, node: Node) -> str | None:
    """Why the node's inputs and attributes do not fit the signature of the operator's meaning."""
    function = next(filter(None, (getattr(operator, way) for way in _MEANINGS)))
    first = () if operator.numpy else (None,)
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return None
    try:
        given = signature.bind(*first, *node.inputs, **node.attributes).arguments
    except TypeError as error:
        return str(error).replace("keyword argument", "attribute").replace("argument", "input")
    for name, parameter in list(signature.parameters.items())[len(first) :]:
        if name in given and given[name] is None and not _is_optional(parameter):
            return f"its input {name!r} is left out"
    return None


def _is_optional(parameter: inspect.Parameter) -> bool:
    """One that comes before a required input can have no default, so its annotation says it."""
    stated = str(parameter.annotation)
    return parameter.default is not parameter.empty or "None" in stated or "Optional" in stated


def as_list(results: Any) -> list[Any]:
    """A plugin may give a lone output without a list around it."""
    return list(results) if isinstance(results, list | tuple) else [results]
