"""Protobuf has many ways to write one model, and each gives the same network."""

import random
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import moorage
from moorage.errors import ModelError
from tests.formats.wire import LIBERTIES, Writer
from tests.support.models import Builder, assert_close, oracle, random_feeds

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl"]) as shared:
        yield shared


def typed(name, array):
    """A tensor in the field for its type, and not in `raw_data`."""
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor(name, kind, array.shape, array.ravel())


@cache
def sampler(with_function):
    """A model with a large weight in each place and each field that can hold one."""
    graph = Builder()

    def noise(dtype=np.float32):
        return (graph.random.standard_normal((48, 48)) * 4).astype(dtype)

    x = graph.MatMul(graph.input("x", ("n", 48)), graph.weight(48, 48))
    for dtype in (np.float32, np.float64, np.float16, np.int64, np.int8):
        graph.initializers.append(typed(dtype.__name__, noise(dtype)))
        x = graph.MatMul(x, graph.Cast(dtype.__name__, to=TensorProto.FLOAT))
    x = graph.MatMul(x, graph.Constant(value=numpy_helper.from_array(noise())))
    x = graph.MatMul(x, graph.Constant(value=typed("", noise())))
    graph.initializers.append(typed("bias", noise()[0]))
    x = graph.LeakyRelu(graph.Add(x, "bias"), alpha=0.0)
    x = graph.Concat(x, graph.Add(x, "sparse"), axis=0)
    then, other = graph.branch(), graph.branch()
    x = graph.If(
        graph.input("flag", (), bool),
        then_branch=then.graph(then.MatMul(x, then.weight(48, 48))),
        else_branch=other.graph(other.Neg(x)),
    )
    if with_function:
        x = graph.Project(x, domain="own", matrix=numpy_helper.from_array(noise()))
    model = graph.model(y=graph.Transpose(x, perm=[1, 0]))
    values = numpy_helper.from_array(np.float32([5e7, 7e7]), "sparse")
    indices = numpy_helper.from_array(np.int64([0, 9]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [48]))
    if with_function:
        nodes = [helper.make_node("Constant", [], ["w"]), helper.make_node("MatMul", "aw", "b")]
        nodes[0].attribute.add(
            name="value", ref_attr_name="matrix", type=onnx.AttributeProto.TENSOR
        )
        imports = model.opset_import[:1]
        model.functions.append(
            helper.make_function("own", "Project", "a", "b", nodes, imports, ["matrix"])
        )
    feeds = random_feeds(model, n=2) | {"flag": np.array(True)}
    return model, feeds, oracle(model, feeds)


def check_spelling(runtime, liberties, seed, folder):
    model, feeds, expected = sampler(with_function=seed % 3 == 2)
    content = Writer(random.Random(seed), liberties).write(model)
    (folder / "m.onnx").write_bytes(content)
    source = folder / "m.onnx" if seed % 2 else content
    with runtime.load(source, backends=["reference"]) as network:
        assert_close(network.run(feeds), expected)


@pytest.mark.parametrize("liberty", LIBERTIES)
def test_each_liberty_alone(runtime, liberty, tmp_path):
    for seed in range(3):
        check_spelling(runtime, [liberty], seed, tmp_path)


@pytest.mark.parametrize("count", [24, pytest.param(600, marks=pytest.mark.full)])
def test_all_liberties_together(runtime, count, tmp_path):
    for seed in range(count):
        check_spelling(runtime, LIBERTIES, seed, tmp_path)


def test_protobuf_agrees_that_these_are_one_message():
    model = sampler(with_function=True)[0]
    liberties = [liberty for liberty in LIBERTIES if "defaults" not in liberty]
    for seed in range(5):
        parsed = onnx.ModelProto.FromString(Writer(random.Random(seed), liberties).write(model))
        parsed.DiscardUnknownFields()
        assert parsed == model


def layer():
    graph = Builder()
    return graph.model(y=graph.MatMul(graph.input("x", (2, 64)), graph.weight(64, 64)))


def agree(runtime, path, backends):
    feeds = random_feeds(path)
    with runtime.load(path, backends=backends) as network:
        assert_close(network.run(feeds), oracle(path, feeds))


def test_a_model_whose_side_file_was_taken_back_in(runtime, backend, tmp_path):
    onnx.save(layer(), tmp_path / "split.onnx", save_as_external_data=True)
    onnx.save(onnx.load(tmp_path / "split.onnx"), tmp_path / "whole.onnx")
    agree(runtime, tmp_path / "whole.onnx", [backend])


@pytest.mark.full_on_cl
def test_the_output_of_quantize_dynamic(runtime, backend, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph = Builder()
    x = graph.Add(graph.input("x", (32, 64)), graph.weight(32, 64))
    model = onnx.shape_inference.infer_shapes(graph.model(y=graph.MatMul(x, graph.weight(64, 64))))
    onnx.save(model, tmp_path / "float.onnx", save_as_external_data=True)
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "m.onnx", weight_type=QuantType.QUInt8)
    agree(runtime, tmp_path / "m.onnx", [backend])


@pytest.mark.full
def test_minilm_after_quantize_dynamic(runtime, backend, tmp_path):
    """One rounding that falls the other way moves the rest, so directions are compared."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import QuantType, quantize_dynamic

    original = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    quantize_dynamic(original, tmp_path / "m.onnx", weight_type=QuantType.QUInt8)
    ids = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with runtime.load(tmp_path / "m.onnx", backends=[backend]) as network:
        (ours,) = network.run(feeds).values()
    (theirs,) = oracle(tmp_path / "m.onnx", feeds).values()
    assert np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.995


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("winner", ["side file", "raw_data"])
def test_a_weight_in_two_places_is_read_from_where_onnx_reads_it(runtime, winner, size, tmp_path):
    graph = Builder()
    model = graph.model(y=graph.Add(graph.input("x", (1,)), np.full(size, 1, np.float32)))
    (weight,) = model.graph.initializer
    weight.float_data.extend([2] * size)
    np.full(size + 1, 3, np.float32).tofile(tmp_path / "w.bin")
    for key, value in {"location": "w.bin", "offset": "4", "length": "0"}.items():
        weight.external_data.add(key=key, value=value)
    weight.data_location = TensorProto.EXTERNAL if winner == "side file" else TensorProto.DEFAULT
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with runtime.load(tmp_path / "m.onnx", backends=["reference"]) as network:
        y = network.run({"x": np.zeros(1, np.float32)})["y"]
    assert set(y) == {3 if winner == "side file" else 1}


@pytest.mark.parametrize("size", [4, 4096])
def test_floats_are_not_taken_for_the_bytes_of_integers(runtime, size):
    graph = Builder()
    graph.initializers.append(typed("w", np.ones(size, np.float32)))
    graph.initializers[0].data_type = TensorProto.INT32
    model = graph.model(y=graph.Add(graph.input("x", (1,), np.int32), "w"))
    with pytest.raises(ModelError, match="does not fit its type"):
        runtime.load(model.SerializeToString())


def test_a_model_may_start_like_another_format(runtime, tmp_path):
    """Field 32 is unknown to ONNX, and its tag is how a pickle starts."""
    (tmp_path / "m.onnx").write_bytes(b"\x80\x02\x00" + layer().SerializeToString())
    agree(runtime, tmp_path / "m.onnx", ["reference"])
