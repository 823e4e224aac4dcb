"""Running the search kernel: interpreted while that is quick, compiled once it is not."""

import functools
import inspect
import math
import time
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

from moorage._progress import progress
from moorage.errors import PlanError
from moorage.planning import _kernel
from moorage.planning._kernel import UNDECIDED
from moorage.planning._state import SearchState, blank

Advance: TypeAlias = Callable[[SearchState, int], int]

# Work is counted in visits to one section of one buffer, so budgets never depend on the clock.
INTERPRETED_WORK = 100_000
SLICE_WORK = 10_000_000  # Python sees Ctrl-C and the clock between two slices
WORK_PER_SECOND = 200_000_000  # cautious: a slow machine should spend a budget within its time


class Exhausted(Exception):
    """The work or the time is used up."""


class Solver:
    """Runs the kernel until `work` is done or `seconds` have passed, compiling aside."""

    def __init__(self, work: float = math.inf, seconds: float = math.inf) -> None:
        self._work, self._seconds = work, seconds
        self._done = 0
        self._started = time.monotonic()
        self._advance: Advance = _kernel.advance
        self._reported = 0.0

    def __enter__(self) -> "Solver":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._reported:
            progress("Searching for a plan", 100, 100)

    def affords(self, work: int) -> bool:
        return self._done + work <= self._work

    def run(self, state: SearchState, steps: int, step_work: int) -> int:
        while steps > 0:
            if self._advance is _kernel.advance and self._done + step_work <= INTERPRETED_WORK:
                batch = 1
            else:
                batch = min(steps, SLICE_WORK // step_work + 1)
            self._spend(batch * step_work)
            if (outcome := self._advance(state, batch)) != UNDECIDED:
                return outcome
            steps -= batch
        return UNDECIDED

    def _spend(self, work: int) -> None:
        elapsed = time.monotonic() - self._started
        if not self.affords(work) or elapsed >= self._seconds:
            raise Exhausted
        self._done += work
        if elapsed > self._reported + 0.25:
            self._reported = elapsed
            share = max(self._done / self._work, elapsed / self._seconds)
            progress("Searching for a plan", int(100 * share), 100)
        if self._done > INTERPRETED_WORK and self._advance is _kernel.advance:
            self._advance = compiled()
            self._started = time.monotonic() - elapsed


@functools.cache
def compiled() -> Advance:
    """The kernel as native code, from numba's cache where there is one."""
    numba = _import_numba()
    progress("Compiling the search", 0, 1)
    # Without `_nrt=False`, counting references to the state's arrays costs more than the search.
    for name, function in inspect.getmembers(_kernel, inspect.isfunction):
        if name.startswith("_"):
            numba.extending.register_jitable(_nrt=False, forceinline=True)(function)
    signature = (numba.typeof(blank(1, 1, 1, aligned=True)), numba.int64)
    jit = functools.partial(numba.njit, signature, nogil=True, _nrt=False)
    try:
        advance: Advance = jit(cache=True)(_kernel.advance)
    except Exception:  # there is no folder to write to, or the cache is damaged
        advance = jit(cache=False)(_kernel.advance)
    progress("Compiling the search", 1, 1)
    return advance


def _import_numba() -> ModuleType:
    try:
        import numba.extending
    except ImportError as error:
        raise PlanError(
            f"A search of this size needs numba, which cannot be imported: {error}. "
            "Install it, or use the strategy 'greedy'."
        ) from error
    return numba
