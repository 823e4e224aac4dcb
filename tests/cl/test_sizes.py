"""One program serves every shape, and picks each step's kernel by the shape alone."""

import json

import numpy as np
import pytest

from moorage_cl import _program
from moorage_cl._device import Limits
from moorage_cl._ranking import TileRule, _shortlist, ranked
from moorage_cl._tiles import Sizes
from tests.cl.cases import PADS, convolution, product
from tests.cl.devices import POSES, backend_of, cl_runtime
from tests.compilation.networks import decoder, detector, encoder
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.networks import Case

OPEN_PRODUCT = product(("n", 32), (32, 32))


def folds():
    graph = Builder(opset=18)
    x = graph.input("x", ("n", "m"))
    return graph.model(graph.ReduceSum(graph.Softmax(x), [0]), graph.ReduceMax(x, [1]))


@pytest.fixture
def picks(monkeypatch):
    """For each run, the dispatch, the tile, the width of indices and the group of each launch."""
    seen, call = [], _program.BoundProgram.__call__

    def spy(program):
        seen.append(
            [
                (at, program._candidates[at].tiles[tile], wide, kernel._group_size)
                for at, tile, wide, kernel in zip(*program._picks, program._kernels, strict=True)
            ]
        )
        call(program)

    monkeypatch.setattr(_program.BoundProgram, "__call__", spy)
    return seen


def check(network, model, tolerance=1e-5, **sizes):
    feeds = random_feeds(model, **sizes)
    assert_close(outputs := network.run(feeds), oracle(model, feeds), tolerance)
    return b"".join(output.tobytes() for output in outputs.values())


def test_a_product_changes_its_tile_with_no_compiler_and_whatever_ran_before(picks):
    model, results = product(("n", 256), (256, 256)), []
    with cl_runtime("gpu") as runtime:
        for order in ((1, 70, 5000), (5000, 1, 70)):
            with runtime.load(model, backends=["cl"]) as network:
                results.append({n: check(network, model, n=n) for n in order})
                assert network.report().delayed_runs == 1
    assert results[0] == results[1]
    assert picks[0] != picks[2] == picks[3]


@pytest.mark.full
def test_folds_and_rows_change_their_groups_within_one_program(picks):
    model = folds()
    with cl_runtime("gpu") as runtime:
        network = runtime.load(model, backends=["cl"], dims={"n": (2, 1100), "m": (2, 1100)})
        for n, m in ((3, 5), (70, 300), (1100, 64), (2, 1100)):
            check(network, model, n=n, m=m)
        assert network.report().delayed_runs == 0
    assert len({tuple(launches) for launches in picks}) == 4


@pytest.mark.full
def test_winograd_is_picked_by_the_shape(picks, monkeypatch):
    monkeypatch.setitem(POSES, "tiny gpu", POSES["small gpu"] | {"compute_units": 1})
    model = convolution(("n", 64, 8, 8), (64, 64, 3, 3), residual=True, pads=PADS)
    with cl_runtime("tiny gpu") as runtime:
        network = runtime.load(model, backends=["cl"])
        for n in (1, 16, 15):
            check(network, model, 3e-5, n=n)
        assert network.report().delayed_runs == 1
        steps = network.profile(random_feeds(model, n=1)).steps
    assert [len(launches) - len(picks[0]) for launches in picks[:3]] == [0, 3, 0]
    assert [step.seconds for step in steps if "winograd" in step.label] == [0] * 4


@pytest.mark.parametrize(("dims", "delayed"), [({"n": (1, 200)}, 0), (None, 2)])
def test_wide_indices_are_built_ahead_only_for_a_range(picks, monkeypatch, dims, delayed):
    monkeypatch.setattr(_program, "NARROW_INDICES", 100 * 32 * 4)
    with cl_runtime("avx2", cache_dir="") as runtime:
        network = runtime.load(OPEN_PRODUCT, backends=["cl"], dims=dims)
        for n in (99, 100, 3):
            check(network, OPEN_PRODUCT, n=n)
        assert network.report().delayed_runs == delayed
    assert [wide for ((_, _, wide, _),) in picks] == [False, True, False]


def test_a_table_of_numbers_follows_the_shape(monkeypatch):
    monkeypatch.setitem(POSES, "limited", {"argument_bytes": 64})
    with cl_runtime("limited") as runtime:
        network = runtime.load(OPEN_PRODUCT, backends=["cl"])
        for n in (9, 2, 30):
            check(network, OPEN_PRODUCT, n=n)


def test_a_tuning_file_is_obeyed_at_its_own_size_and_delays_no_run(picks, tmp_path):
    file = tmp_path / "tuning.json"
    with cl_runtime("avx2", cache_dir="", tuning_file=file) as runtime:
        device = backend_of(runtime).device
        choices = {"1x7x32x32 window=none dense=11": {"level": "rapid", "tile": [12]}}
        devices = {f"{device.name} | {device.driver}": choices}
        file.write_text(json.dumps({"format": 1, "devices": devices}))
        network = runtime.load(OPEN_PRODUCT, backends=["cl"], dims={"n": (1, 20)})
        for n in (6, 7, 8):
            check(network, OPEN_PRODUCT, n=n)
        assert network.report().delayed_runs == 0
    assert [tile.rows for ((_, tile, _, _),) in picks] == [6, 12, 6]


def test_tuning_times_each_shape_that_runs(tmp_path):
    file = tmp_path / "tuning.json"
    with cl_runtime("avx2", tuning="rapid", tuning_file=file) as runtime:
        network = runtime.load(OPEN_PRODUCT, backends=["cl"])
        for n in (5, 9):
            check(network, OPEN_PRODUCT, n=n)
    (choices,) = json.loads(file.read_text())["devices"].values()
    assert list(choices) == [f"1x{n}x32x32 window=none dense=11" for n in (5, 9)]


@pytest.mark.parametrize(
    ("pixels", "columns", "depth"), [(3136, 64, 576), (196, 1024, 256), (49, 512, 4608)]
)
def test_a_menu_is_near_the_best_tile_at_every_batch(pixels, columns, depth):
    limits = Limits(vector_width=1, doubles=True, **POSES["gpu"])
    batches = [Sizes(1, pixels * batch, columns, depth) for batch in (1, 2, 8, 32, 128)]
    menu, tiles = _shortlist(batches[0], batches[-1], limits), ranked(batches[0], limits)
    ours, best = (TileRule([t] * 5, limits).cycles(np.array(batches)).min(1) for t in (menu, tiles))
    assert len(menu) <= 4
    assert (ours / best).max() < 1.25


@pytest.mark.full
@pytest.mark.parametrize("pose", ["gpu", "small gpu"])
@pytest.mark.parametrize(
    ("model", "stream"),
    [
        (encoder, [{"batch": b, "length": n} for b, n in [(1, 9), (1, 1), (3, 2), (2, 300)]]),
        (detector, [{"height": h, "width": w} for h, w in [(32, 48), (4, 4), (100, 100)]]),
        (decoder, [{"new": new, "old": old} for new, old in [(7, 0), (1, 7), (3, 300)]]),
    ],
)
def test_a_gpus_kernels_need_one_variant(pose, model, stream):
    with cl_runtime(pose) as runtime:
        network = runtime.load(model(), backends=["cl"])
        for sizes in stream:
            Case(model(), **sizes).check(network)
        assert network.report().delayed_runs == 1
