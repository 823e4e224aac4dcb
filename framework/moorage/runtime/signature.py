"""A network's inputs and outputs, and the check of what a caller gives for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from moorage.errors import InputError, UnsupportedError, unknown
from moorage.graph.values import Array, Subgraph, Tensor
from moorage.memory import TensorHandle
from moorage.runtime.arguments import items_of
from moorage.runtime.tensors import as_array

Shapes: TypeAlias = Mapping[str, Sequence[int | range | tuple[int, int] | None]]
Ranges: TypeAlias = dict[str, tuple[range | None, ...]]


def parse_shapes(shapes: Shapes) -> Ranges:
    """Each dimension as the sizes that it may take; None where it stays open."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"`shapes` is a dict from input names to shapes, not {shapes!r}.")
    return {name: _ranges(name, shape) for name, shape in shapes.items()}


def fixed(ranges: Ranges) -> dict[str, tuple[int | None, ...]]:
    return {
        name: tuple(sizes[0] if sizes and sizes[0] == sizes[-1] else None for sizes in shape)
        for name, shape in ranges.items()
    }


def _ranges(name: str, shape: Any) -> tuple[range | None, ...]:
    if (dims := items_of(shape)) is None:
        raise InputError(f"The shape of {name!r} must be a tuple, not {shape!r}.")
    return tuple(_sizes(name, dim) for dim in dims)


def _sizes(name: str, dim: Any) -> range | None:
    match dim:
        case None:
            return None
        case Integral() if int(dim) >= 0:
            return range(int(dim), int(dim) + 1)
        case range() if dim and dim.step > 0 and dim.start >= 0:
            return dim
        case (Integral() as least, Integral() as most) if 0 <= int(least) <= int(most):
            return range(int(least), int(most) + 1)
    raise InputError(
        f"A dimension of {name!r} is a size, a pair (least, most), a range or None, not {dim!r}."
    )


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ranges: Ranges
    frames: frozenset[str]
    """Inputs that are a camera's raw bytes, and so take any buffer that is large enough."""

    @classmethod
    def of(cls, graph: Subgraph, ranges: Ranges, frames: Iterable[str]) -> Signature:
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor.dtype is None:
                makers = (f", from {node}," for node in graph.nodes if tensor in node.outputs)
                raise UnsupportedError(
                    f"{tensor.name!r}{next(makers, '')} is not known to be an array of numbers. "
                    "Sequences, optionals, maps and strings cannot be a model's inputs or outputs, "
                    "and the file must state the output types of an operator that ONNX lacks."
                )
        inputs, outputs = ({t.name: t for t in ends} for ends in (graph.inputs, graph.outputs))
        raw = frozenset(frames)
        return cls(inputs, outputs, {k: v for k, v in ranges.items() if k not in raw}, raw)

    def corners(self) -> list[dict[str, Tensor]]:
        """The smallest and the largest inputs, if every dimension has a bound."""
        corners = [{n: self._corner(t, end) for n, t in self.inputs.items()} for end in (0, -1)]
        if not all(tensor.sized for tensor in corners[0].values()):
            return []
        return corners[1:] if corners[0] == corners[1] else corners

    def check_names(self, given: Mapping[str, Any]) -> None:
        if type(given) is not dict and not isinstance(given, Mapping):
            example = next(iter(self.inputs), "name")
            raise InputError(f"Inputs go in a dict by name, such as {{{example!r}: array}}.")
        if given.keys() == self.inputs.keys():
            return
        for name in given:
            if name not in self.inputs:
                raise unknown("input", name, self.inputs)
        missing = ", ".join(repr(name) for name in self.inputs if name not in given)
        raise InputError(f"No value was given for input {missing}.")

    def array(self, name: str, value: Any) -> Array:
        """A caller's value for an input, as an array and without a copy where it is one."""
        if name not in self.frames:
            return as_array(value, f"Input {name!r}", self.inputs[name].dtype)
        array = as_array(value, f"Frame {name!r}", None)
        self._check_frame(name, array)
        return array.reshape(-1)[: self.inputs[name].nbytes]

    def sized(self, name: str, value: Array | TensorHandle) -> Tensor:
        """The input, with the shape of this value."""
        declared = self.inputs[name]
        if name in self.frames:
            self._check_frame(name, value)
            return declared
        check_dtype("Input", declared, value)
        if value.shape == declared.shape:
            return declared
        if not self._fits(declared, value.shape):
            raise InputError(
                f"Input {name!r} has the shape {list(value.shape)}, "
                f"but the network takes {self._wanted(declared)}."
            )
        return Tensor(name, declared.dtype, value.shape)

    def _check_frame(self, name: str, value: Array | TensorHandle) -> None:
        if value.dtype != np.uint8:
            raise InputError(f"Frame {name!r} is raw bytes (uint8), not {value.dtype}.")
        if value.nbytes < (needed := self.inputs[name].nbytes):
            raise InputError(f"Frame {name!r} has {value.nbytes} bytes; its layout needs {needed}.")

    def _allowed(self, tensor: Tensor) -> list[Any]:
        ranges = self.ranges.get(tensor.name) or (None,) * len(tensor.dims)
        pairs = zip(tensor.dims, ranges, strict=True)
        return [dim if type(dim) is int else sizes or dim for dim, sizes in pairs]

    def _fits(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        if tensor.shape is None:
            return True
        return len(shape) == len(tensor.shape) and all(
            size in dim if isinstance(dim, range) else size == dim or type(dim) is not int
            for size, dim in zip(shape, self._allowed(tensor), strict=True)
        )

    def _wanted(self, tensor: Tensor) -> str:
        def spelled(dim: Any) -> str:
            if not isinstance(dim, range):
                return "?" if dim is None else str(dim)
            return f"{dim[0]} to {dim[-1]}" + (f" by {dim.step}" if dim.step > 1 else "")

        return f"[{', '.join(map(spelled, self._allowed(tensor)))}]"

    def _corner(self, tensor: Tensor, end: int) -> Tensor:
        if tensor.shape is None:
            return tensor
        dims = (dim[end] if isinstance(dim, range) else dim for dim in self._allowed(tensor))
        return replace(tensor, shape=tuple(dims))


def check_dtype(role: str, declared: Tensor, value: Array | TensorHandle) -> None:
    if value.dtype != declared.dtype and value.dtype.newbyteorder("=") != declared.dtype:
        raise InputError(
            f"{role} {declared.name!r} is {value.dtype}, but the model has {declared.dtype} there. "
            f"Convert it with .astype('{declared.dtype}')."
        )
