"""Builds small TensorFlow Lite files with LiteRT's own bindings, and runs them in LiteRT."""

import re
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KERNELS = {
    "xnnpack": OpResolverType.AUTO,
    "optimised": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


@dataclass(frozen=True)
class Ref:
    """A tensor of a subgraph."""

    index: int
    dtype: np.dtype
    scale: object = None


def camel(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


class File:
    """One subgraph. `branch` gives another of the same file."""

    def __init__(self, seed=0, parent=None):
        self.random = parent.random if parent else np.random.default_rng(seed)
        self.model = parent.model if parent else schema.ModelT()
        if not parent:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.subgraphs, self.model.operatorCodes = [], []
        self.graph, self.index, self.feeds = schema.SubGraphT(), len(self.model.subgraphs), {}
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.model.subgraphs.append(self.graph)

    def branch(self):
        return File(parent=self)

    def values(self, shape, dtype=np.float32):
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            return self.random.standard_normal(shape).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        low, high = (-20, 20) if dtype.itemsize > 2 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))

    def tensor(self, shape=(), dtype=np.float32, scale=None, zero=0, axis=0):
        """None in a shape is an open size, for which the file states 1."""
        tensor, dtype = schema.TensorT(), np.dtype(dtype)
        tensor.name = f"t{len(self.graph.tensors)}"
        tensor.type = getattr(schema.TensorType, dtype.name.upper())
        tensor.shape = [1 if size is None else size for size in shape]
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if scale is not None:
            by = tensor.quantization = schema.QuantizationParametersT()
            by.scale, by.quantizedDimension = np.ravel(scale).tolist(), axis
            by.zeroPoint = [zero] * len(by.scale)
        self.graph.tensors.append(tensor)
        return Ref(len(self.graph.tensors) - 1, dtype, scale)

    def feed(self, value, stated=None, **quantisation):
        ref = self.tensor(stated or value.shape, value.dtype, **quantisation)
        self.graph.inputs.append(ref.index)
        self.feeds[self.entry(ref).name] = value
        return ref

    def input(self, *shape, dtype=np.float32, **more):
        return self.feed(self.values(shape, dtype), **more)

    def constant(self, value, **quantisation):
        value = np.asarray(value)
        ref, buffer = self.tensor(value.shape, value.dtype, **quantisation), schema.BufferT()
        buffer.data = np.frombuffer(value.tobytes(), np.uint8)
        self.entry(ref).buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return ref

    def weight(self, *shape, dtype=np.float32, **quantisation):
        return self.constant(self.values(shape, dtype), **quantisation)

    def entry(self, ref):
        return self.graph.tensors[ref.index]

    def op(self, name, *inputs, out=None, kind=None, custom=None, **options):
        """`kind` names the table of options. Lists and integers are constants of int32."""
        refs = [
            each if each is None or isinstance(each, Ref) else self.constant(np.int32(each))
            for each in inputs
        ]
        out = out or self.like(refs[0])
        entry = schema.OperatorT()
        entry.inputs = [-1 if ref is None else ref.index for ref in refs]
        entry.outputs = [ref.index for ref in (out if isinstance(out, list) else [out])]
        entry.opcodeIndex = self._code(name)
        entry.customOptions = custom and list(custom)
        if kind:
            table = getattr(schema, f"{kind}OptionsT")()
            for key, value in options.items():
                assert hasattr(table, camel(key)), key
                setattr(table, camel(key), value)
            if code := getattr(schema.BuiltinOptions, f"{kind}Options", None):
                entry.builtinOptionsType, entry.builtinOptions = code, table
            else:
                code = getattr(schema.BuiltinOptions2, f"{kind}Options")
                entry.builtinOptions2Type, entry.builtinOptions2 = code, table
        self.graph.operators.append(entry)
        return out

    def like(self, ref):
        new = self.tensor((), ref.dtype)
        self.entry(new).quantization = self.entry(ref).quantization
        return Ref(new.index, ref.dtype, ref.scale)

    def _code(self, name):
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if name == "BROADCAST_TO" else 1
        if code.builtinCode == schema.BuiltinOperator.CUSTOM:
            code.customCode = name
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1

    def give(self, *refs):
        self.graph.outputs = [ref.index for ref in refs]
        return self

    def content(self):
        return packed(self.model)

    def stating_shapes(self):
        """The file as a converter writes it: with the shape of each result, as LiteRT finds it."""
        interpreter = run(self.content(), self.feeds, "optimised")
        written = {index for entry in self.graph.operators for index in entry.outputs}
        for each in interpreter.get_tensor_details():
            if each["index"] in written and not self.graph.tensors[each["index"]].shape:
                self.graph.tensors[each["index"]].shape = each["shape"].tolist()
        return self.content()


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run(content, feeds, kernels):
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNELS[kernels])
    inputs = interpreter.get_input_details()
    for each in inputs:
        if tuple(each["shape"]) != feeds[each["name"]].shape:
            interpreter.resize_tensor_input(each["index"], feeds[each["name"]].shape, strict=True)
    interpreter.allocate_tensors()
    for each in inputs:
        interpreter.set_tensor(each["index"], feeds[each["name"]])
    interpreter.invoke()
    return interpreter


def litert(content, feeds, kernels="optimised"):
    interpreter = run(content, feeds, kernels)
    outputs = interpreter.get_output_details()
    return {each["name"]: interpreter.get_tensor(each["index"]) for each in outputs}


def assert_agree(ours, theirs, *, share=1e-5, steps=0):
    """Floats agree within a share of the largest, and integers within some steps."""
    assert list(ours) == list(theirs)
    for name, wanted in theirs.items():
        got = np.asarray(ours[name])
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        room = share * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else steps
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, room, err_msg=name)
