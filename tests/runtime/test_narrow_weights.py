"""The promises hold for weights of 16, 8 and 4 bits: on any backend, shape, allocator and file."""

import numpy as np
import pytest

import moorage
from moorage.errors import InputError
from tests.release.v0_1_0 import generator
from tests.support import narrow
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.narrow import Blocks, Form
from tests.support.networks import Audited

FORMS = [Form("int4", 32), Form("uint8", zeros=True), Form("float16"), Form("bfloat16")]
BACKENDS = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cl", marks=pytest.mark.full)], indirect=True
)
IDS = np.array([5, 199, -200, 0, 31, 32, 7, 8, 9, 100, 101])


@pytest.fixture
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


def blocked_decoder(accuracy_level=0, **how):
    """As onnxruntime-genai's builder ties its weights."""
    graph = Builder(21)
    weights = Blocks(graph, 64, 200, **how)
    rows = graph.Tanh(weights.gather(graph.input("ids", ("tokens",), np.int64)))
    model = graph.model(y=weights.multiply(rows, accuracy_level))
    return model, lambda ids: np.tanh(weights.values[ids]) @ weights.values.T


DECODERS = {
    **{form.dtype: (lambda form=form: narrow.decoder(form), 1e-5) for form in FORMS},
    "float32, written twice": (lambda: narrow.decoder(Form("float32")), 1e-5),
    "MatMulNBits": (lambda: blocked_decoder(zeros=True), 1e-5),
    "MatMulNBits, rounding": (lambda: blocked_decoder(4), 0.02),
}


@BACKENDS
@pytest.mark.parametrize("name", DECODERS)
def test_tied_weights_are_stored_once_through_swaps_and_shapes(runtime, backend, name):
    make, tolerance = DECODERS[name]
    model, exact = make()
    runtime.set_allocator(backend, first := Audited())
    network = runtime.load(model, backends=[backend], dims={"tokens": (1, 16)}, strict=True)
    stored = sum(len(each.raw_data) for each in model.graph.initializer) / (1 + ("twice" in name))
    assert network.report().memory[backend].weight_bytes <= 1.3 * stored  # 200 columns are padded
    before = [network.run({"ids": IDS[:count]})["y"] for count in (1, 11, 2)]
    runtime.set_allocator(backend, second := Audited())
    first.assert_empty()
    allocations = second.allocations
    for scores in before:
        ids = IDS[: len(scores)]
        assert_close(scores, exact(ids), tolerance)
        assert np.array_equal(network.run({"ids": ids})["y"], scores)
    assert (second.allocations, network.report().delayed_runs) == (allocations, 0)


@BACKENDS
@pytest.mark.parametrize("name", DECODERS)
def test_plans_are_at_the_bound(runtime, backend, name):
    network = runtime.load(DECODERS[name][0]()[0], backends=[backend], dims={"tokens": 64})
    assert all(arena.plan.size <= arena.plan.lower_bound + 64 for arena in network.report().arenas)


@BACKENDS
def test_a_compiled_file_keeps_them_narrow(runtime, backend, tmp_path):
    (model, exact), path = blocked_decoder(4), tmp_path / "decoder.moorage"
    runtime.compile(model, path, backends=[backend], dims={"tokens": (1, 16)})
    network = runtime.load_compiled(path, strict=True)
    assert_close(network.run({"ids": IDS})["y"], exact(IDS), 0.02)
    assert network.report().memory[backend].weight_bytes < 200 * 64


@pytest.mark.parametrize("name", DECODERS)
def test_the_released_generator_gets_float32(runtime, name):
    runtime.register(generator.Plugin(), "generator")
    model, exact = DECODERS[name][0]()
    network = runtime.load(model, backends=["generator"])
    assert_close(network.run({"ids": IDS[:3]})["y"], exact(IDS[:3]), 1e-5)


@BACKENDS
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.dtype)
def test_a_table_stays_narrow_and_checks_its_indices(runtime, backend, form):
    graph = Builder(21)
    table, values = narrow.narrow(graph, form, (200, 90), 0)
    model = graph.model(y=graph.Gather(table, graph.input("ids", (None, 2), np.int32)))
    network, ids = runtime.load(model, backends=[backend]), np.int32(IDS[:6].reshape(3, 2))
    assert np.array_equal(network.run({"ids": ids})["y"], values[ids])
    assert network.report().memory[backend].weight_bytes <= 1.25 * model.ByteSize()
    with pytest.raises(InputError, match="out of range"):
        network.run({"ids": ids + 1})


def test_weights_that_differ_in_one_place_are_not_tied(runtime):
    graph = Builder()
    table = graph.random.normal(size=(40, 8)).astype(np.float32)
    head = table.T.copy()
    head[7, 9] += 1
    rows = graph.Gather(table, graph.input("ids", (1,), np.int64))
    model, feeds = graph.model(y=graph.MatMul(rows, head)), {"ids": np.array([9])}
    assert_close(runtime.load(model, backends=["cpu"]).run(feeds), oracle(model, feeds), 1e-6)


@pytest.mark.parametrize(
    ("sizes", "attributes"),
    [
        ((24,), {"axis": 0}),
        ((24, 2), {"axis": 1, "block_size": 8}),
        ((4, 16), {"axis": 0, "block_size": 6}),
    ],
    ids=["a scale for each step", "blocks across channels", "blocks that split words"],
)
def test_other_arrangements_of_scales_are_widened(runtime, sizes, attributes):
    graph = Builder(21)
    levels = graph.random.integers(-128, 128, (24, 16), np.int8)
    weights = graph.DequantizeLinear(levels, graph.weight(*sizes), **attributes)
    model = graph.model(y=graph.MatMul(graph.input("x", (3, 24)), weights))
    feeds = random_feeds(model)
    assert_close(runtime.load(model, backends=["cpu"]).run(feeds), oracle(model, feeds), 1e-5)
