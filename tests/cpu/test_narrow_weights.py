"""Weights of 16, 8 and 4 bits on each instruction set."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import narrow
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.narrow import Blocks, Form

ROWS = (1, 2, 3, 15, 130)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def computes_in(network, feeds):
    return {step.dtype for step in network.profile(feeds).steps}


@settings(max_examples=8)
@given(narrow.forms(), st.integers(1, 700), st.integers(2, 90), st.booleans())
def test_products_by_narrow_weights(runtime, form, depth, columns, turned):
    model, exact = narrow.product(form, depth, columns, turned=turned)
    with runtime.load(model, backends=["cpu"]) as network:
        for x in (noise(rows, depth) for rows in ROWS):
            assert_close(network.run({"x": x})["y"], exact(x), 1e-5)
        assert form.kept in computes_in(network, {"x": x})


@pytest.mark.parametrize(
    ("form", "channels", "groups"),
    [(Form("int8"), 3, 1), (Form("uint4", zeros=True), 66, 2), (Form("bfloat16"), 70, 1)],
)
def test_convolutions_by_narrow_weights(runtime, form, channels, groups):
    model, plain = narrow.convolution(form, channels, groups)
    feeds = random_feeds(model)
    with runtime.load(model, backends=["cpu"]) as network:
        assert_close(network.run(feeds), oracle(plain, feeds), 1e-5)
        assert form.kept in computes_in(network, feeds)


def blocked(depth, columns, accuracy_level, **how):
    graph = Builder()
    weights = Blocks(graph, depth, columns, **how)
    model = graph.model(y=weights.multiply(graph.input("x", ("rows", depth)), accuracy_level))
    return model, weights.values.T


@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros"),
    [(96, 4, 32, False), (300, 4, 128, True), (40, 8, 16, False), (64, 8, 32, True)],
)
def test_rounded_rows_are_summed_exactly(runtime, depth, bits, block, zeros):
    model, weights = blocked(depth, 45, 4, bits=bits, block=block, zeros=zeros, extreme=True)
    with runtime.load(model, backends=["cpu"]) as network:
        for x in (noise(rows, depth) for rows in ROWS):
            x[-1], x[1:2, :block] = (-1) ** len(x), 0
            rounds = any("Round" in step.label for step in network.profile({"x": x}).steps)
            expected = (narrow.rounded(x, block) if rounds else x) @ weights
            assert_close(network.run({"x": x})["y"], expected.astype(np.float32), 2e-6)
        assert rounds or bits == 8
        assert_close(network.run({"x": x}), oracle(model, {"x": x}), 0.02)


@pytest.mark.parametrize("accuracy_level", [0, 3])
def test_rows_are_rounded_only_where_the_file_allows(run, accuracy_level):
    model, weights = blocked(96, 45, accuracy_level)
    for x in (noise(1, 96), noise(9, 96)):
        assert_close(run(model, {"x": x})["y"], x @ weights, 1e-5)


def test_rounding_hides_no_nan_or_infinity(run):
    model, _ = blocked(96, 45, 4)
    x = noise(4, 96)
    x[0, 5], x[1, 70], x[2] = np.nan, -np.inf, 1e-42
    y = run(model, {"x": x})["y"]
    assert not np.isfinite(y[:2]).any()
    assert np.isfinite(y[2:]).all()


def test_every_float16_is_widened_exactly(run):
    graph, halves = Builder(), np.arange(2**16, dtype=np.uint16).view(np.float16)[np.newaxis]
    model = graph.model(y=graph.MatMul(graph.input("x", (1, 1)), graph.Cast(halves, to=1)))
    np.testing.assert_array_equal(run(model, {"x": np.ones((1, 1), np.float32)})["y"], halves)


def layers(dtype):
    """The values are those of float16, whatever the type."""
    graph = Builder()

    def weight(*shape):
        return (noise(*shape) / 8).astype(np.float16).astype(dtype)

    x = graph.input("x", (1, 16, 6, 5), dtype)
    y = graph.Relu(graph.Add(graph.Conv(x, weight(16, 16, 3, 3), weight(16), pads=[1] * 4), x))
    levels = graph.random.integers(0, 256, (21, 15, 16), np.uint8)
    given = {"K": 480, "N": 21, "block_size": 32, "domain": "com.microsoft"}
    y = graph.MatMulNBits(graph.Flatten(y), levels, weight(21, 15), **given)
    return graph.model(y=graph.Gemm(y, weight(21, 7), weight(7))), {"x": weight(1, 16, 6, 5)}


def test_a_float16_model_rounds_as_it_stores(runtime):
    (model, feeds), exact = layers(np.float16), oracle(*layers(np.float32))["y"]
    with runtime.load(model, backends=["cpu"]) as network:
        assert_close(network.run(feeds)["y"], exact.astype(np.float16), 2e-3)
        steps = network.profile(feeds).steps
    assert any(step.label == "Conv+Add+Relu Product" for step in steps)
    assert "int4" in {step.dtype for step in steps}
