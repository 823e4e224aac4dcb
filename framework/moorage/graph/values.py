"""The frozen values that a model is made of. Plugins see these, never a parser's types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from moorage.errors import StateError
from moorage.symbolic import SymInt

if TYPE_CHECKING:
    import onnx

    from moorage.graph.definitions import Definition

Array: TypeAlias = NDArray[Any]
Dim: TypeAlias = int | str | None
"""A size, the name of a symbolic size, or nothing known."""
Label: TypeAlias = str | int

PRIVATE_DOMAIN = "moorage"
"""The domain of the operators that Moorage adds: camera frames, gradients and optimisers."""
LOWERED_DOMAIN = "moorage.lowered"
"""The domain of the operators that only `compilation.lowering` writes."""


class Data:
    """A constant's value, read when it is asked for, so that a load holds one weight at a time."""

    __slots__ = ("_read", "origin")

    def __init__(self, read: Callable[[], Array], origin: Node | None = None) -> None:
        self._read: Callable[[], Array] | None = read
        self.origin = origin

    @property
    def symbolic(self) -> bool:
        """Whether it is computed from open sizes. Its array then holds objects."""
        return False

    @classmethod
    def of(cls, array: Array, origin: Node | None = None) -> Data:
        return cls(lambda: array, origin)

    def read(self) -> Array:
        if self._read is None:
            raise StateError("This weight was dropped after the load. Read weights in `prepare`.")
        return self._read()

    def keep(self) -> None:
        """Read the value for the last time, and let go of where it came from."""
        array = np.array(self.read())
        self._read = lambda: array

    def drop(self) -> None:
        self._read = None


@dataclass(frozen=True, slots=True)
class Tensor:
    """A value in a model. Its name is unique there, nested graphs included."""

    name: str
    dtype: np.dtype[Any] | None
    """None for what is not an array of numbers: a sequence, an optional, a map or strings."""
    shape: tuple[Dim, ...] | None
    """None where even the rank is unknown."""
    data: Data | None = field(default=None, repr=False)
    default: Array | None = field(default=None, repr=False, compare=False)
    """For a network's input that may be left out, the value that it then has."""
    labels: tuple[Label, ...] | None = field(default=None, repr=False, compare=False)
    """For a classifier's output: what its integers stand for, or what its columns of floats do."""
    scale: float | None = field(default=None, repr=False, compare=False)
    """For a quantised input or output: `q` stands for `(q - zero_point) * scale`."""
    zero_point: int | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, name: str, array: Array) -> Tensor:
        """A constant with this value."""
        return cls(name, array.dtype, array.shape, Data.of(array))

    @property
    def constant(self) -> bool:
        return self.data is not None

    @property
    def origin(self) -> Node | None:
        """For a constant that the load computed from others, the node that computes it.

        Quantised weights have a DequantizeLinear here, whose inputs are as the file stores them.
        """
        return self.data.origin if self.data else None

    @property
    def sized(self) -> bool:
        """Whether the dtype and every dimension are known, as a number or as a `SymInt`."""
        if self.dtype is None or self.shape is None:
            return False
        return all(type(dim) in (int, SymInt) for dim in self.shape)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a sized tensor."""
        return cast("tuple[int, ...]", self.shape)

    @property
    def nbytes(self) -> int:
        """The dense size of a sized tensor."""
        return math.prod(self.dims) * cast("np.dtype[Any]", self.dtype).itemsize

    def value(self) -> Array:
        """A constant's value. A large one is read afresh each time; do not write to it."""
        if self.data is None:
            raise StateError(f"Tensor {self.name!r} is not a constant.")
        return self.data.read()


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One operator. An optional input or output that is left out is None."""

    name: str
    """Unique in the model; made up where the file has none."""
    op: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, strings, arrays, subgraphs and tuples of them, with ONNX's defaults filled in."""
    opset: int = 1
    """The version of `domain` that the model imports."""
    domain: str = ""
    captures: tuple[Tensor, ...] = ()
    """What the graphs among the attributes read from around them."""
    definition: Definition | None = field(default=None, repr=False)
    """Set where a plugin or a function gives the operator its meaning."""

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def reads(self) -> Iterator[Tensor]:
        yield from filter(None, self.inputs)
        yield from self.captures

    @property
    def writes(self) -> Iterator[Tensor]:
        return filter(None, self.outputs)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Node:
        """The same node, with each tensor replaced by its namesake in `tensors`, if any."""
        return replace(
            self,
            inputs=tuple(old and tensors.get(old.name, old) for old in self.inputs),
            outputs=tuple(old and tensors.get(old.name, old) for old in self.outputs),
            captures=tuple(tensors.get(old.name, old) for old in self.captures),
        )


@dataclass(frozen=True, slots=True, eq=False)
class Subgraph:
    """Nodes in an order in which they can run: a whole model, a branch or one backend's share."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    """What arrives at run time. Constants are found on the nodes that read them."""
    outputs: tuple[Tensor, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    """For a whole model, its file's own properties."""

    @property
    def constants(self) -> tuple[Tensor, ...]:
        read = (tensor for node in self.nodes for tensor in node.reads)
        return tuple({t.name: t for t in (*read, *self.outputs) if t.constant}.values())

    def to_onnx(self) -> onnx.ModelProto:
        """A model of these nodes alone, with its weights inside."""
        # The one call upwards: plugins reach the writer through this public method.
        model: onnx.ModelProto = import_module("moorage.formats.export").to_onnx(self)
        return model
