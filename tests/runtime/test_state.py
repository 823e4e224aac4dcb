"""Memory that lasts between runs: caches, recurrent state, and what users do with them."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import moorage
from moorage.errors import (
    InputError,
    OutOfMemoryError,
    StateError,
    UnsupportedError,
)
from moorage.memory import Limit, Track
from moorage_cpu import HostAllocator
from tests.support import shared_file
from tests.support.decoders import FORMS, STATE, WORDS, Oracle, decoder, feeds, say
from tests.support.models import Builder, session

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TURNS = ([3, 1, 4, 1, 5], [9], [2], [6])
ONE = {"batch": 1}


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=["cpu", "cl", "ort_operators"]) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def chat():
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        yield runtime.load(
            decoder("concat", 1), backends=["cpu"], dims=ONE, state=STATE, concurrency=2
        )


def accumulator(shape=(1, 4)):
    """`total` is the sum of the rows picked so far. A bad index shows only as the run ends."""
    g = Builder()
    row = g.Gather(np.arange(12, dtype=np.float32).reshape(3, 4), g.input("i", shape[:1], np.int64))
    total = g.Add(g.input("sum", shape), row)
    return g.model(y=g.Neg(total), total=total)


def pick(*rows):
    return {"i": np.array(rows, np.int64)}


@pytest.mark.parametrize(
    "form", ["concat", "grouped", pytest.param("attention", marks=pytest.mark.full)]
)
@pytest.mark.full_on_cl
def test_a_cache_is_extended_where_it_lies(runtime, backend, form):
    model = decoder(form, 1)
    network = runtime.load(model, backends=[backend], dims=ONE, state=STATE, strict=True)
    assert (list(network.inputs), list(network.outputs)) == (["ids", "mask"], ["logits"])
    oracle = Oracle(model)
    with network.state(capacity=16) as state:
        for tokens in TURNS:
            assert_allclose(say(state, tokens), oracle.say(tokens), **CLOSE)
            assert not network.report().copies
        assert state.length == 8
        for name, value in state.read().items():
            assert_allclose(value, oracle.cache[name], **CLOSE)
        assert network.report().delayed_runs == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_backend_that_declares_nothing_is_right_and_its_copies_are_reported(runtime, host, form):
    model = decoder(form, 1)
    oracle, network = Oracle(model), runtime.load(model, backends=["host"], state=STATE)
    state = network.state(capacity=16)
    say(state, [7, 7, 7])
    state.truncate(0)
    say(state, [*TURNS[0], 8, 8])
    state.truncate(len(TURNS[0]))
    oracle.say(TURNS[0])
    assert_allclose(say(state, [9]), oracle.say([9]), **CLOSE)
    assert {copy.tensor for copy in network.report().copies} == {"present.0.key", "present.0.value"}


def test_a_padded_batch_goes_on_from_the_end_of_each_row(runtime):
    model = decoder("grouped", 1)
    oracle = Oracle(model, batch=2)
    state = runtime.load(model, backends=["cpu"], state=STATE).state(capacity=8)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    first = {"ids": np.array([[1, 2, 3, 4], [5, 6, 0, 0]]), "mask": mask}
    assert_allclose(state.run(first)["logits"][:, :2], oracle.run(first)[:, :2], **CLOSE)
    for token in (7, 8):
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        step = {"ids": np.full((2, 1), token), "mask": mask}
        assert_allclose(state.run(step)["logits"], oracle.run(step), **CLOSE)
    with pytest.raises(InputError, match="attention mask"):
        state.run(feeds([[1], [2]], 3))
    assert state.length == 6


def test_a_warm_token_takes_nothing_from_the_allocator(runtime):
    track = Track(HostAllocator())
    network = runtime.load(decoder("concat", 1), allocators={"cpu": track}, dims=ONE, state=STATE)
    state = network.state(capacity=290)
    say(state, [1, 2])
    say(state, [3])
    taken = track.stats.allocations
    while state.length < 290:
        say(state, [4])
        assert not network.report().unplanned
    assert track.stats.allocations == taken


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, WORDS - 1), min_size=1, max_size=5) | st.integers(0, 9)))
def test_truncating_and_going_on_equals_starting_afresh(chat, history):
    with chat.state(capacity=400) as state, chat.state(capacity=400) as fresh:
        tokens = []
        for step in history[:8]:
            if isinstance(step, list):
                say(state, step)
                tokens += step
            else:
                state.truncate(min(step, len(tokens)))
                del tokens[step:]
        assert state.length == len(tokens)
        assert_allclose(say(state, [1])[0, -1], say(fresh, [*tokens, 1])[0, -1], **CLOSE)


def test_a_refused_run_leaves_the_state_as_it_was(chat):
    state = chat.state(capacity=6)
    say(state, [1, 2, 3, 4])
    before, twin = state.read(), state.copy()
    for bad, cause in (
        (feeds([1, 2, 3], 4), "full.*length of 7.*capacity is 6"),
        (feeds([WORDS], 4), "out of range"),
        (feeds([1], 2), "do not fit"),
        (feeds([1], 4) | {"ids": np.ones((1, 1), np.float32)}, "float32"),
        (feeds([1], 4) | before, "Unknown input 'past.0"),
    ):
        with pytest.raises(InputError, match=cause):
            state.run(bad)
        assert state.length == 4
        assert_array_equal(state.read("past.0.key"), before["past.0.key"])
    assert_array_equal(say(state, [5, 6]), say(twin, [5, 6]))


def test_a_state_goes_on_from_what_another_one_read(chat):
    first = chat.state(capacity=8)
    say(first, [1, 2, 3])
    second = chat.state(capacity=5, initial=first.read())
    expected = say(first, [4])
    for _ in range(2):
        assert second.length == 3
        assert_array_equal(say(second, [4]), expected)
        second.reset()
    with pytest.raises(InputError, match="past the capacity"):
        chat.state(capacity=2, initial=first.read())


def test_a_fixed_state_is_never_copied_and_survives_a_failed_run(runtime, backend):
    network = runtime.load(accumulator(), backends=[backend], state={"total": "sum"})
    state = network.state()
    assert state.run(pick(1))["y"].tolist() == [[-4, -5, -6, -7]]
    with pytest.raises(InputError, match="out of range"):
        state.run(pick(3))
    twin = state.copy()
    assert state.run(pick(0))["y"].tolist() == [[-4, -6, -8, -10]]
    assert (twin.read("sum").tolist(), network.report().copies) == ([[4, 5, 6, 7]], ())
    with pytest.raises(UnsupportedError, match="does not grow"):
        state.truncate(0)
    state.reset()
    assert not state.read("sum").any()


def test_an_open_batch_is_that_of_the_first_run(runtime):
    state = runtime.load(accumulator(("n", 4)), backends=["cpu"], state={"total": "sum"}).state()
    state.run(pick(0, 1))
    with pytest.raises(InputError):
        state.run(pick(0, 1, 2))
    assert state.read("sum")[:, 0].tolist() == [0, 4]
    state.reset()
    state.run(pick(0, 1, 2))
    assert state.read("sum")[:, 0].tolist() == [0, 4, 8]


def test_a_binding_advances_its_state_through_a_swap(runtime):
    state = runtime.load(accumulator(), backends=["cpu"], state={"total": "sum"}).state()
    row, y = np.array([1]), np.empty((1, 4), np.float32)
    binding = state.bind({"i": row}, {"y": y})
    binding.run()
    runtime.set_allocator("cpu", HostAllocator())
    state.run(pick(1))
    binding.submit()
    binding.run()
    assert y[0, 0] == -16


def test_submitted_runs_keep_their_order(chat):
    queued, plain = chat.state(capacity=40), chat.state(capacity=40)
    futures = [queued.submit(feeds([n], n)) for n in range(30)]
    assert queued.length == 30
    for n, future in enumerate(futures):
        assert_array_equal(future.result()["logits"], say(plain, [n]))


def test_an_encoders_keys_are_kept_and_do_not_count(runtime):
    g = Builder()
    x, heard = g.input("x", (1, "new", 2)), g.input("heard", (1, "frames", 2))
    own, cross = g.input("past.own", (1, "old", 2)), g.input("past.cross", (1, "kept", 2))
    later, first = g.branch(), g.branch()
    nothing = later.Identity(np.zeros((0, 1, 2), np.float32))
    later = later.graph(later.ReduceSum(cross, [1]), later.Concat(own, x, axis=1), nothing)
    first = first.graph(first.ReduceSum(heard, [1]), first.Neg(x), first.Mul(heard, 2.0))
    results = g.If(g.input("cached", (1,), bool), then_branch=later, else_branch=first, outputs=3)
    model = g.model(**dict(zip(("y", "present.own", "present.cross"), results, strict=True)))
    network = runtime.load(model, backends=["cpu"], state=STATE)
    state = network.state(capacity=4)
    given = {"x": np.ones((1, 1, 2), np.float32), "heard": np.ones((1, 50, 2), np.float32)}
    for cached, y, length in ((False, 50, 1), (True, 100, 2), (True, 100, 3), (False, 50, 1)):
        assert state.run(given | {"cached": np.array([cached])})["y"].max() == y
        assert (state.length, state.read("past.cross").shape) == (length, (1, 50, 2))
        assert state.read("past.own")[0, :, 0].tolist() == [-1, 1, 1][:length]
        assert bool(network.report().copies) != cached
        assert not network.report().specialised  # the load foresaw both sides


def test_a_window_that_slides_after_a_read_back(runtime):
    g = Builder()
    x, past = g.input("x", ("n",)), g.input("past", ("old",))
    joined = g.Concat(past, x, axis=0)
    count = g.Cast(g.ReduceMax(x), to=7)
    model = g.model(y=g.Tile(joined, count), present=g.Slice(joined, [-3], [99]), all=joined)
    state = runtime.load(model, backends=["cpu"], state={"present": "past"}).state(capacity=3)
    state.run({"x": np.float32([0, 1])})
    assert state.run({"x": np.float32([1, 2])})["y"].tolist() == [0, 1, 1, 2] * 2
    assert state.read("past").tolist() == [1, 1, 2]
    state = runtime.load(model, backends=["cpu"], state={"all": "past"}).state(capacity=4)
    state.run({"x": np.float32([0, 1])})
    assert state.run({"x": np.float32([1, 2])})["y"].tolist() == [0, 1, 1, 2] * 2
    assert state.read("past").tolist() == [0, 1, 1, 2]


def test_states_move_with_a_swap_count_against_a_limit_and_are_reported(runtime):
    old, own = Track(HostAllocator()), Track(HostAllocator())
    runtime.set_allocator("cpu", old)
    network = runtime.load(decoder("concat", 1), backends=["cpu"], dims=ONE, state=STATE)
    moving, staying = network.state(capacity=8192), network.state(capacity=8192, allocator=own)
    for state in (moving, staying):
        say(state, TURNS[0])
    report, size = network.report(), 2 * 8192 * 2 * 16 * 4
    assert (report.states, report.memory["cpu"].state_bytes, own.stats.live_bytes) == (
        2,
        2 * size,
        size,
    )
    assert "2 states: 4" in str(report)
    with pytest.raises(OutOfMemoryError):
        runtime.set_allocator("cpu", Limit(HostAllocator(), size))
    runtime.set_allocator("cpu", new := Track(Limit(HostAllocator(), 2 * size)))
    assert (old.stats.live_bytes, own.stats.live_bytes) == (0, size)
    with pytest.raises(OutOfMemoryError, match="a state of"):
        moving.copy()
    assert_array_equal(say(moving, [9]), say(staying, [9]))
    del state, staying
    gc.collect()
    network.unload()
    assert (new.stats.live_bytes, own.stats.live_bytes) == (0, 0)
    with pytest.raises(StateError, match="unloaded"):
        say(moving, [1])
    moving.release()


def converse(network, seed, count=24):
    with network.state(capacity=count + 3) as state:
        tokens = [int(say(state, [seed, seed + 1, seed + 2])[0, -1].argmax())]
        while len(tokens) < count:
            tokens.append(int(say(state, tokens[-1:])[0, -1].argmax()))
        return tokens, state.read("past.1.value").tobytes()


def test_conversations_on_threads_are_as_they_are_alone_through_swaps(runtime):
    network = runtime.load(
        decoder("grouped"), backends=["cpu"], dims=ONE, state=STATE, concurrency=4
    )
    alone, done, swaps = [converse(network, seed) for seed in range(8)], threading.Event(), []

    def swap():
        while not done.wait(0.01):
            runtime.set_allocator("cpu", allocator := Track(HostAllocator()))
            swaps.append(allocator)

    with ThreadPoolExecutor(1) as swapper, ThreadPoolExecutor(4) as pool:
        swapping = swapper.submit(swap)
        try:
            while len(swaps) < 4 and not swapping.done():
                assert list(pool.map(converse, [network] * 8, range(8))) == alone
        finally:
            done.set()
        swapping.result()
    assert not any(allocator.stats.live_bytes for allocator in swaps[:-1])


def test_ranges_give_the_capacity_and_leave_no_run_to_specialise(runtime):
    dims = {"batch": 1, "new": (1, 4), "old": (0, 6), "all": (1, 10)}
    network = runtime.load(decoder("concat", 1), backends=["cpu"], dims=dims, state=STATE)
    state = network.state()
    for tokens in ([1, 2, 3], [4], [5, 6]):
        say(state, tokens)
        assert not network.report().unplanned
    assert (state.capacity, network.report().delayed_runs) == (6, 0)


@pytest.mark.parametrize(
    ("state", "dims", "cause"),
    [
        ({"presnet.*": "past.*"}, {}, "Unknown output"),
        ({"present.*": "pats.*"}, {}, "Did you mean 'past.0.key'"),
        ({"present.*": "past.0.key"}, {}, "as many"),
        ({"present.0.key": "past.0.key", "present.0.value": "past.0.key"}, {}, "twice"),
        ({"logits": "ids"}, {}, "cannot become"),
        ({"logits": 1}, {}, "names"),
        (["present.*"], {}, "is a dict"),
        (STATE, {"old": 4}, "stay open"),
    ],
)
def test_a_wrong_pairing_is_refused(runtime, state, dims, cause):
    with pytest.raises(InputError, match=cause):
        runtime.load(decoder("concat", 1), backends=["cpu"], state=state, dims=dims)


def test_misuse_is_explained(chat, runtime):
    state = chat.state(capacity=4)
    for error, cause, misuse in (
        (InputError, "needs a capacity", chat.state),
        (InputError, "whole number", lambda: chat.state(-1)),
        (InputError, "at least 1", lambda: chat.state(0)),
        (InputError, "`initial` has", lambda: chat.state(4, initial={"past.0.key": [1.0]})),
        (InputError, "Unknown state tensor", lambda: state.read("key")),
        (InputError, "length 0 cannot", lambda: state.truncate(1)),
        (InputError, "has no state", runtime.load(accumulator(), backends=["cpu"]).state),
        (StateError, "runs through one", lambda: chat.run(feeds([1], 0))),
        (UnsupportedError, "cannot be pickled", lambda: pickle.dumps(state)),
        (StateError, "released", lambda: (state.release(), state.reset())),
    ):
        with pytest.raises(error, match=cause):
            misuse()


def test_a_compiled_file_keeps_its_state(runtime, tmp_path):
    model, path = decoder("grouped", 1), tmp_path / "decoder.moorage"
    runtime.compile(model, path, backends=["cpu"], dims=ONE, state=STATE)
    network, oracle = runtime.load_compiled(path), Oracle(model)
    state = network.state(capacity=8)
    for tokens in TURNS:
        assert_allclose(say(state, tokens), oracle.say(tokens), **CLOSE)
    assert (network.report().copies, network.report().delayed_runs) == ((), 0)


def test_a_voice_detector_needs_no_more_than_the_names(runtime):
    path, random = shared_file("models/silero_vad.onnx"), np.random.default_rng(0)
    state = runtime.load(path, backends=["cpu"], state={"stateN": "state"}).state()
    peer, hidden = session(path), np.zeros((2, 1, 128), np.float32)
    for _ in range(3):
        given = {"input": random.standard_normal((1, 576), np.float32), "sr": np.array(16000)}
        speech, hidden = peer.run(None, given | {"state": hidden})
        assert_allclose(state.run(given, ["output"])["output"], speech, **CLOSE)
    assert_allclose(state.read("state"), hidden, **CLOSE)
