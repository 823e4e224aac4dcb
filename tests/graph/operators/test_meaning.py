"""What backends and the runtime rely on, beyond right answers."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest

from moorage.formats.load import load
from moorage.graph import meaning
from moorage.graph.formula import Axis, Formula, Load, Size
from moorage.graph.interpreter import interpret
from moorage.graph.operators import OPERATORS
from moorage.graph.values import Node, Tensor
from tests.support.formulas import run_formulas, sized
from tests.support.models import Builder, single

F32 = np.float32


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def node_of(op, *inputs, **options):
    model, feeds = single(op, *inputs, **options)
    return sized(load(model, simplify=False).nodes[0], feeds)


def parts(value):
    """Everything in a formula, but for the numbers that come from shapes."""
    if isinstance(value, Size | Axis):
        yield getattr(value, "number", "size")
    elif dataclasses.is_dataclass(value):
        yield from parts(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    elif isinstance(value, tuple):
        for item in value:
            yield from parts(item)
    else:
        yield value


def structures(node):
    return {tuple(parts(formula)) for formula in meaning.lower(node).formulas}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: node_of("Add", ones(n, n + 1, 4), ones(n + 1, 1)),
        lambda n: node_of("MatMul", ones(2, n, n), ones(n, 3)),
        lambda n: node_of("Softmax", ones(n, n)),
        lambda n: node_of("LayerNormalization", ones(2, n, 4), ones(4)),
        lambda n: node_of("ReduceMean", ones(n, n), axes=[1]),
        lambda n: node_of("Gather", ones(n, 4), ones(2, n, dtype=np.int64)),
        lambda n: node_of("Slice", ones(20, 4), [n], [2 * n]),
        lambda n: node_of("Concat", ones(n, 4), ones(n, 4), axis=0),
        lambda n: node_of("Pad", ones(n, n), [0, 1, 0, n]),
        lambda n: node_of("Resize", ones(1, 2, n, n), None, None, [1, 2, 20, 30], mode="linear"),
        lambda n: node_of("Conv", ones(n, 2, n, n), ones(4, 2, 3, 3), pads=[1] * 4),
        lambda n: node_of("LSTM", ones(n, 2, 3), ones(1, 8, 3), ones(1, 8, 2), hidden_size=2),
    ],
)
def test_other_shapes_give_the_same_structures(make):
    assert structures(make(3)) == structures(make(7))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("Det", [F32], {}, "no formulas for operator 'Det'"),
        ("Sqrt", [np.int32], {}, "int32"),
        ("Add", [F32, np.float64], {}, "mix"),
        ("Add", [F32], {}, "needs input 1"),
        ("Relu", [F32, F32], {}, "2 inputs"),
        ("Identity", [None], {}, "tensor of numbers"),
        ("Cast", [F32], {"to": onnx.TensorProto.BFLOAT16}, "to=16"),
        ("Pad", [F32, np.int64], {"mode": "symmetric"}, "mode='symmetric'"),
        ("Dropout", [F32, F32, bool], {}, "training"),
        ("Resize", [np.uint8, F32, F32], {"mode": "linear"}, "only floats"),
    ],
)
def test_undefined_says_why(op, inputs, attributes, reason):
    tensors = tuple(Tensor(f"x{i}", t and np.dtype(t), None) for i, t in enumerate(inputs))
    node = Node("n", op, tensors, (Tensor("y", None, None),), attributes, opset=19)
    assert reason in meaning.undefined(node)


def test_formulas_never_load_a_static_input():
    node = node_of("Pad", ones(3), np.array([1, 2]), ones())
    assert meaning.static_inputs(node) == (1,)
    assert {"x0", "x1", "x2"} & set().union(*structures(node)) == {"x0", "x2"}


def test_pointwise_values_chain_without_shapes():
    axis, half = Axis(0, 3), np.dtype(np.float16)
    x = Load("x", (axis,), half)
    square = meaning.pointwise(node_of("Mul", ones(dtype=half), ones(dtype=half)))([x, x])
    value = meaning.pointwise(node_of("Less", ones(dtype=half), ones(dtype=half)))([square, x])
    arrays = {"x": np.array([-1, 0.5, 2], half), "y": np.zeros(3, bool)}
    interpret([Formula("y", (axis,), (axis,), value)], arrays)
    assert (square.dtype, arrays["y"].tolist()) == (half, [False, True, False])
    assert meaning.pointwise(node_of("Softmax", ones(3))) is None


def test_a_dropout_with_a_mask_is_not_a_view():
    assert meaning.is_view(node_of("Dropout", ones(3)))
    assert not meaning.is_view(node_of("Dropout", ones(3), outputs=2))


def test_a_window_has_its_padding_worked_out():
    options = {"kernel_shape": [3, 2], "strides": [2, 2]}
    same = meaning.window(node_of("MaxPool", ones(1, 1, 6, 5), auto_pad="SAME_LOWER", **options))
    assert (same.before, same.after, same.output) == ((1, 1), (0, 0), (3, 3))
    ceil = meaning.window(node_of("MaxPool", ones(1, 1, 6, 4), ceil_mode=1, **options))
    assert (ceil.after, ceil.overhang, ceil.output) == ((1, 0), (1, 0), (3, 2))


def test_the_interpreter_takes_large_work_in_batches(monkeypatch):
    monkeypatch.setattr("moorage.graph.interpreter._BATCH", 7)
    a, b = np.arange(90, dtype=F32).reshape(2, 5, 9), np.arange(27, dtype=F32).reshape(9, 3)
    np.testing.assert_array_equal(meaning.evaluate(node_of("MatMul", a, b), [a, b])[0], a @ b)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_a_written_out_log_softmax_keeps_small_terms(opset):
    graph = Builder(opset)
    x = graph.input("x", (2,))
    powers = graph.Exp(shifted := graph.Sub(x, graph.ReduceMax(x)))
    total = graph.ReduceSum(powers, [0]) if opset >= 13 else graph.ReduceSum(powers, axes=[0])
    loaded = load(graph.model(y=graph.Sub(shifted, graph.Log(total))))
    result = run_formulas(loaded, {"x": F32([0, -20])})["y"]
    np.testing.assert_allclose(result, [-np.exp(-20), -20], rtol=1e-5)


def test_every_attribute_of_a_defined_operator_is_known():
    """A new opset's attribute must be read, or judged harmless here, before it is trusted."""
    harmless = {"saturate", "round_mode", "sorted", "num_outputs", "seed", "ratio", "stash_type"}
    folder = Path(meaning.__file__).parent / "operators"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    source += '"activation_alpha" "activation_beta"'
    for domain, name in OPERATORS:
        if not domain and onnx.defs.has(name):
            unread = {a for a in onnx.defs.get_schema(name).attributes if f'"{a}"' not in source}
            assert unread <= harmless, name
