"""Each kernel agrees with onnxruntime, on each kind of device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import InputError, UnsupportedError
from moorage_cl import _driver, _products, _winograd
from moorage_cl._ranking import ranked
from moorage_cl._tiles import TILES, Sizes, Strip
from tests.cl.cases import CASES, PADS, case, convolution, lookup, product
from tests.cl.devices import POSES, agree, backend_of, cl_runtime
from tests.support.attention import attended, causal_feeds, shared_attention
from tests.support.models import assert_close, oracle, random_feeds, single

QUICK = {
    "itself": ("stem", "groups", "flipped filters", "depthwise", "gelu layer", "padded mean"),
    "gpu": ("residual 3x3", "masked attention", "layer norm", "long sum"),
}


def poses_and_cases():
    for pose in POSES:
        for name in CASES:
            quick = name in QUICK.get(pose, ())
            yield pytest.param(pose, name, marks=() if quick else pytest.mark.full)


@pytest.fixture(scope="module")
def runtime():
    with cl_runtime() as runtime:
        yield runtime


@pytest.mark.parametrize(("pose", "name"), list(poses_and_cases()))
@pytest.mark.sample(6)
def test_kernel_agrees_with_onnxruntime(pose, name):
    with cl_runtime(pose) as runtime:
        agree(runtime, *case(name))


@pytest.mark.full
@pytest.mark.parametrize("tile", [*TILES, Strip(4), Strip(12)], ids=lambda t: str(tuple(t)))
def test_every_tile_computes_the_same(tile, monkeypatch):
    monkeypatch.setattr(_products, "shortlist", lambda *_: (tile,))
    with cl_runtime("avx2" if isinstance(tile, Strip) else "gpu") as runtime:
        agree(runtime, convolution((2, 68, 9, 8), (68, 68, 3, 3), residual=True, pads=PADS))


@pytest.mark.parametrize("group_size", [1, 3, 16, 64, 100, 1024])
@pytest.mark.parametrize("local_bytes", [1024, 16384, 49152])
def test_the_rule_keeps_within_a_devices_limits(group_size, local_bytes):
    from moorage_cl._device import Limits

    limits = Limits(
        kind="gpu",
        compute_units=4,
        group_size=group_size,
        local_bytes=local_bytes,
        vector_width=1,
        doubles=False,
    )
    tiles = ranked(Sizes(1, 3136, 64, 576), limits)
    assert tiles
    assert all(t.group_size <= group_size and t.local_bytes <= local_bytes for t in tiles)


def test_a_kernel_that_the_driver_holds_to_small_groups_is_built_again(monkeypatch):
    sizes = []

    def fits(kernel):
        sizes.append(kernel._group_size)
        return kernel._group_size <= 32

    monkeypatch.setattr(_driver.Kernel, "fits", fits)
    with cl_runtime("gpu") as runtime:
        agree(runtime, *single("Neg", np.arange(200, dtype=np.float32)))
    assert sizes[:3] == [128, 64, 32]


@pytest.mark.parametrize(
    "attributes",
    [{"pads": PADS, "residual": True}, {"pads": [0, 2, 1, 0], "inner": True}],
    ids=["same", "uneven"],
)
@pytest.mark.sample(1)
def test_winograd_agrees_and_can_be_turned_off(attributes, monkeypatch):
    used, launches = [], _winograd.launches
    monkeypatch.setattr(_winograd, "pays", lambda task, limits: True)
    monkeypatch.setattr(_winograd, "launches", lambda *given: used.append(1) or launches(*given))
    model = convolution((2, 36, 9, 7), (36, 36, 3, 3), **attributes)
    with cl_runtime() as runtime:
        agree(runtime, model, winograd=False)
        assert not used
        agree(runtime, model, tolerance=3e-5)
        assert used


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_random_convolutions_agree(runtime, data):
    def draw(least, most, count):
        return data.draw(st.lists(st.integers(least, most), min_size=count, max_size=count))

    images, groups = draw(1, 3, 2)
    (inputs, outputs), kernel, dilations = draw(1, 35, 2), draw(1, 3, 2), draw(1, 2, 2)
    model = convolution(
        (images, groups * inputs, *draw(5, 9, 2)),
        (groups * (outputs + 16), inputs, *kernel),
        group=groups,
        dilations=dilations,
        strides=draw(1, 3, 2),
        pads=draw(0, 3, 4),
    )
    agree(runtime, model)


@pytest.mark.parametrize("pose", ["itself", "gpu"])
def test_a_tensor_aligned_only_to_its_element_is_read_and_written_right(pose):
    model = product((8, 32), (32, 32))
    feeds = random_feeds(model)
    ((name, expected),) = oracle(model, feeds).items()
    x, y = np.zeros((2, 260), np.float32)[:, 1:257].reshape(2, 8, 32)
    x[...] = feeds["x"]
    with cl_runtime(pose) as runtime:
        runtime.load(model, backends=["cl"]).bind({"x": x}, {name: y}).run()
    assert_close(y, expected)


def test_an_infinity_does_not_leak_through_padding(runtime):
    model = convolution((1, 3, 6, 6), (4, 3, 3, 3), pads=PADS)
    feeds = random_feeds(model)
    feeds["x"][0, 0, 0, 0] = np.inf
    agree(runtime, model, feeds)


def test_integer_division_never_traps(runtime):
    least = np.iinfo(np.int32).min
    model, feeds = single("Div", np.int32([least, 7, -7]), np.int32([-1, 0, 2]))
    (quotient,) = runtime.load(model, backends=["cl"]).run(feeds).values()
    assert quotient.tolist() == [least, 0, -3]


def test_an_index_out_of_range_fails_only_its_own_run(runtime):
    model = lookup()
    network = runtime.load(model, backends=["cl"])
    with pytest.raises(InputError, match="Gather"):
        network.run({"i": np.full((2, 3), 1 << 40)})
    feeds = random_feeds(model)
    assert_close(network.run(feeds), oracle(model, feeds))


@pytest.mark.parametrize(
    ("op", "inputs"),
    [("Neg", [np.ones(3)]), ("Pow", [np.arange(3)] * 2), ("ReduceL2", [np.arange(3)])],
)
def test_doubles_are_refused_where_the_device_has_none(op, inputs):
    model, _ = single(op, *inputs)
    with cl_runtime("small gpu") as runtime:
        assert "float64" not in runtime.backends["cl"].capabilities.dtypes
        with pytest.raises(UnsupportedError, match="has no float64"):
            runtime.load(model, backends=["cl"])


@pytest.mark.full
@pytest.mark.parametrize("name", ["residual 3x3", "depthwise", "softmax", "long sum"])
def test_wide_indices_compute_the_same(name, monkeypatch):
    monkeypatch.setattr("moorage_cl._program.NARROW_INDICES", 0)
    with cl_runtime("gpu") as runtime:
        network = runtime.load(case(name)[0], backends=["cl"])
        agree(runtime, *case(name))
        assert all("typedef long index" in s for s in backend_of(runtime).linker.library._programs)
        network.unload()


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("Neg", [(9_000_000,)]),
        ("ReduceMax", [(200_000,)]),
        ("Softmax", [(70_000, 3)]),
        ("Softmax", [(2, 300_000)]),
        ("MatMul", [(70_000, 2, 3), (70_000, 3, 2)]),
        ("Sum", [[3 if n >> axis & 1 else 1 for axis in range(6)] for n in range(64)]),
    ],
    ids=["points", "terms", "rows", "columns", "batches", "operands"],
)
def test_counts_past_the_usual_limits_of_drivers(runtime, op, shapes):
    random = np.random.default_rng(0)
    agree(runtime, *single(op, *(random.random(s, np.float32) for s in shapes)), tolerance=1e-4)


@pytest.mark.parametrize("pose", ["itself", pytest.param("gpu", marks=pytest.mark.full)])
def test_attention_over_shared_heads(pose):
    model = shared_attention(6, 2, 20, 12, guarded=True)
    with cl_runtime(pose) as runtime:
        network = runtime.load(model, backends=["cl"])
        for queries, keys, hidden, blind in (
            (1, 150, -np.inf, False),
            (1, 3000, -np.inf, False),
            (1, 300, -np.inf, True),
            (70, 70, -np.inf, True),
            (20, 90, -1e30, True),
        ):
            feeds = causal_feeds(model, 2, queries, keys, hidden, blind)
            assert_close(network.run(feeds)["y"], np.nan_to_num(attended(feeds)), 1e-5)
        assert "Expand+" in network.profile(feeds).steps[0].label
