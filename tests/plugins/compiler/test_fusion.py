"""What becomes one kernel, and that it stays right for every shape."""

import numpy as np
import pytest

from moorage.errors import PluginError
from moorage.plugins import compiler as c
from tests.support.generator import NumPyGenerator, nests, tasks
from tests.support.models import Builder


def test_a_chain_of_pointwise_nodes_is_one_nest(trial):
    g = Builder()
    x, y = g.input("x", ("n", 5)), g.input("y", (5,))
    shared = g.Add(x, y)
    program = trial(g.model(z=g.Mul(g.Tanh(shared), g.Sub(shared, 2.0)))).run(n=3)
    assert len(program.steps) == 1


def test_a_small_operand_is_not_computed_again_for_each_element(trial):
    g = Builder()
    model = g.model(z=g.Mul(g.input("x", ("n", 5)), g.Exp(g.input("y", (5,)))))
    assert [step.label for step in trial(model).run(n=3).steps] == ["Exp", "Mul"]


def test_a_very_long_chain_is_cut_into_nests_of_bounded_size(trial):
    g = Builder()
    x = g.input("x", (4,))
    for _ in range(600):
        x = g.Tanh(x)
    assert len(trial(g.model(y=x)).run().steps) == 25


def test_bias_residual_and_activation_join_the_convolution(trial):
    g = Builder()
    x = g.input("x", ("n", 4, 6, 6))
    skip = g.Conv(x, g.weight(4, 4, 1, 1))
    y = g.Add(g.Conv(x, g.weight(4, 4, 3, 3), g.weight(4), pads=[1] * 4), skip)
    program = trial(g.model(y=g.GlobalMaxPool(g.Mul(y, g.Sigmoid(y))))).run(n=2)
    extras = [extra for task in tasks(program) for extra in task.epilogue.extras]
    assert extras == ["channel", "full"]
    assert [step.label.split()[-1] for step in nests(program)] == ["reorder"]
    assert any(step.in_place for step in program.steps)


@pytest.mark.parametrize(("rows", "others"), [(3, 3), (3, 1), (1, 3), (1, 1), (0, 1)])
def test_a_fused_residual_may_turn_out_to_be_broadcast(trial, rows, others):
    g = Builder()
    product = g.MatMul(g.input("x", ("rows", 4)), g.weight(4, 5))
    trial(g.model(y=g.Relu(g.Add(product, g.input("r", ("others", 5)))))).run(
        rows=rows, others=others
    )


def layer_norm(g, x, *, twice=False, axis=-1):
    mean = g.ReduceMean(x, axes=[axis])
    centred = g.Sub(x, mean)
    square = g.Mul(centred, centred) if twice else g.Pow(centred, 2.0)
    spread = g.Sqrt(g.Add(g.ReduceMean(square, axes=[axis]), 1e-3))
    return g.Add(g.Mul(g.Div(centred, spread), g.weight(8)), g.weight(8)), mean


@pytest.mark.parametrize("twice", [False, True])
def test_a_layer_norm_that_is_spelt_out_is_one_task(trial, twice):
    g = Builder()
    y, _ = layer_norm(g, g.input("x", ("n", 3, 8)), twice=twice)
    program = trial(g.model(y=y)).run(n=2)
    (task,) = tasks(program)
    assert (type(task), task.epsilon) == (c.LayerNorm, pytest.approx(1e-3))
    assert not nests(program)


@pytest.mark.parametrize(("axis", "leak"), [(1, False), (-1, True)])
def test_what_only_resembles_a_layer_norm_is_left_alone(trial, axis, leak):
    g = Builder()
    y, mean = layer_norm(g, g.input("x", (2, 3, 8)), axis=axis)
    assert not tasks(trial(g.model(y, *[mean] * leak)).run())


def attention(*, early=False, mask=("b", 1, 1, "t")):
    g = Builder()
    x = g.input("x", ("b", "s", 8))

    def heads(order):
        return g.Transpose(g.Reshape(g.MatMul(x, g.weight(8, 8)), [0, 0, 2, 4]), perm=order)

    query, key, value = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    if early:
        scores = g.MatMul(g.Mul(query, 0.7), g.Mul(0.7, key))
    else:
        scores = g.Div(g.MatMul(query, key), 2.0)
    if mask:
        scores = g.Add(g.input("mask", mask), scores)
    mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), value), perm=[0, 2, 1, 3])
    return g.model(y=g.MatMul(g.Reshape(mixed, [0, 0, 8]), g.weight(8, 3)))


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("mask", [None, ("b", 1, 1, "t"), ("s", "t")])
def test_attention_is_one_task_with_no_reorder_around_it(trial, early, mask):
    program = trial(attention(early=early, mask=mask)).run(b=2, s=5, t=5)
    assert [type(task) for task in tasks(program)] == [c.MatMul] * 3 + [c.Attention, c.MatMul]
    assert not nests(program)


def test_attention_takes_a_mask_that_is_broadcast_along_the_keys(trial):
    trial(attention()).run(b=2, s=5, t=1)


def test_a_mask_that_stretches_the_scores_undoes_the_attention(trial):
    program = trial(attention(mask=("r", 1))).run(b=2, s=1, r=4)
    assert c.Softmax in map(type, tasks(program))


@pytest.mark.parametrize("settings", [{"decline": True}, {"kinds": ()}])
def test_what_a_backend_does_not_take_runs_as_nests(trial, settings):
    assert nests(trial(attention(), **settings).run(b=2, s=3, t=3))


def test_declining_packed_weights_is_blamed_on_the_backend(trial, monkeypatch):
    monkeypatch.setattr(NumPyGenerator, "launches", lambda *_: None)
    g = Builder()
    with pytest.raises(PluginError, match="packed the weights of MatMul node"):
        trial(g.model(y=g.MatMul(g.input("x", (2, 4)), g.weight(4, 5)))).run()


def test_float16_reaches_the_float32_kernels(trial):
    g = Builder()
    x = g.input("x", (1, 3, 9), np.float16)
    y = g.Relu(g.Conv(x, g.weight(4, 3, 2, dtype=np.float16), g.weight(4, dtype=np.float16)))
    model = g.model(y=g.MatMul(y, g.weight(8, 2, dtype=np.float16)))
    convolution, product = tasks(trial(model).run(tolerance=4e-3))
    assert convolution.input.shape == (1, 3, 1, 9)
    assert product.weights.shape == (1, 8, 2)


def test_a_product_over_nothing_is_its_bias(trial):
    g = Builder()
    x, w = g.input("x", (2, "k")), g.input("w", ("k", 3))
    trial(g.model(y=g.Add(g.MatMul(x, w), g.weight(3)))).run(k=0)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((2, 2), {"strides": [2, 2]}),
        ((4, 3), {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]}),
        ((3, 3), {"pads": [1, 1, 1, 1]}),
        ((6,), {"strides": [3], "pads": [4, 5]}),
    ],
)
def test_a_transposed_convolution_becomes_a_convolution(trial, pack, kernel, attributes):
    g = Builder()
    x = g.input("x", (2, 3, *(5, 4)[: len(kernel)]))
    y = g.Relu(g.ConvTranspose(x, g.weight(3, 2, *kernel), g.weight(2), **attributes))
    assert [type(task) for task in tasks(trial(g.model(y=y), pack=pack).run())] == [c.Convolution]


def test_no_work_is_put_off_past_a_node_that_writes_an_output(trial):
    g = Builder()
    x = g.input("x", (3,))
    early = g.Exp(x)
    output = g.Neg(x)
    program = trial(g.model(output, g.Add(early, output))).run()
    assert [step.label for step in program.steps] == ["Exp", "Neg", "Add"]
