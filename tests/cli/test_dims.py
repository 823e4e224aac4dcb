"""`--dim`, ranges in `--shape`, and the stream of shapes that `bench` then times."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorage
from moorage.cli.sizes import Sizes
from moorage.errors import InputError
from moorage.graph.values import Tensor
from tests.support import DIGITS
from tests.support.models import Builder

BENCH = ("bench", "m.onnx", "-b", "reference", "--seconds", 0)
ON_DIGITS = (DIGITS, "-b", "cpu", "--json")


def save_sum(a, b):
    graph = Builder()
    onnx.save(graph.model(y=graph.Add(graph.input("a", a), graph.input("b", b))), "m.onnx")


@pytest.fixture
def runs(monkeypatch):
    """The inputs' shapes in each run that was tried. `bench` goes on for 60, whatever the time."""
    tried, run = [], moorage.Network.run

    def noted(network, feeds):
        tried.append(tuple(feeds[name].shape for name in sorted(feeds)))
        return run(network, feeds)

    class Clock:
        @staticmethod
        def perf_counter():
            return len(tried) / 60

    monkeypatch.setattr(moorage.Network, "run", noted)
    monkeypatch.setattr("moorage.cli.timing.time", Clock)
    return tried


def stream(cli, *flags):
    return cli(*BENCH, "--seconds", 1, "--json", *flags).json


@pytest.mark.parametrize(
    ("flag", "batch"),
    [
        ("--dim=batch=3", 3),
        ("--dim=batch=1:5", 5),
        ("--dim=batch=2:9:3", 8),
        ("--shape=input=1:5x1x8x8", 5),
        ("--shape=input=(2:9:3, 1, 8, 8)", 8),
    ],
)
def test_run_and_plan_take_the_largest_size(cli, flag, batch):
    assert cli("run", *ON_DIGITS, flag).json["outputs"]["logits"]["shape"] == [batch, 10]
    fixed = f"--shape=input={batch}x1x8x8"
    for more in ((), ("--train", "sgd")):
        ranged = cli("plan", *ON_DIGITS, "--no-compare", flag, *more)
        assert ranged.json == cli("plan", *ON_DIGITS, "--no-compare", fixed, *more).json
        assert ("largest size" in ranged.err) == (":" in flag)


def test_a_file_must_lie_in_the_range(cli):
    np.save("x.npy", np.zeros((4, 1, 8, 8), np.float32))
    inside = cli("run", *ON_DIGITS, "-i", "x.npy", "--dim", "batch=1:8")
    assert inside.json["outputs"]["logits"]["shape"] == [4, 10]
    outside = cli("run", *ON_DIGITS, "-i", "x.npy", "--dim", "batch=1:3")
    assert outside.status == 1
    assert "1 to 3" in " ".join(outside.err.split())


def test_a_stream_is_seeded_and_gives_one_name_one_size(cli, runs):
    save_sum(("n", "length"), ("n", "length"))
    flags = ("--dim", "n=1:3", "--dim", "length=4:12:4")
    result, first = stream(cli, *flags), runs.copy()
    assert all(a == b for a, b in first)
    assert {a for a, _ in first} == {(n, length) for n in (1, 2, 3) for length in (4, 8, 12)}
    assert (result["stream"]["shapes"], result["stream"]["refused"]) == (9, 0)
    assert result["runs"] == len(first)
    runs.clear()
    stream(cli, *flags)
    assert runs == first


def test_a_range_in_one_shape_reaches_the_other_axes_of_its_name(cli, runs):
    save_sum(("n", "length"), ("n", "length"))
    stream(cli, "--shape", "a=1x2:4")
    assert set(runs) == {((1, length), (1, length)) for length in (2, 3, 4)}


def test_axes_with_no_name_vary_apart_and_refused_shapes_are_counted(cli, runs):
    save_sum((None,), (None,))
    result = stream(cli, "--shape", "a=2:3", "--shape", "b=2:3")
    refused = sum(a != b for a, b in runs)
    assert result["stream"]["refused"] == refused > 0
    assert result["stream"]["shapes"] == 2
    assert result["runs"] == len(runs) - refused


def test_a_given_input_settles_the_sizes_that_it_shares(cli, runs):
    save_sum(("n", 1), ("n", "length"))
    np.save("a.npy", np.zeros((3, 1), np.float32))
    stream(cli, "-i", "a=a.npy", "--dim", "n=1:8", "--dim", "length=1:2")
    assert set(runs) == {((3, 1), (3, 1)), ((3, 1), (3, 2))}


def test_a_stream_gives_the_worst_run_and_the_delayed_ones(cli):
    arguments = ("bench", DIGITS, "-b", "cpu", "--seconds", 0.05, "--dim", "batch=1:8")
    result = cli(*arguments, "--concurrency", 2, "--profile", "t.json", "--json").json
    assert result["profile"]["steps"]
    latency = result["latency_ms"]
    assert 0 < latency["median"] <= latency["p99"] <= latency["max"]
    assert latency["max"] >= 1e3 * result["first_run_seconds"]
    assert result["stream"]["delayed_runs"] == result["report"]["delayed_runs"]
    assert "specialise or compile" in cli(*arguments).out


def test_single_sizes_make_no_stream(cli, runs):
    save_sum(("n", "length"), ("n", "length"))
    assert stream(cli, "--dim", "n=2", "--dim", "length=5:5")["stream"] is None
    assert set(runs) == {((2, 5), (2, 5))}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ((*BENCH, "--dim", text), "--dim takes")
            for text in ("n", "=3", "n=", "n=8:1", "n=1:8:0", "n=-1", "n=1:", "n=1:2:3:4", "n=٣")
        ),
        ((*BENCH, "--dim", "n=" + "9" * 5000), "--dim takes"),
        ((*BENCH, "--shape", "a=8:1x2"), "--shape takes"),
        ((*BENCH, "--dim", "lenght=3"), "Did you mean 'length'"),
        (("plan", "m.onnx", "--train=sgd", "--dim", "lenght=3"), "Did you mean 'length'"),
        ((*BENCH, "--dim", "n=1:4"), "--dim length=..."),
        ((*BENCH, "--dim=length=2:3", "--dim=width=4:5"), "refused the first 1,000"),
        ((*BENCH, f"--dim=length=1:{10**17}", "--dim=n=99"), "too large"),
        (("plan", "table.csv", "--dim", "n=1"), "for models"),
    ],
)
def test_a_mistake_is_named(cli, arguments, message):
    save_sum(("n", "length"), ("n", "width"))
    ended = cli(*arguments)
    assert ended.status == 1
    assert message in " ".join(ended.err.split())


RANGES = st.builds(
    lambda least, span, step: range(least, least + span, step),
    st.integers(0, 30),
    st.integers(1, 90),
    st.integers(1, 12),
)


@given(RANGES, RANGES)
def test_an_axis_with_two_ranges_takes_the_sizes_in_both(first, second):
    inputs = {"x": Tensor("x", np.dtype(np.float32), ("n",))}
    sizes = Sizes({"x": (first,)}, {"n": second})
    if both := sorted(set(first) & set(second)):
        assert list(sizes.choices(inputs)["n"]) == both
    else:
        with pytest.raises(InputError, match="no size in common"):
            sizes.choices(inputs)
