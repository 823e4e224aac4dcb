"""Plugins add operators: as other operators, as formulas or in NumPy."""

import runpy
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import moorage
from moorage.errors import (
    FallbackWarning,
    InputError,
    ModelError,
    PluginError,
    StateError,
    UnsupportedError,
)
from moorage.plugins import Capabilities, NumPyBackend, Operator
from moorage.testing import check_operators
from tests.support import ROOT
from tests.support.models import Builder, assert_close, oracle

EXAMPLE = ROOT / "examples/plugin-operator/moorage_snake.py"


@pytest.fixture
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


def plugin(*operators):
    return SimpleNamespace(moorage_operators=moorage.hookimpl(lambda: list(operators)))


def example():
    return SimpleNamespace(moorage_operators=runpy.run_path(EXAMPLE)["moorage_operators"])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def model_of(op, domain="test", **attributes):
    """The operator between two others, with a symbolic batch and no type stated after the input."""
    graph = Builder()
    x = graph.Neg(graph.input("x", ("batch", 6)))
    return graph.model(y=graph.Relu(graph.node(op, x, domain=domain, **attributes)))


def test_the_example_fuses_and_serves_every_batch(runtime, backend):
    assert len(EXAMPLE.read_text().splitlines()) < 25
    runtime.register(example(), "snake")
    model = model_of("Snake", "com.example", alpha=0.5)
    network = runtime.load(model, backends=[backend], strict=True)
    assert network.outputs["y"].shape == ("batch", 6)
    for batch in (3, 1, 17):
        x = noise(batch, 6)
        assert_close(network.run({"x": x})["y"], np.maximum(-x + np.sin(-x / 2) ** 2 * 2, 0))
    assert len(network.profile({"x": x}).steps) == 1


def test_an_operator_comes_and_goes_with_its_plugin_in_one_runtime(runtime):
    model = model_of("Snake", "com.example")
    runtime.register(example(), "snake")
    assert runtime.plugins["snake"].operators == ("com.example.Snake",)
    network = runtime.load(model, backends=["cpu"])
    with moorage.Runtime() as other, pytest.raises(UnsupportedError, match="Snake"):
        other.load(model)
    with pytest.raises(StateError, match="in use"):
        runtime.deregister("snake")
    network.unload()
    runtime.deregister("snake")
    with pytest.raises(UnsupportedError) as refusal:
        runtime.load(model)
    assert str(refusal.value).count("Snake") == 1
    assert "Relu" not in str(refusal.value)


def test_a_missing_operator_is_named_once_when_it_gives_the_output(runtime):
    graph = Builder()
    model = graph.model(y=graph.Snake(graph.input("x", ("batch",)), domain="com.example"))
    with pytest.raises(UnsupportedError, match="No backend can run") as refusal:
        runtime.load(model)
    assert str(refusal.value).count("Snake") == 1


def test_a_clash_fails_the_later_plugin(runtime):
    def twice(domain, name, opsets=None):
        return plugin(Operator(domain, name, elementwise=lambda f, x: x * 2, opsets=opsets))

    runtime.register(twice("test", "A", range(1, 3)), "first")
    runtime.register(twice("test", "A", range(3, 9)), "later versions")
    with pytest.raises(PluginError, match=r"'test\.A', which is taken by plugin 'first'"):
        runtime.register(twice("test", "A", range(2, 3)), "second")
    with pytest.raises(PluginError, match="'Relu', which is taken by Moorage"):
        runtime.register(twice("", "Relu"), "second")
    assert "second" not in runtime.plugins


def centred_twice(x):
    return np.tile(x - x.mean(1, keepdims=True), (2, 1))


def doubled_shape(x):
    return [(x.dtype, (2 * x.shape[0], x.shape[1]))]


def by_expansion(graph, x):
    centred = graph.Sub(x, graph.ReduceMean(x, [1]))
    return graph.Concat(centred, centred, axis=0)


def by_formulas(f, x):
    rows, width = x.shape

    def mean(at):
        return f.reduce("add", [width], lambda k: x[at[0], k[0]]) / f.size(width, x.dtype)

    means = f.temporary(x.dtype, [rows], mean)
    return lambda at: x[at[0] % f.size(rows), at[1]] - means[at[0] % f.size(rows)]


WAYS = {
    "expand": {"expand": by_expansion},
    "formulas": {"formulas": by_formulas, "infer": doubled_shape},
    "numpy": {"numpy": centred_twice, "infer": doubled_shape},
}


@pytest.mark.parametrize("way", ["expand", "formulas"])
def test_operators_and_formulas_run_on_code_generators(runtime, backend, way):
    runtime.register(plugin(Operator("test", "Op", **WAYS[way])), "test")
    network = runtime.load(model_of("Op"), backends=[backend], strict=True, dims={"batch": (2, 40)})
    assert network.outputs["y"].shape[1] == 6
    for batch in (3, 40, 17):
        x = noise(batch, 6)
        assert_close(network.run({"x": x})["y"], np.maximum(centred_twice(-x), 0))
    if runtime.backends[backend].capabilities.symbolic_sizes:
        assert network.report().delayed_runs == 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_every_way_runs_on_reference(runtime, way):
    runtime.register(plugin(Operator("test", "Op", **WAYS[way])), "test")
    network, x = runtime.load(model_of("Op"), backends=["reference"]), noise(3, 6)
    assert_close(network.run({"x": x})["y"], np.maximum(centred_twice(-x), 0))


def test_a_numpy_function_is_a_reported_step_in_planned_memory(runtime):
    runtime.register(plugin(Operator("test", "Op", **WAYS["numpy"])), "test")
    with pytest.warns(FallbackWarning):
        network = runtime.load(
            model_of("Op"), backends=["cpu", "reference"], dims={"batch": (3, 5)}
        )
    for x in (noise(3, 6), noise(5, 6)):
        assert_close(network.run({"x": x})["y"], np.maximum(centred_twice(-x), 0))
    report = network.report()
    assert [placed.op for placed in report.fallbacks] == ["Op"]
    assert not report.unplanned
    with pytest.raises(UnsupportedError, match="NumPy function"):
        runtime.load(model_of("Op"), backends=["cpu"])


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_numpy_function_may_give_a_size_that_depends_on_the_data(runtime):
    kept = Operator("test", "Op", numpy=lambda x: x[x > 0], infer=lambda x: [(x.dtype, [None])])
    runtime.register(plugin(kept), "test")
    x = noise(3, 6)
    assert_close(runtime.load(model_of("Op")).run({"x": x})["y"], -x[x < 0])


def test_a_formula_cannot_read_outside_its_input(runtime):
    def shifted(f, x):
        return lambda at: x[at[0] - 10**9, at[1] + 1]

    def looked_up(f, x):
        return lambda at: x[f.checked(x[at] * 1000, x.shape[0]), at[1]]

    operators = Operator("test", "A", formulas=shifted), Operator("test", "B", formulas=looked_up)
    runtime.register(plugin(*operators), "test")
    x = -abs(noise(2, 6))
    y = runtime.load(model_of("A"), backends=["cpu"]).run({"x": x})["y"]
    assert_close(y, -x[[0, 0]][:, [1, 2, 3, 4, 5, 5]])
    with pytest.raises(InputError, match="out of range"):
        runtime.load(model_of("B"), backends=["cpu"]).run({"x": x})


@pytest.mark.parametrize(
    ("meaning", "error", "message"),
    [
        ({"expand": lambda graph, x: 1 / 0}, PluginError, "'test' raised ZeroDivisionError"),
        ({"expand": lambda graph, x: 3}, PluginError, "must give tensors"),
        ({"expand": lambda graph, x: graph.Op(x, domain="test")}, ModelError, "by itself"),
        ({"expand": lambda graph, x, y: x}, UnsupportedError, "missing a required input: 'y'"),
        ({"elementwise": lambda f, x: "x"}, PluginError, "must give an element"),
        ({"formulas": lambda f, x: lambda at: x[0]}, PluginError, "has 2 dimensions"),
        ({"numpy": lambda x: x[:1]}, PluginError, r"gave the shape \(1, 6\)"),
        ({"numpy": lambda x: x.fill(0)}, PluginError, "read-only"),
    ],
)
@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_faulty_operator_is_blamed(runtime, meaning, error, message):
    runtime.register(plugin(Operator("test", "Op", **meaning)), "test")
    with pytest.raises(error, match=message):
        runtime.load(model_of("Op"), backends=["cpu", "reference"]).run({"x": noise(2, 6)})


def test_an_attribute_that_the_meaning_lacks_is_refused_by_name(runtime):
    runtime.register(example(), "snake")
    with pytest.raises(UnsupportedError, match="unexpected attribute 'beta'"):
        runtime.load(model_of("Snake", "com.example", beta=1.0))


def accelerator(key, function, declares):
    class Whole(NumPyBackend):
        id = "whole"
        operators = {key: function}  # noqa: RUF012

    return SimpleNamespace(
        moorage_backends=moorage.hookimpl(lambda: [Whole()]),
        moorage_capabilities=moorage.hookimpl(lambda: Capabilities(composite_operators=declares)),
    )


def placed_whole(network):
    return [placed.op for placed in network.report().placement if placed.backend == "whole"]


def test_any_backend_may_claim_a_plugins_operator_in_its_turn(runtime):
    runtime.register(plugin(Operator("test", "Op", expand=by_expansion)), "test")
    whole = accelerator("test.Op", lambda x, *, out: np.copyto(out, centred_twice(x)), False)
    runtime.register(whole, "whole")
    network = runtime.load(model_of("Op"), backends=["whole", "cpu"])
    assert placed_whole(network) == ["Op"]
    for x in (noise(3, 6), noise(4, 6)):
        assert_close(network.run({"x": x})["y"], np.maximum(centred_twice(-x), 0))
    assert runtime.load(model_of("Op"), backends=["cpu", "whole"]).backends == ("cpu",)


@pytest.mark.parametrize("declares", [False, True])
def test_a_backend_that_declares_it_sees_attention_whole(runtime, declares):
    def attention(q, k, v, *, out, **attributes):
        weights = np.exp(q @ k.swapaxes(2, 3) / 2)
        out[...] = weights / weights.sum(3, keepdims=True) @ v

    runtime.register(accelerator("Attention", attention, declares), "whole")
    graph = Builder(23)
    x = graph.input("x", (1, 2, "length", 4))
    model = graph.model(y=graph.Attention(x, x, x))
    network = runtime.load(model, backends=["whole"] if declares else ["whole", "cpu"])
    assert placed_whole(network) == ["Attention"] * declares
    for feeds in ({"x": noise(1, 2, 3, 4)}, {"x": noise(1, 2, 5, 4)}):
        assert_close(network.run(feeds), oracle(model, feeds))


@pytest.mark.parametrize("declares", [False, True])
def test_a_backend_that_declares_it_sees_a_models_function_whole(runtime, declares):
    def function(name, body):
        text = f'<domain: "test", opset_import: ["": 17, "test": 1]> {name} {body}'
        return onnx.parser.parse_function(text)

    model = model_of("Outer", slope=0.25)
    inner = "<slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    outer = "<slope> (a) => (c) { b = test.Inner <slope: float = @slope> (a)  c = Abs(b) }"
    model.functions.extend([function("Inner", inner), function("Outer", outer)])

    def leaky(x, *, out, slope):
        np.maximum(x, x * slope, out=out)

    runtime.register(accelerator("test.Inner", leaky, declares), "whole")
    network, feeds = runtime.load(model, backends=["whole", "cpu"]), {"x": noise(3, 6)}
    assert placed_whole(network) == ["Inner"] * declares
    assert_close(network.run(feeds), oracle(model, feeds))


def test_the_kit_passes_the_example_and_finds_a_wrong_meaning():
    verdict = check_operators(example(), backends=["cpu", "reference"])
    assert str(verdict).startswith("passed   com.example.Snake  1 case on cpu, reference")
    cases = runpy.run_path(EXAMPLE)["cases"]
    wrong = Operator("com.example", "Snake", elementwise=lambda f, x, alpha: x, cases=cases)
    (failure,) = check_operators(plugin(wrong), backends=["reference"]).failures
    assert "Case 1, with fixed sizes, on 'reference': output 0 differs" in failure.detail
