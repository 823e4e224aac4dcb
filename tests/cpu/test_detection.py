"""The kernels of TopK and RoiAlign, and Einsum as a product."""

import numpy as np
import pytest

from moorage.errors import InputError
from tests.support.models import Builder, assert_close, oracle, single


@pytest.fixture
def cpu(runtime):
    return lambda model: runtime.load(model, backends=["cpu"])


@pytest.mark.parametrize(("axis", "largest"), [(1, 1), (1, 0), (-1, 1), (-1, 0)])
def test_top_k_is_a_stable_sort(cpu, axis, largest):
    graph, random = Builder(), np.random.default_rng(0)
    inputs = graph.input("x", ("a", "b", "c")), graph.input("k", (1,), np.int64)
    values, indices = graph.TopK(*inputs, axis=axis, largest=largest, outputs=2)
    network = cpu(graph.model(values=values, indices=indices))
    pool = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, *random.normal(size=40)])
    for _ in range(40):
        x = random.choice(pool, random.choice([1, 3, 17, 50, 200], 3, p=[0.2, 0.3, 0.3, 0.1, 0.1]))
        k = min(random.choice([1, 2, 5, 32, 33, 200]), x.shape[axis])
        ranks = np.searchsorted(np.unique(pool), x)  # which puts a NaN last
        order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
        outputs = network.run({"x": x, "k": np.array([k])})
        np.testing.assert_array_equal(outputs["indices"], order)
        assert outputs["values"].tobytes() == np.take_along_axis(x, order, axis).tobytes()


def regions(count, channels, **attributes):
    random = np.random.default_rng(count)
    x = random.standard_normal((2, channels, 30, 41), np.float32)
    corners = np.sort(random.uniform(-20, 100, (count, 2, 2)).astype(np.float32), axis=1)
    owners = random.integers(0, 2, count)
    bins = {"output_height": 3, "output_width": 4, "spatial_scale": 0.5}
    return single("RoiAlign", x, corners.reshape(-1, 4), owners, **bins, **attributes)


@pytest.mark.parametrize(
    ("count", "channels", "attributes"),
    [
        (60, 70, {}),
        (60, 3, {"sampling_ratio": 2}),
        (5, 19, {"coordinate_transformation_mode": "output_half_pixel"}),
        (60, 16, {"mode": "max"}),
    ],
)
def test_roi_align_agrees_with_onnxruntime(cpu, count, channels, attributes):
    model, feeds = regions(count, channels, **attributes)
    network = cpu(model)
    assert_close(network.run(feeds), oracle(model, feeds))
    assert any("Align Align" in step.label for step in network.profile(feeds).steps)


def test_roi_align_survives_any_box_and_refuses_a_missing_image(cpu):
    model, feeds = regions(60, 3)
    network, expected = cpu(model), oracle(model, feeds)
    feeds["x1"][:4] = [[np.nan] * 4, [-1e30, -1e30, 1e30, 1e30], [0, 0, np.inf, 9], [9, 9, 1, 1]]
    for name, result in network.run(feeds).items():
        assert_close(result[4:], expected[name][4:])
    feeds["x2"][7] = 2
    with pytest.raises(InputError, match=r"RoiAlign.*out of range"):
        network.run(feeds)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bchw,bkc->bkhw", (2, 5, 3, 4), (2, 6, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("abcd,dbe->eca", (2, 3, 4, 5), (5, 3, 6)),
        ("ijx,j->i", (3, 4, 2), (4,)),
        ("ij,jk->ki", (3, 1), (4, 2)),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_an_einsum_of_two_is_a_product(cpu, equation, left, right, constant):
    graph = Builder()
    a, b = (graph.random.standard_normal(shape, np.float32) for shape in (left, right))
    first = graph.constant(a) if constant else graph.input("a", [None] * a.ndim)
    second = graph.input("b", right if constant else [None] * b.ndim)
    network = cpu(graph.model(y=graph.Einsum(first, second, equation=equation)))
    feeds = {"b": b} if constant else {"a": a, "b": b}
    assert_close(network.run(feeds)["y"], np.einsum(equation, a, b))
    assert any(step.label.startswith("MatMul") for step in network.profile(feeds).steps)
