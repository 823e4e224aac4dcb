"""Plugins that were written against 0.1.0 keep working, unchanged."""

import math

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from moorage.plugins import compiler
from moorage.testing import check_backend
from moorage.training import SGD, Trainer
from tests.release.v0_1_0 import generator, models, moorage_dinghy, moorage_onnxruntime

PLUGINS = {
    "dinghy": moorage_dinghy,
    "onnxruntime": moorage_onnxruntime,
    "generator": generator.Plugin(),
}
CHECKS = ("allocators", "handles", "shapes", "sources", "non_const_weights", "imports", "swaps")
TERMS = {
    "packed, channels last": {},
    "plain": {"pack": False, "reads": "row_major", "writes": "row_major", "epilogue": False},
    "anything": {"reads": "any", "wide_output": True, "strided_weights": True},
}
WORK = {
    "images": (
        models.IMAGES,
        [(2, 3, 8, 6), (1, 3, 4, 10), (2, 3, 8, 6)],
        {compiler.Convolution, compiler.MatMul, compiler.Pool, compiler.Softmax},
    ),
    "text": (
        models.TEXT,
        [(2, 5), (1, 1), (3, 7), (2, 5)],
        {compiler.Attention, compiler.LayerNorm, compiler.MatMul},
    ),
    "quantised": (models.QUANTISED, [(3, 16), (1, 16)], {compiler.MatMul}),
}


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime


@pytest.mark.parametrize("backend", PLUGINS)
def test_it_passes_the_checks_of_its_day(backend):
    verdict = check_backend(backend, plugin=PLUGINS[backend], only=CHECKS, time_limit=math.inf)
    assert verdict.passed, str(verdict)


@pytest.mark.parametrize("backend", ["dinghy", "generator"])
def test_every_operator_that_it_is_given_comes_out_right(backend):
    verdict = check_backend(
        backend, plugin=PLUGINS[backend], only=["operators"], time_limit=math.inf
    )
    assert [result.state for result in verdict.results] == ["passed"], str(verdict)


@pytest.mark.parametrize(
    ("backend", "options"), [("dinghy", {}), ("onnxruntime", {"leave": "Sigmoid"})]
)
def test_an_example_shares_a_model_with_the_cpu(runtime, backend, options):
    runtime.register(PLUGINS[backend], options={backend: options})
    model = models.model_of(models.PERCEPTRON)
    network = runtime.load(model, backends=[backend, "cpu"])
    models.check(network, model, (3, 6), (1, 6), (40, 6))
    placed = {each.op: each.backend for each in network.report().placement}
    assert (placed["LeakyRelu"], placed["Sigmoid"]) == (backend, "cpu")


@pytest.mark.parametrize("work", WORK)
def test_the_onnxruntime_example_runs_whole_models(runtime, work):
    text, shapes, _ = WORK[work]
    runtime.register(moorage_onnxruntime)
    model = models.model_of(text)
    models.check(runtime.load(model, backends=["onnxruntime"]), model, *shapes)


@pytest.mark.parametrize("fixed", [False, True], ids=["open sizes", "fixed sizes"])
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("work", WORK)
def test_the_generator_gets_the_tasks_that_it_knows(runtime, work, terms, fixed):
    text, shapes, tasks = WORK[work]
    runtime.register(plugin := generator.Plugin(**TERMS[terms]), "generator")
    model = models.model_of(text)
    network = runtime.load(
        model, backends=["generator"], shapes={"x": shapes[0]} if fixed else None
    )
    models.check(network, model, *shapes[: 1 if fixed else None])
    assert plugin.tasks >= tasks


def test_the_generator_takes_long_sums(runtime):
    runtime.register(generator.Plugin(), "generator")
    model = models.model_of(models.LONG_SUMS)
    models.check(runtime.load(model, backends=["generator"]), model, (2, 9001), (1, 3))


def test_the_generator_reports_an_index_that_is_out_of_range(runtime):
    runtime.register(generator.Plugin(), "generator")
    network = runtime.load(models.model_of(models.TEXT), backends=["generator"])
    with pytest.raises(InputError):
        network.run({"x": np.int64([[1, 20]])})


def test_the_generator_trains_as_the_cpu_does(runtime):
    runtime.register(generator.Plugin(), "generator")
    model, x = models.model_of(models.PERCEPTRON), np.random.default_rng(0).random((5, 6), "f")
    losses = {}
    for backend in ("generator", "cpu"):
        settings = {"loss": "cross_entropy", "optimizer": SGD(0.5), "backends": [backend]}
        with Trainer(runtime, model, **settings) as trainer:
            losses[backend] = [trainer.step({"x": x}, np.arange(5) % 4) for _ in range(3)]
    assert losses["generator"] == pytest.approx(losses["cpu"], rel=1e-4)
    assert losses["cpu"][2] < losses["cpu"][0]
