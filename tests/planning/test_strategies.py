import math
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import InputError, PlanError
from moorage.planning import STRATEGIES, Buffer, InfeasibleError, Plan, peak, plan
from moorage.planning._best_fit import best_fit
from moorage.planning._gaps import ListPacker, ScanPacker
from tests.planning.cases import assert_valid, problems

quick = settings(max_examples=60, deadline=None, derandomize=True)
PAIR = [Buffer("a", 0, 2, 8, alignment=4), Buffer("b", 1, 3, 4)]


def replay(sequence):
    """Buffers from claims `c(id,size)` and releases `r(id)`, one a step."""
    steps = sequence.split()
    releases = {int(step[2:-1]): at for at, step in enumerate(steps) if step[0] == "r"}
    claims = [
        (at, *map(int, step[2:-1].split(","))) for at, step in enumerate(steps) if "," in step
    ]
    return [Buffer(name, at, releases.get(name, len(steps)), size) for at, name, size in claims]


@pytest.mark.parametrize(
    ("strategy", "sequence", "offsets", "size"),
    [
        ("bump", "c(0,10) c(1,20) c(2,30)", [0, 10, 30], 60),
        (
            "first-fit",
            "c(0,10) c(1,20) c(2,30) r(0) c(3,20) c(4,5) c(5,10) c(6,5) r(2) c(7,35) c(8,10) r(4) "
            "c(9,10) c(10,10)",
            [0, 10, 30, 60, 0, 80, 5, 90, 30, 40, 50],
            125,
        ),
        (
            "wic",
            "c(0,20) c(1,5) r(0) c(2,10) r(1) c(3,10) r(2) c(4,10) r(3) c(5,20) r(4) c(6,20) r(5)",
            [0, 20, 0, 10, 20, 0, 20],
            40,
        ),
    ],
)
def test_classic_planners_give_their_reference_results(strategy, sequence, offsets, size):
    result = plan(replay(sequence), strategy)
    assert (list(result.offsets.values()), result.size) == (offsets, size)


def test_blobs_are_shared_and_sorted_by_falling_size():
    buffers = [Buffer("a", 0, 2, 12, 8), Buffer("b", 1, 4, 128, 16), Buffer("c", 3, 5, 32)]
    assert plan(buffers, "blob") == Plan({"a": 128, "b": 0, "c": 128}, 160, 160)


def test_a_buffer_takes_the_blob_freed_last():
    offsets = plan(replay("c(0,30) c(1,10) r(0) r(1) c(2,30)"), "blob").offsets
    assert offsets[2] == offsets[1] != offsets[0]


@pytest.mark.parametrize("strategy", STRATEGIES)
@quick
@given(buffers=problems(max_size=10))
def test_no_strategy_overlaps_live_buffers(strategy, buffers):
    result = plan(buffers, strategy, time_limit=0.01)
    assert_valid(buffers, result)
    in_use = [sum(b.size for b in buffers if b.lower <= step < b.upper) for step in range(-2, 15)]
    assert result.size >= result.lower_bound == max(in_use)


@quick
@given(buffers=problems(max_size=30), chance=st.randoms(use_true_random=False))
def test_both_packers_choose_the_same_gaps(buffers, chance):
    solid = [buffer for buffer in buffers if not buffer.is_empty]
    order = chance.sample(range(len(solid)), len(solid))
    assert ScanPacker(solid, 0).pack(order) == ListPacker(solid, 0).pack(order)


@quick
@given(buffers=problems(max_size=30))
def test_the_best_fit_heap_overlaps_nothing(buffers):
    def heap(solid):
        return dict(zip([buffer.id for buffer in solid], best_fit(solid), strict=True))

    assert_valid(buffers, plan(buffers, heap))


@quick
@given(buffers=problems(max_size=30))
def test_greedy_is_never_worse_than_wic(buffers):
    assert plan(buffers, "greedy").size <= plan(buffers, "wic").size


def test_auto_plans_dense_blocks_at_the_bound_without_numba():
    script = """
import sys
from moorage.planning import Buffer, plan

shapes, step = [], 0
for depth, width, pixels in ((6, 64, 3136), (12, 128, 784), (24, 256, 196), (16, 512, 49)):
    end = step + 3 * depth + 1
    shapes.append((step - 1, end, width * pixels))
    for layer in range(depth):
        shapes.append((step, step + 2, (width + 32 * layer) * pixels))
        shapes += [(step + 1, step + 3, 128 * pixels), (step + 2, end, 32 * pixels)]
        step += 3
    shapes.append((step, step + 2, (width + 32 * depth) * pixels))
    step += 2
buffers = [Buffer(i, lower, upper, 4 * size, 64) for i, (lower, upper, size) in enumerate(shapes)]
print(plan(buffers, "wic").waste > 0.01, plan(buffers).waste, "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["True", "0.0", "False"]


@pytest.mark.full
@pytest.mark.parametrize("nested", [False, True])
def test_fifty_thousand_buffers_come_near_the_bound(nested):
    chance, count = random.Random(0), 50_000
    uppers = [2 * count - i if nested and i % 2 else i + chance.randint(2, 5) for i in range(count)]
    buffers = [Buffer(i, i, upper, 64 << chance.randrange(12)) for i, upper in enumerate(uppers)]
    assert plan(buffers).waste < 0.05


def test_empty_buffers_take_no_room():
    buffers = [Buffer("none", 0, 5, 0), Buffer("never", 2, 2, 99), Buffer("real", 0, 5, 7)]
    assert plan(buffers, "bump") == Plan({"none": 0, "never": 0, "real": 0}, 7, 7)
    assert plan([]) == Plan({}, 0, 0)


def test_numpy_integers_do_not_overflow():
    buffers = [Buffer(name, np.int8(0), np.int8(1), np.int32(2**31 - 1)) for name in "abc"]
    assert plan(buffers).size == 3 * (2**31 - 1)


def test_the_peak_lists_its_buffers_largest_first():
    buffers = [Buffer("a", 0, 2, 1), Buffer("b", 1, 3, 5), Buffer("c", 2, 4, 9)]
    found = peak(buffers)
    assert (found.step, [buffer.id for buffer in found.buffers]) == (2, ["c", "b"])


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ({"a": 0, "b": 7}, "'a' and 'b' overlap at step 1"),
        ({"a": 4, "b": 1}, "'a' and 'b' overlap at step 1"),
        ({"a": 0, "b": 0}, "overlap"),
        ({"a": 0}, "'b' has no offset"),
        ({"a": 0, "b": -4}, "negative offset"),
        ({"a": 6, "b": 0}, "alignment of 4"),
        ({"a": 0, "b": 8.0}, "whole number"),
        ([0, 8], "must map ids to offsets"),
    ],
)
def test_a_wrong_answer_is_refused_in_the_strategys_name(answer, complaint):
    def careless(buffers):
        return answer

    with pytest.raises(PlanError, match=f"'careless'.*{complaint}"):
        plan(PAIR, careless)


def test_a_strategy_that_raises_is_named():
    def broken(buffers):
        raise KeyError("oops")

    with pytest.raises(PlanError, match=r"'broken' failed.*oops"):
        plan(PAIR, broken)


def test_a_heuristic_that_misses_the_capacity_claims_no_proof():
    with pytest.raises(PlanError, match="'bump' needs 16 bytes") as caught:
        plan([Buffer("a", 0, 1, 8), Buffer("b", 1, 2, 8)], "bump", capacity=8)
    assert type(caught.value) is PlanError


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_capacity_below_the_bound_is_impossible(strategy):
    with pytest.raises(InfeasibleError, match="impossible: 12 bytes are in use at step 1"):
        plan(PAIR, strategy, capacity=11)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: Buffer("a", 3, 1, 8), "ends before it starts"),
        (lambda: Buffer("a", 0, 1, -8), "negative size"),
        (lambda: Buffer("a", 0, 1, 8, 0), "alignment must be 1 or more"),
        (lambda: Buffer("a", 0, 1, 1.5), "size must be a whole number"),
        (lambda: Buffer("a", 0, 1, 2**63), "past the limit"),
        (lambda: plan(PAIR + PAIR), "Duplicate id 'a'"),
        (lambda: plan([("a", 0, 1, 8)]), "Expected a Buffer"),
        (lambda: plan([Buffer([], 0, 1, 8)]), "hashable"),
        (lambda: plan(None), "list of buffers"),
        (lambda: plan(PAIR, "gready"), "Did you mean 'greedy'"),
        (lambda: plan(PAIR, capacity=-1), "negative"),
        (lambda: plan(PAIR, capacity="1k"), "whole number"),
        (lambda: plan(PAIR, time_limit=math.nan), "positive number"),
    ],
)
def test_bad_input_names_its_cause(call, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        call()
