"""Builds small ONNX models, and checks results against onnxruntime.

graph = Builder(opset=17)
x = graph.input("x", (1, 3, 8, 8))
y = graph.Relu(graph.Conv(x, graph.weight(4, 3, 3, 3), pads=[1, 1, 1, 1]))
model = graph.model(y=y)
feeds = random_feeds(model)
assert_close(network.run(feeds), oracle(model, feeds))
"""

import itertools
import os
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Each operator is a method. Its inputs are names, arrays, numbers, lists of them, or None.

    Python's floats become float32 and its integers int64. `outputs=N` returns N names.
    """

    def __init__(self, opset=17, seed=0):
        self.opsets = {"": opset}
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []
        self._numbers = itertools.count()

    def input(self, name, shape, dtype=np.float32):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"constant{next(self._numbers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, *shape, name=None, dtype=np.float32):
        """A random constant, scaled so that a layer keeps the size of its values."""
        scale = max(1, np.prod(shape[1:])) ** -0.5
        return self.constant(np.asarray(self.random.normal(0, scale, shape), dtype), name)

    def node(self, op, *inputs, outputs=1, domain="", name=None, **attributes):
        names = [self._name_of(value) for value in inputs]
        results = [f"{op.lower()}{next(self._numbers)}" for _ in range(outputs)]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def _name_of(self, value):
        if value is None:
            return ""
        return value if isinstance(value, str) else self.constant(value)

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.node, op)

    def branch(self):
        """A builder for a nested graph. It may read this one's names; finish it with `graph`."""
        inner = Builder(self.opsets[""])
        inner.opsets, inner.random, inner._numbers = self.opsets, self.random, self._numbers
        return inner

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        name = f"graph{next(self._numbers)}"
        return helper.make_graph(self.nodes, name, self.inputs, results, self.initializers)

    def model(self, *outputs, **renamed):
        """The model with these outputs. A keyword gives its name to a node's output."""
        graph = self.graph(*outputs, *renamed)
        for new, old in renamed.items():
            _rename(graph, old, new)
        imports = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        version = max(8, helper.find_min_ir_version_for(imports, ignore_unknown=True))
        return helper.make_model(graph, opset_imports=imports, ir_version=version)


def _rename(graph, old, new):
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            _rename(attribute.g, old, new)


def single(op, *inputs, opset=17, outputs=1, **attributes):
    """A model of one node, and its feeds. Arrays are fed; lists and numbers are constants."""
    graph = Builder(opset)
    feeds = {f"x{i}": value for i, value in enumerate(inputs) if isinstance(value, np.ndarray)}
    for name, array in feeds.items():
        graph.input(name, array.shape, array.dtype)
    arguments = [f"x{i}" if f"x{i}" in feeds else value for i, value in enumerate(inputs)]
    results = graph.node(op, *arguments, outputs=outputs, **attributes)
    return graph.model(*([results] if outputs == 1 else results)), feeds


def random_feeds(model, seed=0, **sizes):
    """A value for each input. A symbolic size is its entry in `sizes`, or else 1."""
    graph = (model if isinstance(model, onnx.ModelProto) else onnx.load(model)).graph
    random = np.random.default_rng(seed)
    stored = {tensor.name for tensor in graph.initializer}
    return {
        v.name: _random(v.type.tensor_type, random, sizes)
        for v in graph.input
        if v.name not in stored
    }


def _random(kind, random, sizes):
    dims = kind.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") else sizes.get(d.dim_param, 1) for d in dims]
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if dtype.kind in "iub":
        return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 10, shape), dtype)
    return np.asarray(random.standard_normal(shape), dtype)


def session(model):
    """onnxruntime on one thread, with no rewriting of the graph."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    source = model if isinstance(model, bytes) else os.fspath(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def oracle(model, feeds):
    """onnxruntime's outputs by name, for a `ModelProto`, bytes or a path."""
    peer = session(model)
    names = [output.name for output in peer.get_outputs()]
    return dict(zip(names, peer.run(names, dict(feeds)), strict=True))


def assert_close(actual, expected, tolerance=1e-4, name="the output"):
    """Arrays, or mappings of them, agree to `tolerance` of the largest finite expected value.

    Shapes, dtypes, integers, infinities and NaNs must match exactly.
    """
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected), f"outputs {list(actual)}, not {list(expected)}"
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, key)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    assert actual.dtype == expected.dtype, f"{name} is {actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, err_msg=name)
