"""A network's inputs and outputs, and the check of what a caller gives for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from moorage._arguments import items_of
from moorage.errors import InputError, UnsupportedError, unknown
from moorage.graph.values import Array, Subgraph, Tensor
from moorage.memory import TensorHandle
from moorage.memory._tensors import as_array

Sizes: TypeAlias = int | range | tuple[int, int] | None
Shapes: TypeAlias = Mapping[str, Sequence[Sizes]]
Dims: TypeAlias = Mapping[str, Sizes]
Ranges: TypeAlias = dict[str, tuple[range | None, ...]]
"""For each axis of some inputs, the sizes that it may have; None where it may have any."""

LARGEST_SIZE = 2**63 - 1


def parse_shapes(shapes: Shapes) -> Ranges:
    if not isinstance(shapes, Mapping):
        raise InputError(f"`shapes` is a dict from input names to shapes, not {shapes!r}.")
    return {name: _ranges(name, shape) for name, shape in shapes.items()}


def parse_dims(dims: Dims) -> dict[str, range | None]:
    if not isinstance(dims, Mapping):
        raise InputError(f"`dims` is a dict from the names of open sizes to sizes, not {dims!r}.")
    return {name: _sizes(f"The size {name!r}", sizes) for name, sizes in dims.items()}


def only_size(sizes: range | None) -> int | None:
    return sizes[0] if sizes and sizes[0] == sizes[-1] else None


def _ranges(name: str, shape: Any) -> tuple[range | None, ...]:
    if (dims := items_of(shape)) is None:
        raise InputError(f"The shape of {name!r} must be a tuple, not {shape!r}.")
    return tuple(_sizes(f"A dimension of {name!r}", dim) for dim in dims)


def _sizes(what: str, dim: Any) -> range | None:
    match dim:
        case None:
            return None
        case Integral() if int(dim) >= 0:
            return range(int(dim), int(dim) + 1)
        case range() if dim and dim.step > 0 and dim.start >= 0:
            return dim
        case (Integral() as least, Integral() as most) if 0 <= int(least) <= int(most):
            return range(int(least), int(most) + 1)
    raise InputError(f"{what} is a size, a pair (least, most), a range or None, not {dim!r}.")


@dataclass(frozen=True)
class Signature:
    """The tensors at a network's two ends, and the sizes that its load allowed."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ranges: Ranges
    frames: frozenset[str]
    """Inputs that are a camera's raw bytes, and so take any buffer that is large enough."""
    planes: Mapping[str, tuple[str, ...]]
    """For each frame whose planes are separate, the inputs that take them."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The file's own properties."""

    @classmethod
    def of(
        cls,
        graph: Subgraph,
        shapes: Ranges | None = None,
        dims: Mapping[str, range | None] | None = None,
        frames: Mapping[str, tuple[str, ...]] | None = None,
    ) -> Signature:
        """Where both `shapes` and `dims` speak of an axis, `shapes` holds.

        `frames` has, for each frame, the inputs that take its buffers.
        """
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor.dtype is None:
                producers = (f", from {node}," for node in graph.nodes if tensor in node.outputs)
                raise UnsupportedError(
                    f"{tensor.name!r}{next(producers, '')} is not known to be an array of numbers. "
                    "Sequences, optionals, maps and strings cannot be a model's inputs or outputs, "
                    "but for a classifier's labels and its ZipMap. The file must state the output "
                    "types of an operator that only a backend knows."
                )
        inputs, outputs = ({t.name: t for t in ends} for ends in (graph.inputs, graph.outputs))
        raw, ranges = frozenset(chain(*(frames or {}).values())), {}
        planes = {name: buffers for name, buffers in (frames or {}).items() if len(buffers) > 1}
        for name, tensor in inputs.items():
            if tensor.shape is not None and name not in raw:
                given = (shapes or {}).get(name) or (None,) * len(tensor.shape)
                named = ((dims or {}).get(d) if isinstance(d, str) else None for d in tensor.shape)
                ranges[name] = tuple(a or b for a, b in zip(given, named, strict=True))
        return cls(inputs, outputs, ranges, raw, planes, graph.metadata)

    def without(self, names: Collection[str]) -> Signature:
        """What is left for a caller to pass and to get, if a state holds these."""
        inputs, outputs = (
            {name: tensor for name, tensor in ends.items() if name not in names}
            for ends in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def open_axes(self) -> list[tuple[str | None, range]] | None:
        """The name and the sizes of each axis that is not fixed; None if one has no bound."""
        axes = []
        for tensor in self.inputs.values():
            if tensor.shape is None:
                return None
            for dim, allowed in zip(tensor.shape, self._allowed(tensor), strict=True):
                if isinstance(allowed, range) and allowed[-1] < LARGEST_SIZE:
                    axes.append((dim if isinstance(dim, str) else None, allowed))
                elif type(dim) is not int:
                    return None
        return axes

    def bounded(self, sizes: range) -> Signature:
        """The same, but that each axis with no bound has these sizes."""

        def bound(given: range | None) -> range:
            if given is None:
                return sizes
            return given if given[-1] < LARGEST_SIZE else given[: len(sizes)]

        ranges: Ranges = {name: tuple(map(bound, axes)) for name, axes in self.ranges.items()}
        return replace(self, ranges=ranges)

    def spread(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A caller's inputs, with each of a frame's separate planes under its own name."""
        if not self.planes or not isinstance(given, Mapping):
            return given
        from moorage.graph.frames import spread_planes

        return spread_planes(given, self.planes)

    @cached_property
    def labelled(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.outputs.values() if tensor.labels is not None)

    def completed(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A value for each input: the caller's, or else its default."""
        if type(given) is not dict and not isinstance(given, Mapping):
            example = next(iter(self.inputs), "name")
            raise InputError(f"Inputs go in a dict by name, such as {{{example!r}: array}}.")
        if given.keys() == self.inputs.keys():
            return given
        for name in given:
            if name not in self.inputs:
                raise unknown("input", name, self.inputs)
        left = {name: tensor.default for name, tensor in self.inputs.items() if name not in given}
        if missing := ", ".join(repr(name) for name, value in left.items() if value is None):
            raise InputError(f"No value was given for input {missing}.")
        return {**given, **left}

    def chosen(self, outputs: Sequence[str]) -> tuple[str, ...]:
        """The names of the outputs that a caller asks for."""
        names = items_of(outputs)
        if names is None:
            raise InputError(f"`outputs` is a list of outputs' names, not {outputs!r:.60}.")
        for name in names:
            if not isinstance(name, str) or name not in self.outputs:
                raise unknown("output", name, self.outputs)
        return tuple(names)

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
        if len(shape) != len(tensor.shape):
            return False
        return all(shape[axis] in sizes for axis, sizes in self._limits[tensor.name])

    @cached_property
    def _limits(self) -> dict[str, list[tuple[int, Any]]]:
        """For each input, the axes that cannot have any size, with those that they can have."""
        return {
            name: [
                (axis, (dim,) if type(dim) is int else dim)
                for axis, dim in enumerate(self._allowed(tensor))
                if isinstance(dim, int | range)
            ]
            for name, tensor in self.inputs.items()
            if tensor.shape is not None
        }

    def _wanted(self, tensor: Tensor) -> str:
        def spelled(dim: Any) -> str:
            if not isinstance(dim, range):
                return "?" if dim is None else str(dim)
            return f"{dim[0]} to {dim[-1]}" + (f" by {dim.step}" if dim.step > 1 else "")

        return f"[{', '.join(map(spelled, self._allowed(tensor)))}]"


def with_labels(output: Tensor, array: Array) -> Any:
    """A classifier's output as the model states it: strings, or a dict of scores for each row."""
    labels = output.labels or ()
    if array.dtype.kind == "i":
        return np.array(labels, object)[array.ravel()].reshape(array.shape)
    if array.shape[-1:] != (len(labels),) or array.ndim > 2:
        raise InputError(
            f"Output {output.name!r} has {len(labels)} labels, "
            f"but scores of the shape {list(array.shape)}."
        )
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(array).tolist()]


def check_dtype(role: str, declared: Tensor, value: Array | TensorHandle) -> None:
    if value.dtype != declared.dtype and value.dtype.newbyteorder("=") != declared.dtype:
        raise InputError(
            f"{role} {declared.name!r} is {value.dtype}, but the model has {declared.dtype} there. "
            f"Convert it with .astype('{declared.dtype}')."
        )
