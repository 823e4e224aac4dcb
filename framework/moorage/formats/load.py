"""The way from a file to a graph: parse, inline functions, read, infer and simplify."""

from __future__ import annotations

import operator
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from moorage._arguments import items_of
from moorage.errors import InputError, ModelError, unknown
from moorage.formats import weights
from moorage.formats.composites import Extensions
from moorage.formats.foreign import Formats
from moorage.formats.functions import check_calls
from moorage.formats.inference import Inference
from moorage.formats.inlining import inline
from moorage.formats.labels import numbered
from moorage.formats.parse import check_complete, parse, tensors_of
from moorage.formats.reader import Reader, text
from moorage.formats.shapes import described
from moorage.formats.simplify import simplified
from moorage.formats.sources import THIS_FILE, Bytes, File, SideFiles
from moorage.graph.edit import Names, map_bodies, with_output_names
from moorage.graph.values import Dim, Label, Subgraph, Tensor

Model: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | SideFiles
)
Shapes: TypeAlias = Mapping[str, Sequence[int | None]]


def load(
    model: Model,
    shapes: Shapes | None = None,
    *,
    dims: Mapping[str, int | None] | None = None,
    simplify: bool = True,
    variables: Collection[str] = (),
    overridable: bool | Collection[str] = False,
    extensions: Extensions | None = None,
) -> Subgraph:
    """Read a model from a path, from bytes or from a `ModelProto`.

    `shapes` fixes the symbolic sizes of inputs, and `dims` does so by their names; None leaves one
    open. The initializers named in `variables` become inputs, after the model's own. So do the
    inputs with a default value that `overridable` names, or all of them. Large weights are read
    only when asked for.
    """
    extensions = extensions or Extensions()
    proto, files = _open(model, extensions.formats)
    if proto.functions:
        check_calls(proto)
        if not (extensions.claims and extensions.claims.wanted()):
            proto = inline(proto)
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name in variables:
        if name not in stored:
            raise unknown("initializer", name, stored)
    optional = _optional_inputs(proto.graph, overridable)
    reader = Reader(proto, files, extensions.operators)
    graph, labels = numbered(reader.model(proto.graph, [*optional, *variables]), reader)
    defaults = {name: weights.dense(name, stored[name], files) for name in optional}
    files.check_together()
    fed = [described(t.name, reader.declared[t.name]) for t in graph.inputs if t.name not in stored]
    fed += [_like_default(described(name, kind), defaults[name]) for name, kind in optional.items()]
    inputs = [
        *_with_dims(_with_shapes(fed, shapes or {}), dims or {}, fed),
        *graph.inputs[len(fed) :],
    ]
    if simplify:
        graph = simplified(graph, inputs, reader, extensions)
    else:
        graph = Inference(reader, extensions).model(graph, inputs)
    names = [text(output.name) for output in proto.graph.output]
    graph = _with_model_names(graph, names, reader)
    labelled = dict(zip(names, labels, strict=True))
    stated = {text(each.name): each.type for each in proto.graph.output}
    ends = (
        [_with_default(t, defaults[t.name]) if t.name in defaults else t for t in graph.inputs],
        [_with_labels(_named(t, stated[t.name]), labelled[t.name]) for t in graph.outputs],
    )
    taken, given = (_with_scales(end, proto.graph, files) for end in ends)
    metadata = {_readable(each.key): _readable(each.value) for each in proto.metadata_props}
    return Subgraph(graph.nodes, taken, given, metadata)


def initializers(model: Model) -> dict[str, Tensor]:
    """The weights that the main graph stores, by name. `value()` reads one."""
    proto, files = _open(model)
    stored = {t.name: weights.dense(text(t.name), t, files) for t in proto.graph.initializer}
    files.check_together()
    return stored


def as_onnx(model: Model, formats: Formats) -> Model:
    """A file of a plugin's format as ONNX with its weights inside, and any other as it is."""
    if isinstance(model, onnx.ModelProto) or not formats.recognising(opened(model)[THIS_FILE]):
        return model
    proto, files = _open(model, formats)
    for entry in proto.graph.initializer:
        value = weights.dense(entry.name, entry, files).value()
        entry.CopyFrom(onnx.numpy_helper.from_array(value, entry.name))
    return proto


def in_memory(model: Model, variables: Collection[str]) -> onnx.ModelProto:
    """A model that needs no file. The initializers in `variables` become inputs, after its own."""
    proto, files = _open(model)
    graph = proto.graph
    for field in (graph.input, graph.value_info):
        for at in reversed([at for at, each in enumerate(field) if each.name in variables]):
            del field[at]
    for at, entry in reversed(list(enumerate(graph.initializer))):
        if entry.name in variables:
            graph.input.append(
                onnx.helper.make_tensor_value_info(entry.name, entry.data_type, entry.dims)
            )
            del graph.initializer[at]
    for entry in tensors_of(graph):
        if entry.data_location == entry.EXTERNAL:
            value = weights.dense(entry.name, entry, files).value()
            entry.CopyFrom(onnx.numpy_helper.from_array(value, entry.name))
    return proto


def _open(model: Model, formats: Formats | None = None) -> tuple[onnx.ModelProto, SideFiles]:
    if isinstance(model, onnx.ModelProto):
        check_complete(model, "The model")
        return model, SideFiles()
    files = opened(model)
    source = files[THIS_FILE]
    try:
        return parse(source, files.filename), files
    except ModelError as error:  # Only now: an ONNX file may start with almost any bytes.
        if formats is None:
            raise
        failure = str(error)
    if (translated := formats.translated(source)) is None:
        raise ModelError(f"{failure} {formats}")
    check_complete(translated, source.name)
    return translated, files


def opened(model: Model) -> SideFiles:
    """The model's own file. The side files that a load then reads join it."""
    if isinstance(model, SideFiles):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return SideFiles(Bytes(bytes(model)))
    if isinstance(model, str | os.PathLike):
        path = Path(os.fsdecode(model))
        return SideFiles(File(path), path)
    raise InputError(f"A model is a path, bytes or a ModelProto, not {type(model).__name__}.")


def _readable(value: str | bytes) -> str:
    """A model runs without its metadata, so text that is not UTF-8 is no reason to refuse it."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _optional_inputs(
    graph: onnx.GraphProto, wanted: bool | Collection[str]
) -> dict[str, onnx.TypeProto]:
    """The stated types of the inputs that have a default value, and that the load opens up."""
    if wanted is False:
        return {}
    stored = {tensor.name for tensor in graph.initializer}
    offered = {text(value.name): value.type for value in graph.input if value.name in stored}
    if wanted is True:
        return offered
    names = items_of(wanted)
    if names is None or not all(isinstance(name, str) for name in names):
        raise InputError(f"`overridable` is True, or a list of inputs' names, not {wanted!r:.60}.")
    for name in names:
        if name not in offered:
            raise unknown("input with a default value", name, offered)
    return {name: kind for name, kind in offered.items() if name in names}


def _like_default(stated: Tensor, default: Tensor) -> Tensor:
    """An input as the file states it, which its default value must fit."""
    dims = default.dims if stated.shape is None else stated.shape
    clash = any(type(a) is int and a != b for a, b in zip(dims, default.dims, strict=False))
    if clash or len(dims) != len(default.dims) or stated.dtype not in (None, default.dtype):
        raise ModelError(f"The default value of input {stated.name!r} does not have its type.")
    return Tensor(stated.name, default.dtype, dims)


def _with_default(tensor: Tensor, default: Tensor) -> Tensor:
    value = np.array(default.value())
    value.flags.writeable = False
    return replace(tensor, default=value)


def _with_labels(output: Tensor, labels: tuple[Label, ...] | None) -> Tensor:
    if labels is None:
        return output
    columns = output.shape[-1] if output.shape and output.dtype != np.int64 else None
    if isinstance(columns, int) and columns != len(labels):
        raise ModelError(f"Output {output.name!r} has {columns} scores for {len(labels)} labels.")
    return replace(output, labels=labels)


def _with_scales(
    tensors: Sequence[Tensor], graph: onnx.GraphProto, files: SideFiles
) -> tuple[Tensor, ...]:
    """Inputs or outputs, each with the one scale and zero point that the file notes for it."""
    notes = {each.tensor_name: each for each in graph.quantization_annotation}
    stored = {t.name: t for t in graph.initializer if notes and set(t.dims) <= {1}}

    def noted(tensor: Tensor) -> Tensor:
        pairs = notes[tensor.name].quant_parameter_tensor_names if tensor.name in notes else ()
        found = {
            pair.key: weights.dense(pair.value, stored[pair.value], files).value().item()
            for pair in pairs
            if pair.value in stored
        }
        scale, zero = found.get("SCALE_TENSOR"), found.get("ZERO_POINT_TENSOR", 0)
        usable = isinstance(scale, float) and isinstance(zero, int)
        return replace(tensor, scale=scale, zero_point=zero) if usable else tensor

    return tuple(map(noted, tensors))


def _with_shapes(inputs: Sequence[Tensor], shapes: Shapes) -> list[Tensor]:
    if not isinstance(shapes, Mapping):
        raise InputError(f"`shapes` maps the names of inputs to shapes; {shapes!r} does not.")
    names = [tensor.name for tensor in inputs]
    for name in shapes:
        if name not in names:
            raise unknown("input", name, names)
    return [_with_shape(t, shapes[t.name]) if t.name in shapes else t for t in inputs]


def _with_dims(
    inputs: Sequence[Tensor], dims: Mapping[str, int | None], stated: Sequence[Tensor]
) -> list[Tensor]:
    names = {dim for tensor in stated for dim in tensor.shape or () if isinstance(dim, str)}
    for name in dims:
        if name not in names:
            raise unknown("open size", name, names)
    sizes: dict[Dim, Dim] = {name: size for name, size in dims.items() if size is not None}
    return [replace(t, shape=t.shape and tuple(sizes.get(d, d) for d in t.shape)) for t in inputs]


def _named(output: Tensor, stated: onnx.TypeProto) -> Tensor:
    """An output, with the file's names for the sizes that are open."""
    names = [dim.dim_param for dim in stated.tensor_type.shape.dim]
    if output.sized or not names or (output.shape is not None and len(output.shape) != len(names)):
        return output
    pairs = zip(output.shape or (None,) * len(names), names, strict=True)
    shape = (d if isinstance(d, int) or not (n and isinstance(n, str)) else n for d, n in pairs)
    return replace(output, shape=tuple(shape))


def _with_shape(tensor: Tensor, given: Sequence[int | None]) -> Tensor:
    wanted = _sizes(tensor.name, given)
    stated: Sequence[Dim] = [None] * len(wanted) if tensor.shape is None else tensor.shape
    pairs = list(zip(stated, wanted, strict=False))
    clash = any(isinstance(old, int) and new not in (None, old) for old, new in pairs)
    if clash or len(stated) != len(wanted):
        raise InputError(
            f"Input {tensor.name!r} has shape {tensor.shape} in the model, "
            f"which {tuple(wanted)} does not fit."
        )
    return replace(tensor, shape=tuple(old if new is None else new for old, new in pairs))


def _sizes(name: str, given: Sequence[int | None]) -> list[int | None]:
    try:
        sizes = [None if size is None else operator.index(size) for size in given]
        if all(size is None or size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise InputError(
        f"The shape of {name!r} must be a tuple of sizes, with None for one left open; "
        f"{given!r} is not."
    )


def _with_model_names(graph: Subgraph, names: Sequence[str], reader: Reader) -> Subgraph:
    """The graph with the model's names on its outputs. An output listed twice is given once."""
    results = dict(zip(names, graph.outputs, strict=True))
    graph = replace(graph, outputs=tuple(results.values()))
    return _with_all_outputs_named(
        graph, list(results), reader.node_names, reader.tensor_names, reader.opset
    )


def _with_all_outputs_named(
    graph: Subgraph, names: Sequence[str], nodes: Names, tensors: Names, opset: int
) -> Subgraph:
    def named_body(body: Subgraph) -> Subgraph:
        fresh = [tensors.fresh(output.name) for output in body.outputs]
        return _with_all_outputs_named(body, fresh, nodes, tensors, opset)

    named = tuple(map_bodies(node, named_body) for node in graph.nodes)
    return with_output_names(replace(graph, nodes=named), names, nodes, opset)
