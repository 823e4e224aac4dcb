"""What a loaded graph promises, whatever the file looked like."""

import gc
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from moorage.errors import FileError, InputError, UnsupportedError
from moorage.formats.load import initializers, load
from moorage.formats.shapes import infer_unknown
from moorage.graph.edit import bodies, walk
from moorage.graph.values import Tensor
from tests.support.models import Builder, assert_close, oracle, random_feeds, session, single


def dense_layer(inputs=64, outputs=48, opset=17):
    graph = Builder(opset)
    x = graph.input("x", ("batch", inputs))
    return graph.model(y=graph.Relu(graph.MatMul(x, graph.weight(inputs, outputs, name="w"))))


def saved(model, path, **options):
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, **options)
    return path


def assert_same_results(graph, model, **sizes):
    feeds = random_feeds(model, **sizes)
    assert_close(oracle(graph.to_onnx(), feeds), oracle(model, feeds))


@pytest.mark.parametrize("form", ["proto", "bytes", "path", "text", "side file"])
def test_every_form_of_a_model_gives_the_same_graph(form, tmp_path):
    model = dense_layer()
    source = {
        "proto": model,
        "bytes": model.SerializeToString(),
        "path": saved(model, tmp_path / "a.onnx"),
        "text": str(tmp_path / "a.onnx"),
        "side file": saved(
            model, tmp_path / "b.onnx", save_as_external_data=True, location="b.bin"
        ),
    }[form]
    graph = load(source)
    assert graph.inputs == (Tensor("x", np.dtype("float32"), ("batch", 64)),)
    assert graph.outputs == (Tensor("y", np.dtype("float32"), ("batch", 48)),)
    assert_same_results(graph, model, batch=3)


def test_the_callers_proto_is_left_as_it_was():
    model = dense_layer()
    before = model.SerializeToString()
    load(model, {"x": (2, 64)}, variables=["w"])
    assert model.SerializeToString() == before


@pytest.mark.parametrize("kind", ["FLOAT16", "DOUBLE", "BOOL", "INT8", "BFLOAT16", "INT4", "UINT2"])
def test_weights_left_in_the_file_read_as_onnx_reads_them(kind):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    array = np.random.default_rng(0).integers(0, 4, (201, 99)).astype(dtype)
    graph = Builder(25)
    model = graph.model(y=graph.Identity(graph.constant(array, "w")))
    value = initializers(model.SerializeToString())["w"].value()
    assert value.dtype == dtype
    np.testing.assert_array_equal(value, array)


def test_floats_outside_raw_data_are_read_too():
    model, values = dense_layer(), np.arange(64 * 48, dtype=np.float32)
    model.graph.initializer[0].CopyFrom(
        helper.make_tensor("w", TensorProto.FLOAT, (64, 48), values)
    )
    assert_close(initializers(model.SerializeToString())["w"].value(), values.reshape(64, 48), 0)


def test_a_load_does_not_hold_the_weights(tmp_path):
    graph = Builder()
    x = graph.Conv(graph.input("x", (1, 512, 4, 4)), graph.weight(512, 512, 3, 3))
    x = graph.Flatten(graph.Mul(x, graph.weight(512, 1, 1)))
    stored = graph.Constant(value=numpy_helper.from_array(np.ones((1024, 2048), np.float32)))
    path = saved(graph.model(y=graph.MatMul(x, graph.Transpose(stored))), tmp_path / "m.onnx")
    load(path)
    tracemalloc.start()
    loaded = load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [node.op for node in loaded.nodes] == ["Conv", "Flatten", "MatMul"]
    assert peak < path.stat().st_size / 20


def test_the_file_closes_with_its_last_weight_and_needs_no_collector(tmp_path):
    def is_open():
        return any(os.path.realpath(fd) == str(path) for fd in Path("/proc/self/fd").iterdir())

    path = saved(dense_layer(), tmp_path / "m.onnx").resolve()
    gc.disable()
    try:
        (weight,) = load(path).constants
        assert is_open()
        weight.data.keep()
        assert not is_open()
    finally:
        gc.enable()
    assert weight.value().shape == (64, 48)


def test_a_file_that_shrinks_during_the_load_is_an_error_and_no_crash(tmp_path):
    path = saved(dense_layer(), tmp_path / "m.onnx")
    (weight,) = load(path).constants
    os.truncate(path, 1000)
    with pytest.raises(FileError, match="shrank"):
        weight.value()


def test_a_plain_model_imports_neither_sympy_nor_the_evaluator(tmp_path):
    code = (
        "import sys; from moorage.formats.load import load; load(sys.argv[1]);"
        "print(sorted({'sympy', 'onnx.reference'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, saved(dense_layer(), tmp_path / "m.onnx")]
    assert subprocess.check_output(command, text=True).strip() == "[]"


def test_shapes_fix_symbolic_sizes():
    assert load(dense_layer(), {"x": (5, None)}).outputs[0].shape == (5, 48)
    assert load(dense_layer(), {"x": (None, 64)}).outputs[0].shape == ("batch", 48)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"X": (1, 64)}, "Unknown input 'X'"),
        ({"x": (1, 65)}, "does not fit"),
        ({"x": (64,)}, "does not fit"),
        ({"x": (-1, 64)}, "tuple of sizes"),
        ({"x": (1.5, 64)}, "tuple of sizes"),
        ({"x": 64}, "tuple of sizes"),
        ([(1, 64)], "maps the names"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        load(dense_layer(), shapes)


def test_weights_listed_as_inputs_are_constants():
    model = dense_layer(opset=8)
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (64, 48)))
    graph = load(model)
    assert [tensor.name for tensor in graph.inputs] == ["x"]
    assert [tensor.name for tensor in graph.constants] == ["w"]


def test_variables_become_inputs_and_are_not_folded():
    graph = Builder()
    weight = graph.Transpose(graph.weight(3, 4, name="w"))
    model = graph.model(y=graph.MatMul(graph.input("x", (2, 4)), weight))
    loaded = load(model, variables=["w"])
    assert [(t.name, t.shape) for t in loaded.inputs] == [("x", (2, 4)), ("w", (3, 4))]
    assert [node.op for node in loaded.nodes] == ["Transpose", "MatMul"]
    assert not loaded.constants
    with pytest.raises(InputError, match="Unknown initializer 'v'"):
        load(model, variables=["v"])


def test_a_sparse_weight_becomes_a_dense_one():
    graph = Builder()
    model = graph.model(y=graph.Add(graph.input("x", (2, 3)), "w"))
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, (2, 3)))
    assert load(model).constants[0].value().tolist() == [[0, 5, 0], [0, 0, 7]]


def test_nodes_are_sorted_named_and_given_their_defaults():
    graph = Builder()
    x = graph.input("x", (2, 3))
    model = graph.model(y=graph.Pad(graph.LeakyRelu(x, name="same"), [0, 1, 0, 1], name="same"))
    model.graph.node.reverse()
    model.graph.node[0].domain = "ai.onnx"
    first, second = load(model).nodes
    assert first.name != second.name
    assert first.attributes == {"alpha": pytest.approx(0.01)}
    assert (second.domain, second.attributes) == ("", {"mode": "constant"})


def test_what_the_file_says_of_shapes_is_not_trusted():
    model = dense_layer()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT8, (1, 7)))
    assert load(model).outputs == (Tensor("y", np.dtype("float32"), ("batch", 48)),)


def test_an_unknown_operator_has_the_types_that_the_file_gives_it():
    graph = Builder()
    model = graph.model(y=graph.Warp(graph.input("x", (2, 3)), domain="example", gain=2.0))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, (3, 2)))
    (node,) = load(model).nodes
    assert (node.domain, node.attributes) == ("example", {"gain": 2.0})
    assert node.outputs[0].shape == (3, 2)


@pytest.mark.parametrize("simplify", [False, True])
def test_a_node_writes_each_output_except_an_input_of_that_name(simplify):
    graph = Builder()
    x = graph.input("x", (2,))
    twins = {"a": graph.Neg(x), "b": graph.Neg(x), "c": graph.Identity(x)}
    model = graph.model(x, graph.weight(2, name="w"), **twins)
    loaded = load(model, simplify=simplify)
    assert [tensor.name for tensor in loaded.outputs] == ["x", "w", "a", "b", "c"]
    assert sorted(t.name for node in loaded.nodes for t in node.writes) == ["a", "b", "c", "w"]
    assert_same_results(loaded, model)


def branching():
    """Both branches use the same names, and one only hands on what it captures."""
    graph = Builder()
    x = graph.Neg(graph.input("x", ("n", 3)))
    then = graph.branch()
    total = then.Add(x, then.weight(3, name="local"))
    other = graph.branch()
    other.nodes.append(helper.make_node("Mul", [x, other.weight(3, name="local")], [total]))
    results = graph.If(
        graph.input("flag", (), bool),
        then_branch=then.graph(total, total),
        else_branch=other.graph(total, "local"),
        outputs=2,
    )
    return graph.model(first=results[0], second=results[1])


def test_branches_have_their_own_names_outputs_and_captures():
    graph = load(branching())
    written = [tensor.name for node in walk(graph) for tensor in node.writes]
    assert len(written) == len(set(written)) == 7
    negation, choice = graph.nodes
    assert {t.name for t in choice.captures if not t.constant} == {negation.outputs[0].name}
    assert len(graph.constants) == 2
    for branch in bodies(choice).values():
        assert set(branch.outputs) == {t for node in branch.nodes for t in node.writes}
    assert [tensor.shape for tensor in graph.outputs] == [("n", 3), None]


@pytest.mark.parametrize("flag", [False, True])
def test_branches_survive_export(flag):
    feeds = {"x": np.ones((2, 3), np.float32), "flag": np.array(flag)}
    (expected,) = session(branching()).run(["first"], feeds)
    results = oracle(load(branching()).to_onnx(), feeds)
    assert_close(results["first"], expected)
    assert_close(results["second"], expected if flag else -expected[0])


def test_a_loop_survives_export():
    graph = Builder()
    body = graph.branch()
    body.input("turn", (), np.int64)
    going, grown = body.input("going", (), bool), body.input("grown", (None,))
    outputs = body.Identity(going), body.Concat(grown, graph.input("x", (2,)), axis=0)
    model = graph.model(y=graph.Loop(3, True, "x", body=body.graph(*outputs)))
    assert load(model).outputs[0].shape is None
    assert_same_results(load(model), model)


def test_a_branch_may_be_wrong_for_the_shapes_that_avoid_it():
    graph = Builder()
    x = graph.input("x", (2, 3))
    then, other = graph.branch(), graph.branch()
    branches = {
        "then_branch": then.graph(then.Squeeze(x, [0])),
        "else_branch": other.graph(other.Neg(x)),
    }
    (result,) = load(graph.model(y=graph.If(graph.input("flag", (), bool), **branches))).outputs
    assert (result.dtype, result.shape) == (np.float32, None)


def test_a_models_own_functions_are_inlined_with_their_attributes():
    leaky = helper.make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    imports = [helper.make_opsetid("", 17)]
    graph = Builder()
    x = graph.MatMul(graph.input("x", (2, 64)), graph.weight(64, 64))
    model = graph.model(
        y=graph.Leak(graph.Leak(x, domain="own", slope=0.5), domain="own", slope=2.0)
    )
    model.functions.append(
        helper.make_function("own", "Leak", ["a"], ["b"], [leaky], imports, ["slope"])
    )
    loaded = load(model.SerializeToString())
    assert [node.attributes.get("alpha") for node in loaded.nodes] == [None, 0.5, 2.0]
    assert_same_results(loaded, model)


def test_an_old_opset_is_accepted_only_where_nothing_has_changed():
    x = np.ones((1, 2, 3, 3), np.float32)
    assert load(single("GlobalAveragePool", x, opset=1)[0]).nodes[0].opset == 7
    with pytest.raises(UnsupportedError, match="version_converter"):
        load(single("Add", x, x, opset=6)[0])
    with pytest.raises(UnsupportedError, match="not in opset 13"):
        load(single("Gelu", x, opset=13)[0])
    with pytest.raises(UnsupportedError, match="Upgrade onnx"):
        load(single("Add", x, x, opset=999)[0])


def test_outputs_without_formulas_are_sized_only_where_that_is_certain():
    graph = Builder()
    x = graph.input("x", ("n", 3, 3))
    nodes = load(graph.model(graph.Det(x), graph.NonZero(x))).nodes
    sized = {"x": Tensor("x", np.dtype("float32"), (5, 3, 3))}
    shapes = {node.op: infer_unknown(node.with_tensors(sized))[0].shape for node in nodes}
    assert shapes == {"Det": (5,), "NonZero": (3, None)}


FUNCTIONS = """
<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
main (float[2, 3] x, bool c) => (float[2, 3] y, float[2, 3] z, float[2, 3] w, float[2, 3] k) {
    k = own.leak(x)
    y, unused = own.either <slope = 0.5> (k, c)
    z = own.clip(x, c)
    pair = own.pair(y)
    one = Constant <value_int = 1> ()
    w = SequenceAt(pair, one)
}
<domain: "own", opset_import: ["" : 18]>
leak <slope: float = 0.3> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
<domain: "own", opset_import: ["" : 18, "own" : 1]>
either <slope> (x, c) => (y, k) {
    k = Neg(x)
    y = If(c) <
        then_branch = a () => (float[2, 3] z) { z = own.leak <slope: float = @slope> (k) },
        else_branch = b () => (float[2, 3] z) { z = Abs(x) }
    >
}
<domain: "own", opset_import: ["" : 18]>
clip (x, c, low) => (y) {
    high = Constant <value_float = 0.1> ()
    y = If(c) <
        then_branch = a () => (float[2, 3] w) { w = Clip(x, low, high) },
        else_branch = b () => (float[2, 3] w) { w = Neg(x) }
    >
}
<domain: "own", opset_import: ["" : 18]>
pair (x) => (y) { k = Neg(x) y = SequenceConstruct(x, k) }
"""


@pytest.mark.parametrize("inlined", [True, False], ids=["inlined", "expanded"])
@pytest.mark.parametrize("condition", [True, False])
def test_functions_may_nest_reuse_names_and_leave_things_out(monkeypatch, inlined, condition):
    if not inlined:
        monkeypatch.setattr("moorage.formats.load.inline", lambda model: model)
    model = onnx.parser.parse_model(FUNCTIONS)
    feeds = random_feeds(model) | {"c": np.array(condition)}
    assert_close(oracle(load(model).to_onnx(), feeds), oracle(model, feeds))
