"""One operator of the file, as the function that translates it sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from moorage.errors import ModelError, UnsupportedError
from moorage_tflite_format._file import Array, FileOperator, FileTensor
from moorage_tflite_format._graph import Graph, Operand
from moorage_tflite_format._limits import MAX_RANK
from moorage_tflite_format._tensors import Axes, Held, Tensors, plain

Call: TypeAlias = Callable[[int, Sequence[Held]], list[Held]]
"""Translates a subgraph in place: from its index and its inputs, to its outputs. All are plain."""

NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)


class Layer:
    """An operator to translate.

    Inputs and outputs go by their positions. Values are the names of ONNX tensors.
    """

    def __init__(self, operator: FileOperator, graph: Graph, tensors: Tensors, call: Call) -> None:
        self.operator, self.options = operator, operator.options
        self.graph, self.tensors, self.call = graph, tensors, call

    def __str__(self) -> str:
        makes = (
            f" that makes {self.operator.outputs[0].name!r:.80}" if self.operator.outputs else ""
        )
        return f"The {self.operator.name}{makes}"

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise ModelError(f"{self} is not valid: {what}.")

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self} is not supported: {what}.")

    @property
    def positions(self) -> range:
        self.input(0)
        return range(len(self.operator.inputs))

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def input(self, position: int) -> FileTensor:
        self.require(self.has(position), f"it lacks input {position}")
        tensor = self.operator.inputs[position]
        assert tensor is not None
        return tensor

    def output(self, position: int = 0) -> FileTensor:
        self.require(position < len(self.operator.outputs), f"it lacks output {position}")
        return self.operator.outputs[position]

    def axes(self, position: int = 0) -> Axes:
        """The order in which an input is held."""
        return self.tensors.axes(self.input(position))

    def plain(self, position: int = 0) -> Axes:
        return plain(self.rank(position))

    def rank(self, position: int = 0) -> int:
        return len(self.axes(position))

    def common_axes(self, positions: Sequence[int]) -> Axes:
        """An order for inputs that are broadcast together: a convolution's, if one is in that."""
        return max(map(self.axes, positions), key=lambda a: (len(a), a != plain(len(a))))

    def axis(self, number: int, rank: int | None = None) -> int:
        """An axis of the first input, which may be counted from the end."""
        rank = self.rank() if rank is None else rank
        self.require(-rank <= number < rank, f"there is no axis {number} among {rank}")
        return number % rank

    def sizes(self, position: int, rank: int) -> list[int]:
        """The shape that the file states for an input, such as weights, which may not be open."""
        shape = self.tensors.source(self.input(position)).shape
        self.require(len(shape) == rank, f"input {position} must have {rank} dimensions")
        if None in shape:
            self.refuse(f"input {position} has an open size")
        self.require(all(shape), f"input {position} is empty")
        return [size or 0 for size in shape]

    def length(self, position: int) -> int:
        """Of an input that has a number for each axis of another."""
        shape = self.input(position).shape or (1,)
        if shape[0] is None:
            self.refuse(f"input {position} has an open length")
        self.require(shape[0] <= MAX_RANK, f"input {position} is too long")
        return shape[0]

    def stored(self, position: int = 0, axes: Axes | None = None) -> str:
        """An input in its own type. By default its axes are in the file's order."""
        return self.tensors.stored(self._number(position), axes or self.plain(position))

    def real(self, position: int = 0, axes: Axes | None = None) -> str:
        """An input, dequantised if need be."""
        return self.tensors.real(self._number(position), axes or self.plain(position))

    def constant(self, position: int) -> Array | None:
        """An input of sizes, axes or the like, as a vector of int64, if it is a constant."""
        tensor = self.input(position)
        self.require(tensor.dtype.kind in "iu", f"input {position} must hold integers")
        value = self.tensors.value(tensor)
        return None if value is None else value.astype(np.int64).ravel()

    def integers(self, position: int, count: int | None = None) -> list[int]:
        """The same, where it must be a constant."""
        if (value := self.constant(position)) is None:
            self.refuse(f"input {position} is not a constant")
        fits = len(value) <= 2 * MAX_RANK if count is None else len(value) == count
        self.require(fits, f"input {position} cannot have {len(value)} elements")
        return [int(each) for each in value]

    def vector(self, position: int) -> Operand:
        """The same, where it may be computed."""
        if (value := self.constant(position)) is not None:
            return value
        return self.graph("Reshape", self.graph.cast(self.stored(position), np.int64), [-1])

    def set_output(self, real: str, axes: Axes, position: int = 0, *, exact: bool = False) -> None:
        """Define an output by its real value. If that is `exact`, readers may skip its rounding."""
        self._define(position, Held(self.finished(real, position), axes, real if exact else None))

    def finished(self, real: str, position: int = 0) -> str:
        """A real result after the fused activation, as an output stores it."""
        real = self.activated(real, self.options["fused_activation_function"])
        return self.tensors.rounded(self.output(position), real)

    def set_stored_output(self, stored: str, axes: Axes, position: int = 0) -> None:
        self._define(position, Held(stored, axes))

    def activated(self, value: str, function: int) -> str:
        if function == NO_ACTIVATION:
            return value
        if function in (RELU, TANH):
            return self.graph("Relu" if function == RELU else "Tanh", value)
        if function not in (RELU_N1_TO_1, RELU6):
            self.refuse(f"it has the activation number {function}")
        return self.clipped(value, *((0, 6) if function == RELU6 else (-1, 1)))

    def clipped(self, value: str, low: float, high: float) -> str:
        output = self.output()
        dtype = np.float32 if output.quantisation or output.dtype == np.float16 else output.dtype
        return self.graph("Clip", value, *(np.array(each).astype(dtype) for each in (low, high)))

    def _define(self, position: int, held: Held) -> None:
        self.require(len(held.axes) <= MAX_RANK, f"it has over {MAX_RANK} dimensions, the limit")
        self.tensors.define(self.output(position), held)

    def _number(self, position: int) -> FileTensor:
        if (tensor := self.input(position)).dtype.kind == "c":
            self.refuse("it reads complex numbers")
        return tensor


Translator: TypeAlias = Callable[[Layer], None]


def without(axes: Axes, dropped: Sequence[int]) -> Axes:
    """The order of a tensor that has lost some of the file's axes."""
    kept = [axis for axis in axes if axis not in dropped]
    return tuple(sorted(kept).index(axis) for axis in kept)
