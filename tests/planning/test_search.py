import logging
import random
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings

from moorage.errors import PlanError
from moorage.planning import (
    Buffer,
    InfeasibleError,
    TimeLimitError,
    _solver,
    _state,
    plan,
    read_csv,
)
from moorage.planning._restarts import NoFit, Stretch
from tests.planning.cases import (
    ABOVE_THE_BOUND,
    assert_valid,
    brimful,
    brute_force,
    fits,
    jigsaw,
    problems,
)
from tests.support import ROOT, shared_file

MIB = 1 << 20
# Too tight to pack soon, and too large to rule out.
STUBBORN = brimful(seed=0, capacity=1000, steps=150, alignments=(1, 1, 1, 2))


def search_fits(buffers, capacity):
    """The search's own verdict, with no help from greedy."""
    try:
        offsets = Stretch(buffers).fit(capacity, _solver.Solver())
    except NoFit:
        return False
    return plan(buffers, lambda _: offsets).size <= capacity


def run_python(script):
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(buffers=problems(max_size=6))
def test_search_matches_brute_force(buffers):
    least = brute_force(buffers)
    assert plan(buffers, "search").size == plan(buffers, "search", least).size == least
    if least:
        with pytest.raises(InfeasibleError):
            plan(buffers, "search", least - 1)


@pytest.mark.parametrize(
    "seeds", [range(160), pytest.param(range(160, 2000), marks=pytest.mark.full)]
)
def test_verdicts_on_brimful_arenas_match_trying_every_offset(seeds, monkeypatch):
    monkeypatch.setattr(_solver, "INTERPRETED_WORK", 0)
    verdicts = set()
    for seed in seeds:
        capacity, alignments = 5 + seed % 4, (1,) if seed % 3 else (1, 1, 1, 1, 2)
        buffers = brimful(seed, capacity, 8 + seed % 23, alignments)
        buffers = [buffer for buffer in buffers if seed % 2 or buffer.id % 11]
        verdicts.add(verdict := search_fits(buffers, capacity))
        assert verdict == fits(buffers, capacity), seed
    assert verdicts == {True, False}


def test_a_buffer_pushed_past_the_ceiling_is_blamed():
    rows = [
        (3, 5, 1, 2),
        (3, 4, 1),
        (3, 4, 1),
        (3, 7, 1),
        (4, 8, 3),
        (4, 7, 1),
        (5, 8, 1),
        (7, 8, 2),
    ]
    assert search_fits([Buffer(index, *row) for index, row in enumerate(rows)], 6)


def test_verdicts_hold_with_no_room_to_remember_reasons(monkeypatch):
    monkeypatch.setattr(_state, "REASON_BYTES", 0)
    assert not search_fits(ABOVE_THE_BOUND, 4)
    assert search_fits(ABOVE_THE_BOUND, 5)


@pytest.mark.parametrize("strategy", ["search", "auto"])
def test_a_bound_that_cannot_be_met_is_proven_impossible(strategy):
    result = plan(ABOVE_THE_BOUND, strategy)
    assert (result.size, result.lower_bound) == (5, 4)
    with pytest.raises(InfeasibleError, match="impossible"):
        plan(ABOVE_THE_BOUND, strategy, capacity=4)


def test_running_out_of_time_is_not_called_impossible():
    with pytest.raises(TimeLimitError, match="not found in the time limit") as caught:
        plan(jigsaw(0, pieces=200), "search", capacity=1024, time_limit=1e-6)
    assert "impossible" not in str(caught.value)


def test_without_a_capacity_the_time_limit_leaves_the_best_plan_so_far():
    buffers = STUBBORN[:200]
    result = plan(buffers, "search", time_limit=1)
    assert_valid(buffers, result)
    assert result.lower_bound < result.size < plan(buffers, "greedy").size


@pytest.mark.parametrize("seed", range(4))
def test_auto_solves_a_jigsaw_that_greedy_cannot(seed):
    buffers = jigsaw(seed, pieces=100, capacity=MIB)
    result = plan(buffers)
    assert_valid(buffers, result)
    assert result.size == MIB < plan(buffers, "greedy").size


def test_the_plan_does_not_depend_on_when_the_kernel_is_compiled(monkeypatch):
    buffers = jigsaw(1, pieces=40)
    plans = []
    for work in (0, 20_000, 10**12):
        monkeypatch.setattr(_solver, "INTERPRETED_WORK", work)
        plans.append(Stretch(sorted(buffers, key=lambda b: b.lower)).fit(1024, _solver.Solver()))
    assert plans[0] == plans[1] == plans[2]


@pytest.mark.parametrize("change", ["none", "reversed", "thinned"])
@pytest.mark.parametrize("name", "ABCDEF")
@pytest.mark.sample(5)
def test_hard_instances_fit_their_capacity(name, change):
    buffers = read_csv(shared_file(f"planning/{name}.{MIB}.csv"))
    if change == "reversed":
        buffers = [replace(buffer, lower=-buffer.upper, upper=-buffer.lower) for buffer in buffers]
    if change == "thinned":
        buffers = random.Random(0).sample(buffers, len(buffers) * 19 // 20)
    result = plan(buffers, capacity=MIB)
    assert_valid(buffers, result)
    assert result.size <= MIB


def test_a_long_search_reports_progress(caplog):
    with caplog.at_level(logging.INFO, "moorage.progress"), pytest.raises(TimeLimitError):
        plan(STUBBORN, capacity=1000, time_limit=0.6)
    assert "Searching for a plan: 100 of 100" in caplog.messages


def test_ctrl_c_stops_a_search():
    script = """
import logging, signal, sys
from moorage.planning import plan
from tests.planning.test_search import STUBBORN

signal.signal(signal.SIGINT, signal.default_int_handler)
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
try:
    plan(STUBBORN, capacity=1000, time_limit=300)
except KeyboardInterrupt:
    sys.exit(130)
"""
    with run_python(script) as child:
        next(line for line in child.stdout if "Compiling the search: 1 of 1" in line)
        next(line for line in child.stdout if "Searching" in line)
        child.send_signal(signal.SIGINT)
        assert child.wait() == 130


@pytest.mark.full
def test_the_search_compiles_with_no_folder_to_cache_in():
    script = """
from numba.core.caching import CacheImpl
from moorage.planning import plan
from tests.planning.cases import jigsaw

CacheImpl._locator_classes = []  # what numba is left with when every folder is read-only
print(plan(jigsaw(0, pieces=100), capacity=1024).size)
"""
    with run_python(script) as child:
        assert child.stdout.read() == "1024\n"


def test_without_numba_auto_keeps_greedys_plan_and_search_says_why(monkeypatch):
    monkeypatch.setattr(_solver, "compiled", _solver.compiled.__wrapped__)
    monkeypatch.setitem(sys.modules, "numba.extending", None)
    buffers = jigsaw(0, pieces=100, capacity=MIB)
    assert plan(buffers) == plan(buffers, "greedy")
    with pytest.raises(PlanError, match="needs numba"):
        plan(buffers, capacity=MIB)


def test_sizes_past_64_bit_arithmetic_are_refused_by_the_search_alone():
    huge = [replace(buffer, size=buffer.size << 60) for buffer in ABOVE_THE_BOUND]
    assert_valid(huge, plan(huge))
    with pytest.raises(PlanError, match="at most"):
        plan(huge, "search")
