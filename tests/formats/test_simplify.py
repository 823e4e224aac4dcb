"""Simplification removes work, and onnxruntime gets the same results from what is left."""

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, numpy_helper

from moorage.formats.load import load
from tests.support.models import Builder, assert_close, oracle, random_feeds


def remaining(model, **sizes):
    """The operators that are left, once the results are known to be the same."""
    graph = load(model)
    feeds = random_feeds(model, **sizes)
    assert_close(oracle(graph.to_onnx(), feeds), oracle(model, feeds))
    return [node.op for node in graph.nodes]


def normalised(graph, x, channels):
    variance = graph.constant(graph.random.uniform(0.5, 2, channels).astype(np.float32))
    return graph.BatchNormalization(x, *(graph.weight(channels) for _ in range(3)), variance)


@pytest.mark.parametrize("opset", [7, 9, 15])
@pytest.mark.parametrize(
    ("op", "weight"), [("Conv", (6, 4, 3, 3)), ("ConvTranspose", (4, 6, 3, 3))]
)
def test_a_convolution_absorbs_the_scaling_after_it(opset, op, weight):
    graph = Builder(opset)
    y = graph.node(op, graph.input("x", ("n", 4, 5, 5)), graph.weight(*weight), graph.weight(6))
    y = graph.Mul(graph.weight(6, 1, 1), normalised(graph, y, 6))
    y = graph.Sub(graph.Div(y, 3.0), graph.weight(1, 6, 1, 1))
    assert remaining(graph.model(y=y), n=2) == [op]


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_absorbs_it_too(transposed):
    graph = Builder()
    weight = graph.weight(*((5, 4) if transposed else (4, 5)))
    x = graph.input("x", (3, 4))
    y = graph.Gemm(x, weight, graph.weight(3, 1), alpha=0.5, beta=2.0, transB=transposed)
    assert remaining(graph.model(y=normalised(graph, y, 5))) == ["Gemm"]


@pytest.mark.parametrize(
    ("op", "shape", "reverse"),
    [("Mul", (4,), False), ("Add", (1, 1, 4, 1, 1), False), ("Sub", (4, 1, 1), True)],
)
def test_arithmetic_that_is_not_by_channel_stays(op, shape, reverse):
    graph = Builder()
    operands = [graph.Conv(graph.input("x", (1, 4, 4, 4)), graph.weight(4, 4, 1, 1))]
    operands.insert(0 if reverse else 1, graph.weight(*shape))
    assert remaining(graph.model(y=graph.node(op, *operands))) == ["Conv", op]


def test_scaling_stays_where_the_unscaled_value_is_needed_or_the_scale_is_infinite():
    graph = Builder()
    x = graph.input("x", (1, 2, 3, 3))
    first, second = (graph.Conv(x, graph.weight(2, 2, 1, 1)) for _ in range(2))
    model = graph.model(first, graph.Mul(first, 2.0), graph.Div(second, 0.0))
    assert sorted(remaining(model)) == ["Conv", "Conv", "Div", "Mul"]


@pytest.mark.parametrize(
    ("pads", "filler", "mode", "left"),
    [
        ([0, 0, 1, 2, 0, 0, 0, 3], None, "constant", ["Conv"]),
        ([0, 0, 1, 1, 0, 0, 1, 1], 1.0, "constant", ["Pad", "Conv"]),
        ([0, 0, 1, 1, 0, 0, 1, 1], None, "reflect", ["Pad", "Conv"]),
        ([0, 0, -1, 1, 0, 0, 1, 1], None, "constant", ["Pad", "Conv"]),
        ([1, 0, 1, 1, 0, 0, 1, 1], None, "constant", ["Pad", "Conv"]),
    ],
)
def test_only_zeros_around_the_image_join_a_convolution(pads, filler, mode, left):
    graph = Builder()
    padded = graph.Pad(graph.input("x", (1, 2, 5, 5)), pads, filler, mode=mode)
    y = graph.Conv(padded, graph.weight(3, 2, 3, 3), pads=[1, 0, 0, 1], strides=[2, 1])
    assert remaining(graph.model(y=y)) == left


def test_a_normalisation_with_nothing_to_join_becomes_arithmetic():
    graph = Builder()
    y = normalised(graph, graph.input("x", ("n", 3, 4)), 3)
    assert remaining(graph.model(y=y), n=2) == ["Mul", "Add"]


def test_constants_fold_and_idle_nodes_go():
    graph = Builder()
    x = graph.Dropout(graph.Identity(graph.input("x", (2, 40))))
    x = graph.Cast(graph.Reshape(x, [2, -1]), to=TensorProto.FLOAT)
    graph.Exp(x)
    weight = graph.Transpose(graph.Sqrt(graph.Abs(graph.weight(50, 40))))
    assert remaining(graph.model(y=graph.MatMul(x, weight))) == ["MatMul"]


def test_a_small_constant_is_not_blown_up():
    graph = Builder()
    ones = graph.ConstantOfShape([1000, 1000], value=numpy_helper.from_array(np.float32([1])))
    model = graph.model(y=graph.Add(graph.input("x", (1,)), ones))
    assert remaining(model) == ["ConstantOfShape", "Add"]


def test_a_long_chain_of_large_constants_stays_cheap_to_read():
    graph = Builder()
    weight = graph.weight(2000)
    for _ in range(60):
        weight = graph.Max(weight, graph.Neg(weight))
    assert remaining(graph.model(y=graph.Add(graph.input("x", (1,)), weight)))[-1] == "Add"


def test_random_nodes_are_neither_folded_nor_merged():
    graph = Builder()
    like = graph.weight(4)
    model = graph.model(y=graph.Sub(graph.RandomNormalLike(like), graph.RandomNormalLike(like)))
    assert [node.op for node in load(model).nodes].count("RandomNormalLike") == 2


def test_equal_computations_merge_and_near_misses_do_not():
    graph = Builder()
    x = graph.input("x", (3,))
    results = [graph.Mul(x, zero) for zero in (0.0, 0.0, -0.0)]
    results += [graph.LeakyRelu(x, alpha=alpha) for alpha in (0.1, 0.1, 0.2)]
    left = remaining(graph.model(y=graph.Concat(*results, axis=0)))
    assert sorted(left) == ["Concat", "LeakyRelu", "LeakyRelu", "Mul", "Mul"]


@pytest.mark.parametrize(("size", "left"), [(1, ["Neg"]), (2, ["Abs"])])
def test_a_branch_on_a_known_size_is_inlined(size, left):
    graph = Builder()
    x = graph.input("x", ("n", size))
    then, other = graph.branch(), graph.branch()
    y = graph.If(
        graph.Equal(graph.Gather(graph.Shape(x), 1), 1),
        then_branch=then.graph(then.Neg(x)),
        else_branch=other.graph(other.Abs(x)),
    )
    assert remaining(graph.model(y=y), n=3) == left


def size_of(graph, x, axis):
    return graph.Unsqueeze(graph.Gather(graph.Shape(x), axis), [0])


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_reshape_that_keeps_symbolic_sizes_needs_no_shape_arithmetic(allowzero):
    graph = Builder()
    x = graph.input("x", ("batch", "length", 8))
    target = graph.Concat(size_of(graph, x, 0), size_of(graph, x, 1), [2, -1], axis=0)
    model = graph.model(y=graph.Reshape(x, target, allowzero=allowzero))
    assert remaining(model, batch=3, length=5) == ["Reshape"]
    assert load(model).outputs[0].shape == ("batch", "length", 2, 4)


def test_sizes_that_merely_share_a_name_are_not_taken_to_be_equal():
    graph = Builder()
    a, b = graph.input("a", ("n", "m")), graph.input("b", ("n", "m"))
    model = graph.model(y=graph.Reshape(a, graph.Shape(b)))
    feeds = {"a": np.ones((2, 6), np.float32), "b": np.ones((3, 4), np.float32)}
    assert oracle(load(model).to_onnx(), feeds)["y"].shape == (3, 4)


def test_a_size_is_computed_once_however_it_is_reached():
    graph = Builder()
    x = graph.input("x", ("n", 4))
    sizes = [size_of(graph, tensor, 0) for tensor in (x, graph.Neg(x), graph.Exp(x))]
    left = remaining(graph.model(y=graph.Concat(*sizes, axis=0)), n=3)
    assert left == ["Shape", "Gather", "Unsqueeze", "Concat"]


def test_an_operator_without_formulas_becomes_its_standard_definition():
    graph = Builder(23)
    query, key, value = (graph.input(name, (2, 3, 5, 4)) for name in "qkv")
    left = remaining(graph.model(y=graph.Attention(query, key, value, is_causal=1)))
    assert "Softmax" in left
    assert "Attention" not in left


@pytest.mark.parametrize("op", ["GreaterOrEqual", "LessOrEqual"])
def test_a_comparison_of_an_old_opset_keeps_its_rank(op):
    text = f"g (float[n, 1] x, float[3] y) => (bool[] z) {{ z = {op}(x, y) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 15]> {text}')
    assert load(model).outputs[0].shape == ("n", 3)
