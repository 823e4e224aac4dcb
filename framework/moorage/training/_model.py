"""The model that is trained: which of its weights learn, and its graph for each batch shape."""

from __future__ import annotations

import fnmatch
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from moorage._files import atomic_write
from moorage.compilation.signature import Signature
from moorage.errors import InputError, StateError, UnsupportedError, unknown
from moorage.formats import load as loader
from moorage.graph.edit import without_dead_code
from moorage.graph.limits import MAX_STRUCTURE_BYTES
from moorage.graph.values import Array, Node, Subgraph, Tensor
from moorage.training._forward import dependents
from moorage.training._identity import file_digest, loaded_digest
from moorage.training._rules import why_no_gradient

_PARAMETERS = {
    "Add": (0, 1),
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (0, 1, 2),
    "LayerNormalization": (1, 2),
    "MatMul": (0, 1),
    "Mul": (0, 1),
    "PRelu": (1,),
}
"""The inputs at which a stored tensor is a weight, unless the user says otherwise."""
_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Weight:
    """A constant of the model that learns."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None
    """The order in which a convolution's filters are kept: that in which their gradient comes."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes) if self.axes else self.shape

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)


class TrainedModel:
    """A model that is being trained. After `leave_file`, only `export` reads the file."""

    def __init__(
        self, source: loader.Model, output: str | None, trainable: Iterable[str] | None
    ) -> None:
        self._source = _held(source)
        self.name = Path(source).name if isinstance(source, str | os.PathLike) else "model"
        stored = loader.initializers(self._source)
        whole = loader.load(self._source, simplify=False)
        self._output = _output(whole, output)
        plain = self._cut(whole)
        names = _defaults(plain, stored) if trainable is None else _chosen(trainable, stored)
        graph = self._cut(loader.load(self._source, variables=names))
        self.weights = _weights(graph, names, named=trainable is not None)
        _check_gradients(graph, [weight.name for weight in self.weights])
        self.signature = Signature.of(replace(plain, outputs=()))
        self.identity = self._identify()
        """Equal for models that differ only in the values of the weights that are trained."""
        self.loaded_identity = loaded_digest(plain, {weight.name for weight in self.weights})
        """What stands for `identity` in a checkpoint of format 1."""
        self.names = {t.name for node in graph.nodes for t in (*node.reads, *node.writes)}
        self._kept: onnx.ModelProto | None = None

    def leave_file(self) -> None:
        """Keep the nodes and the frozen weights, if a new batch shape may come and need them."""
        if isinstance(self._source, Path) and self.input_shapes(None) is None:
            self._kept = loader.in_memory(self._source, {weight.name for weight in self.weights})
            self._check_unchanged()

    def initial(self) -> Mapping[str, Tensor]:
        return loader.initializers(self._source)

    def input_shapes(self, given: loader.Shapes | None) -> dict[str, tuple[int, ...]] | None:
        """The shape of each input, if the model and `given` leave none open."""
        inputs = tuple(self.signature.inputs.values())
        if given is not None:
            inputs = loader.load(self._source, given, simplify=False).inputs
        return {t.name: t.dims for t in inputs} if all(t.sized for t in inputs) else None

    def sized(self, shapes: Mapping[str, Sequence[int]]) -> Subgraph:
        if self._kept is None:
            graph = loader.load(self._source, shapes, variables=[w.name for w in self.weights])
        else:
            graph = loader.load(self._kept, shapes)
        graph = self._cut(graph)
        for node in graph.nodes:
            if not all(tensor.sized for tensor in node.writes):
                raise UnsupportedError(f"Training needs sizes that data does not decide: {node}.")
            if any(0 in tensor.dims for tensor in node.writes):
                raise InputError(f"These inputs leave nothing to train on: {node} is empty.")
        return graph

    def export(self, path: str | os.PathLike[str], values: Mapping[str, Array]) -> None:
        self._check_unchanged()
        stored, proto = self.initial(), self._proto()
        if sum(tensor.nbytes for tensor in stored.values() if tensor.sized) > MAX_STRUCTURE_BYTES:
            raise UnsupportedError(
                "The weights exceed 2 GiB, which is all that one ONNX file holds."
            )
        for entry in proto.graph.initializer:
            if entry.name in values or entry.data_location == entry.EXTERNAL:
                value = values[entry.name] if entry.name in values else stored[entry.name].value()
                entry.CopyFrom(onnx.numpy_helper.from_array(value, entry.name))
        with atomic_write(path) as file:
            file.write(proto.SerializeToString())

    def _proto(self) -> onnx.ModelProto:
        source, proto = self._source, onnx.ModelProto()
        proto.ParseFromString(source.read_bytes() if isinstance(source, Path) else source)
        return proto

    def _cut(self, graph: Subgraph) -> Subgraph:
        outputs = tuple(tensor for tensor in graph.outputs if tensor.name == self._output)
        return without_dead_code(replace(graph, outputs=outputs))

    def _identify(self) -> str:
        return file_digest(self._source, self._output, {weight.name for weight in self.weights})

    def _check_unchanged(self) -> None:
        if isinstance(self._source, Path) and self._identify() != self.identity:
            raise StateError(f"{self._source} now holds another model. Put the first one back.")


def _held(source: loader.Model) -> Path | bytes:
    """The model in a form that the caller's later changes do not reach."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, onnx.ModelProto):
        return bytes(source.SerializeToString())
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    raise InputError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")


def _output(graph: Subgraph, name: str | None) -> str:
    names = [tensor.name for tensor in graph.outputs]
    if name is None and len(names) > 1:
        raise InputError(f"The model has the outputs {names}. Say which has the loss: output=...")
    if name is not None and name not in names:
        raise unknown("output", name, names)
    return name or names[0]


def _can_learn(tensor: Tensor) -> bool:
    return tensor.dtype == np.float32 and tensor.nbytes > 0


def _defaults(graph: Subgraph, stored: Mapping[str, Tensor]) -> list[str]:
    """The stored tensors that are used as weights, and as nothing else, such as a statistic."""
    origins = {name: name for name, tensor in stored.items() if _can_learn(tensor) and tensor.dims}
    verdicts: dict[str, bool] = {}
    for node in graph.nodes:
        for position, tensor in enumerate(node.inputs):
            if tensor is None or (origin := origins.get(tensor.name)) is None:
                continue
            if node.op in _VIEWS:
                origins[next(node.writes).name] = origin
            elif node.op != "Shape":
                usual = position in _PARAMETERS.get(node.op, ())
                verdicts[origin] = usual and verdicts.get(origin, True)
    return [name for name in stored if verdicts.get(name)]


def _chosen(trainable: Iterable[str], stored: Mapping[str, Tensor]) -> list[str]:
    patterns = list(trainable) if isinstance(trainable, Iterable) else [trainable]
    if isinstance(trainable, str) or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(f"`trainable` is a list of names or patterns, not {trainable!r:.60}.")
    able, names = [name for name, tensor in stored.items() if _can_learn(tensor)], set()
    for pattern in patterns:
        found = (
            [pattern] if pattern in able else [n for n in able if fnmatch.fnmatchcase(n, pattern)]
        )
        if not found:
            raise unknown("float32 weight", pattern, able)
        names.update(found)
    return [name for name in able if name in names]


def _weights(graph: Subgraph, names: Sequence[str], *, named: bool) -> tuple[Weight, ...]:
    read = {tensor.name: tensor for node in graph.nodes for tensor in node.reads}
    idle = [name for name in names if name not in read]
    if idle and named:
        raise InputError(f"Weight {idle[0]!r} has no effect on {graph.outputs[0].name!r}.")
    if len(idle) == len(names):
        raise InputError("There is nothing to train. Name some float32 weights with trainable=.")
    filters = {t.name for node in graph.nodes if node.op == "Conv" and (t := node.input(1))}

    def weight(tensor: Tensor) -> Weight:
        axes = (*range(2, len(tensor.dims)), 1, 0) if tensor.name in filters else None
        return Weight(tensor.name, tensor.dims, axes)

    return tuple(weight(read[name]) for name in names if name in read)


def _check_gradients(graph: Subgraph, weights: Sequence[str]) -> None:
    active = dependents(graph.nodes, weights)
    if graph.outputs[0].name not in active:
        raise UnsupportedError(f"Output {graph.outputs[0].name!r} has no gradient for any weight.")
    for node in graph.nodes:
        if any(t.name in active for t in node.writes) and (
            reason := _why_not_trainable(node, active)
        ):
            raise UnsupportedError(
                f"Cannot train through {node}: {reason}. "
                "Freeze the weights before it, by naming only later ones in trainable=."
            )


def _why_not_trainable(node: Node, active: set[str]) -> str | None:
    positions = [at for at, tensor in enumerate(node.inputs) if tensor and tensor.name in active]
    return why_no_gradient(node, positions or [0])
