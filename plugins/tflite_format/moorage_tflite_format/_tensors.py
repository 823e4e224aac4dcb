"""What stands for each of the file's tensors in the ONNX graph, and in which form.

*Layout.* TensorFlow Lite keeps channels last, and ONNX's convolutions want them first. So each
tensor is *held* with its axes in the order that its producer found best, and most operators follow
the order of their input. A Transpose is written only where a reader needs another.

*Quantisation.* A tensor is *stored* in the file's type. Its *real* value is that, dequantised.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from moorage.errors import ModelError, UnsupportedError
from moorage.plugins import ModelFile
from moorage_tflite_format._file import Array, FileTensor, Flatbuffer, Quantisation
from moorage_tflite_format._graph import Graph

Axes: TypeAlias = tuple[int, ...]
"""For each axis of an ONNX tensor, the axis of the file's tensor that it is."""

CHANNELS_FIRST = (0, 3, 1, 2)
_WIDEST_QUANTISED = 2


def plain(rank: int) -> Axes:
    return tuple(range(rank))


class Held(NamedTuple):
    """The ONNX tensor that holds one of the file's, and the order of its axes."""

    name: str
    axes: Axes
    real: str | None = None
    """The real value, where that is at hand and rounding it changed nothing."""


class Tensors:
    """The tensors of one call of a subgraph."""

    def __init__(
        self, graph: Graph, file: ModelFile, flatbuffer: Flatbuffer, inputs: Sequence[FileTensor]
    ) -> None:
        self._resizable = any(None in tensor.shape[1:] for tensor in inputs)
        self._graph, self._file, self._flatbuffer = graph, file, flatbuffer
        self._held: dict[FileTensor, Held] = {}
        self._sources: dict[FileTensor, FileTensor] = {}

    def define(self, tensor: FileTensor, held: Held) -> None:
        self._check_new(tensor)
        self._held[tensor] = held

    def alias(self, tensor: FileTensor, constant: FileTensor) -> None:
        """Let a tensor be a constant in another type. Its readers see the narrow weights."""
        self._check_new(tensor)
        self._sources[tensor] = self.source(constant)

    def source(self, tensor: FileTensor) -> FileTensor:
        return self._sources.get(tensor, tensor)

    def value(self, tensor: FileTensor) -> Array | None:
        """A constant's value, as it is stored."""
        return self._flatbuffer.value(tensor) if tensor.constant else None

    def axes(self, tensor: FileTensor) -> Axes:
        return self._find(self.source(tensor)).axes

    def shape(self, tensor: FileTensor) -> tuple[int | None, ...]:
        """The stated shape, with None for what may not hold in a run.

        LiteRT sizes results anew, so a file need not mark those that follow an open input.
        """
        rank = len(self.axes(tensor))
        doubtful = self._resizable and not tensor.constant and None not in tensor.shape
        return (None,) * rank if doubtful or len(tensor.shape) != rank else tensor.shape

    def stored(self, tensor: FileTensor, axes: Axes) -> str:
        source = self.source(tensor)
        if source.dtype != tensor.dtype:
            return self.real(source, axes)
        return self._arranged(source, self._find(source).name, axes)

    def real(self, tensor: FileTensor, axes: Axes, given: Quantisation | None = None) -> str:
        """`given` overrules the quantisation that the file states."""
        tensor = self.source(tensor)
        if exact := self._find(tensor).real:
            return self._arranged(tensor, exact, axes)
        graph, stored, by = self._graph, self.stored(tensor, axes), given or tensor.quantisation
        if by is None:
            return graph.cast(stored, np.float32) if tensor.dtype == np.float16 else stored
        if tensor.dtype == np.int64 and not by.zero_point.any() and len(axes) == 1:
            return graph("Mul", graph.cast(stored, np.float32), by.scale)  # a 16-bit layer's bias
        added = len(axes) - len(self.axes(tensor))
        axis = axes.index(by.axis + added) if by.scale.ndim else None
        return graph("DequantizeLinear", stored, by.scale, by.zero_point, axis=axis)

    def dequantised(self, tensor: FileTensor, stored: str) -> str:
        """The real value of a tensor's elements in another shape."""
        if by := tensor.quantisation:
            return self._graph("DequantizeLinear", stored, by.scale, by.zero_point)
        return self._graph.cast(stored, np.float32) if tensor.dtype == np.float16 else stored

    def rounded(self, tensor: FileTensor, real: str) -> str:
        """A real value as the tensor stores it."""
        if (by := tensor.quantisation) is None:
            return self._graph.cast(real, np.float16) if tensor.dtype == np.float16 else real
        if by.scale.ndim or tensor.dtype.itemsize > _WIDEST_QUANTISED:
            raise UnsupportedError(
                f"Tensor {tensor.name!r:.80} is a result that is quantised by channel, or to over "
                "16 bits."
            )
        return self._graph("QuantizeLinear", real, by.scale, by.zero_point)

    def signed(self, tensor: FileTensor) -> FileTensor:
        """The int8 weights that early converters labelled as uint8, in a layer of floats."""
        by, value = tensor.quantisation, self._flatbuffer.value(tensor).view(np.int8)
        by = by and replace(by, zero_point=np.zeros_like(by.zero_point, np.int8))
        return replace(tensor, dtype=value.dtype, quantisation=by, offset=None, decoded=value)

    def _check_new(self, tensor: FileTensor) -> None:
        if tensor in self._held or tensor in self._sources:
            raise ModelError(f"Tensor {tensor.name!r:.80} is defined twice.")

    def _find(self, tensor: FileTensor) -> Held:
        if tensor not in self._held:
            self._held[tensor] = Held(self._initializer(tensor), plain(len(tensor.shape)))
        return self._held[tensor]

    def _initializer(self, tensor: FileTensor) -> str:
        if tensor.decoded is not None:
            return self._graph.name_of(tensor.decoded)
        if tensor.offset is None:
            raise ModelError(f"Tensor {tensor.name!r:.80} is read before anything writes it.")
        name, shape = self._graph.fresh(tensor.name), [size or 0 for size in tensor.shape]
        weight = self._file.weight(name, tensor.dtype, shape, tensor.offset)
        self._graph.main.initializer.append(weight)
        return name

    def _arranged(self, tensor: FileTensor, name: str, wanted: Axes) -> str:
        """With its axes in that order, after those that broadcasting would put before them."""
        graph, axes = self._graph, self.axes(tensor)
        if (added := len(wanted) - len(axes)) < 0:
            raise ModelError(f"Tensor {tensor.name!r:.80} has too many dimensions for its reader.")
        if wanted == axes:
            return name
        stated = (1,) * added + self.shape(tensor)
        axes = (*range(added), *(axis + added for axis in axes))
        if target := _same_elements(stated, axes, wanted, batch=not added):
            return graph("Reshape", name, target)
        if added:
            name = graph("Unsqueeze", name, plain(added))
        return graph("Transpose", name, perm=[axes.index(axis) for axis in wanted])


def _same_elements(
    shape: Sequence[int | None], axes: Axes, wanted: Axes, *, batch: bool
) -> list[int] | None:
    """The target of a Reshape that does for a Transpose, if that moves only axes of size 1."""
    if [a for a in axes if shape[a] != 1] != [a for a in wanted if shape[a] != 1]:
        return None
    stays = batch and axes[0] == wanted[0] == 0  # In a target, 0 keeps a size as it is.
    target = [0 if axis == 0 and stays else shape[axis] or -1 for axis in wanted]
    return None if -1 in target else target
