"""What a trainer takes, and what it refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moorage.errors import InputError, UnsupportedError
from moorage.training import SGD, Adam
from tests.support.models import Builder
from tests.training.small import assert_same, batch, classifier, trainer_of

INPUTS, LABELS = batch()


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (INPUTS, [0, 1, 3, 2], "Label 3 is out of range.*0 to 2"),
        (INPUTS, [0, -1, 1, 2], "Label -1 is out of range"),
        (INPUTS, LABELS.astype(float), "integers, not float64"),
        (INPUTS, LABELS[:3], r"shape \[3\].*takes \[4\]"),
        (INPUTS, np.eye(3, dtype=int)[LABELS], r"shape \[4, 3\]"),
        (INPUTS, None, "cannot be read as an array"),
        ({"x": INPUTS["x"][:, :, :5]}, LABELS, r"shape \[4, 2, 5, 6\].*\[batch, 2, 6, 6\]"),
        ({"x": INPUTS["x"][:0]}, LABELS[:0], "nothing to train on"),
        ({"x": INPUTS["x"].astype(float)}, LABELS, "is float64"),
        ({"image": INPUTS["x"]}, LABELS, "Unknown input 'image'"),
        (INPUTS["x"], LABELS, "dict by name"),
    ],
)
def test_a_bad_batch_leaves_the_weights_alone(shared_runtime, inputs, labels, message):
    with trainer_of(shared_runtime) as trainer:
        before = trainer.weights()
        with pytest.raises(InputError, match=message):
            trainer.step(inputs, labels)
        assert_same(trainer.weights(), before)
        assert trainer.steps == 0


def test_a_bad_token_leaves_the_weights_alone(runtime):
    g = Builder()
    rows = g.Gather(g.weight(5, 4), g.input("tokens", ("batch",), np.int64))
    with trainer_of(runtime, g.model(y=g.MatMul(rows, g.weight(4, 3)))) as trainer:
        before = trainer.weights()
        with pytest.raises(InputError, match="out of range for Gather"):
            trainer.step({"tokens": [1, 5]}, [0, 1])
        assert_same(trainer.weights(), before)


def test_an_operator_with_no_gradient_is_named_and_can_be_frozen_out(runtime):
    model = classifier(activation="Floor")
    with pytest.raises(UnsupportedError, match=r"Floor node 'activation'.*trainable="):
        trainer_of(runtime, model)
    with trainer_of(runtime, model, trainable=["block.weight", "head.*"]) as trainer:
        assert trainer.step(INPUTS, LABELS) > trainer.step(INPUTS, LABELS)


def test_statistics_and_scalars_do_not_learn_by_default(runtime):
    g = Builder()
    parts = [g.constant(np.ones(3, np.float32), name) for name in ("gain", "shift", "mean", "var")]
    y = g.Mul(g.BatchNormalization(g.input("x", ("batch", 3)), *parts), 2.0)
    with trainer_of(runtime, g.model(y=y)) as trainer:
        assert list(trainer.weights()) == ["gain", "shift"]


def test_one_of_several_outputs_has_the_loss(runtime):
    g = Builder()
    x = g.input("x", ("batch", 2))
    model = g.model(a=g.MatMul(x, g.weight(2, 2)), b=g.MatMul(x, g.weight(2, 1, name="w")))
    with pytest.raises(InputError, match="output="):
        trainer_of(runtime, model)
    with trainer_of(runtime, model, output="b", loss="mse", optimizer=SGD(1)) as trainer:
        trainer.step({"x": [[1, 0], [0, 1]]}, [[3], [4]])
        np.testing.assert_allclose(trainer.weights()["w"], [[3], [4]], 1e-6)
        assert list(trainer.weights()) == ["w"]


def test_the_learning_rate_may_change_between_steps(runtime):
    with trainer_of(runtime) as trainer:
        trainer.step(INPUTS, LABELS)
        trainer.lr, before = 0, trainer.weights()
        trainer.step(INPUTS, LABELS)
        assert_same(trainer.weights(), before)


def test_threads_take_turns(runtime):
    with trainer_of(runtime) as alone, trainer_of(runtime) as shared, ThreadPoolExecutor(4) as pool:
        expected = [alone.step(INPUTS, LABELS) for _ in range(12)]
        losses = [pool.submit(shared.step, INPUTS, LABELS) for _ in range(12)]
        assert sorted(loss.result() for loss in losses) == sorted(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"optimizer": "adam"}, "SGD"),
        ({"trainable": ["head.wieght"]}, "Did you mean 'head.weight'"),
        ({"trainable": "head.weight"}, "list of names"),
        ({"trainable": []}, "nothing to train"),
        ({"output": "logit"}, "Did you mean 'logits'"),
        ({"backends": ["gpu"]}, "Unknown backend"),
        ({"shapes": {"x": (4, 3, 6, 6)}}, "does not fit"),
        ({"model": 7}, "a path, bytes or a ModelProto"),
    ],
)
def test_a_bad_setting_is_named(runtime, settings, message):
    with pytest.raises(InputError, match=message):
        trainer_of(runtime, **settings)


@pytest.mark.parametrize(
    "make",
    [lambda: SGD(-1), lambda: SGD(float("nan")), lambda: SGD(1, 1), lambda: Adam(betas=(0.9,))],
)
def test_an_optimiser_checks_its_numbers(make):
    with pytest.raises(InputError):
        make()
