"""The exact search: do these buffers fit under a ceiling?

The arena fills from the bottom. Each step takes a buffer and tries it *beneath* all the unplaced
buffers that it overlaps. If that fails, the buffer is *postponed*: one of them must go beneath it.
The two cases leave nothing out, so when both fail at the root, no plan exists.

Each failure names the set of buffers to blame. Decisions that did not push any of these up are
undone without trying their other case, and a postponement remembers the set that justified it.

This is plain Python in the subset that numba compiles, so small cases need no compiler. It
allocates nothing and keeps its place in `SearchState`, so it can stop and go on after any step.
"""

import numpy as np

from moorage.planning._state import Integers, SearchState

FREE, POSTPONED, PLACED = range(3)
UNDECIDED, SOLVED, IMPOSSIBLE = range(3)
DEPTH, TRAIL, REASONS, START, STOP = range(5)
CLEAR, BLAMED, EXPLAINED = 0, 1, 3  # as bits, so that `|= BLAMED` keeps EXPLAINED
EVERYTHING = 0  # the row of `reasons` that blames all buffers
NEVER = 1 << 62


def advance(state: SearchState, steps: int) -> int:
    """Search on for at most `steps`. Once SOLVED, `state.offset` holds the plan."""
    for _ in range(steps):
        count = _gather(state)
        if count == 0:
            state.registers[START], state.registers[STOP] = 0, len(state.ceiling)
            count = _gather(state)
        if count == 0:
            return SOLVED
        _find_earliest(state, count)
        if _stacks_fit(state) and _postponements_hold(state, count):
            _narrow(state, count)
            _decide(state, _gather(state))
        else:
            _explain(state, count)
            if not _backjump(state):
                return IMPOSSIBLE
    return UNDECIDED


def _is_open(state: SearchState, buffer: int) -> bool:
    in_scope = state.registers[START] <= state.first[buffer] < state.registers[STOP]
    return bool(state.status[buffer] != PLACED and in_scope)


def _gather(state: SearchState) -> int:
    count = 0
    for buffer in range(len(state.size)):
        if _is_open(state, buffer):
            state.open[count] = buffer
            count += 1
    return count


def _least(values: Integers, first: int, stop: int) -> int:
    least = NEVER
    for section in range(first, stop):
        least = min(least, values[section])
    return least


def _lower_to(values: Integers, first: int, stop: int, limit: int) -> None:
    for section in range(first, stop):
        values[section] = min(values[section], limit)


def _clear(state: SearchState, values: Integers, value: int) -> None:
    values[state.registers[START] : state.registers[STOP]] = value


# Bounds


def _find_earliest(state: SearchState, count: int) -> None:
    """A postponed buffer starts no lower than the lowest top of a neighbour."""
    tops = state.scratch
    _clear(state, tops, NEVER)
    changed = False
    for buffer in state.open[:count]:
        postponed = state.status[buffer] == POSTPONED
        state.earliest[buffer] = NEVER if postponed else state.offset[buffer]
        changed |= postponed
    if not changed:
        return
    for buffer in state.open[:count]:
        top = state.earliest[buffer] + state.size[buffer]
        _lower_to(tops, state.first[buffer], state.stop[buffer], top)
    while changed:
        changed = False
        for buffer in state.open[:count]:
            if state.status[buffer] == POSTPONED:
                first, stop = state.first[buffer], state.stop[buffer]
                earliest = max(state.offset[buffer], _least(tops, first, stop))
                if earliest < state.earliest[buffer]:
                    state.earliest[buffer], changed = earliest, True
                    _lower_to(tops, first, stop, earliest + state.size[buffer])


def _sort_highest_first(state: SearchState) -> None:
    """An insertion sort, since little moves between two steps."""
    order, earliest = state.highest_first, state.earliest
    for position in range(1, len(order)):
        buffer, hole = order[position], position
        while hole > 0 and earliest[order[hole - 1]] < earliest[buffer]:
            order[hole] = order[hole - 1]
            hole -= 1
        order[hole] = buffer


def _stacks_fit(state: SearchState) -> bool:
    """In each section, all that must lie above any height has to fit above it."""
    _sort_highest_first(state)
    load, floor = state.load, state.floor
    _clear(state, load, 0)
    for buffer in state.highest_first:
        if not _is_open(state, buffer):
            continue
        earliest, size, heaviest = state.earliest[buffer], state.size[buffer], 0
        if earliest == NEVER:
            _blame_one(state, buffer)
            return False
        for section in range(state.first[buffer], state.stop[buffer]):
            load[section] += size
            floor[section] = earliest
            heaviest = max(heaviest, load[section])
        if earliest + heaviest > state.ceiling[state.first[buffer]]:
            _blame_overflow(state, buffer)
            return False
    return True


def _postponements_hold(state: SearchState, count: int) -> bool:
    """A buffer that fits beneath all others would lose nothing there, and that has failed."""
    for buffer in state.open[:count]:
        if state.status[buffer] == POSTPONED:
            lowest_other = _least(state.floor, state.first[buffer], state.stop[buffer])
            if state.offset[buffer] + state.size[buffer] <= lowest_other:
                _blame_one(state, buffer)
                return False
    return True


# Decisions


def _narrow(state: SearchState, count: int) -> None:
    """Where no open buffer joins two stretches of time, take first the one that fails most."""
    worst, position = -1.0, 0
    while position < count:
        start, stop = state.first[state.open[position]], state.stop[state.open[position]]
        while position < count and state.first[state.open[position]] < stop:
            stop = max(stop, state.stop[state.open[position]])
            position += 1
        for section in range(start, stop):
            if state.failures[section] > worst:
                worst = state.failures[section]
                state.registers[START], state.registers[STOP] = start, stop


def _decide(state: SearchState, count: int) -> None:
    start, stop = state.registers[START], state.registers[STOP]
    for buffer in state.open[:count]:
        # One that spans the whole stretch can move to the top of any plan, so there is no choice.
        if state.aligned and state.first[buffer] == start and state.stop[buffer] == stop:
            _push(state, buffer, True)
            _shift_ceiling(state, start, stop, -state.size[buffer])
            state.offset[buffer] = state.ceiling[start]
            return
    _place_beneath(state, _choose(state, count), count)


def _shift_ceiling(state: SearchState, start: int, stop: int, change: int) -> None:
    for section in range(start, stop):
        state.ceiling[section] += change


def _choose(state: SearchState, count: int) -> int:
    """The best-ranked of the lowest buffers, in the section with few choices and many failures."""
    lowest = _least(state.floor, state.registers[START], state.registers[STOP])
    choices = state.scratch
    _clear(state, choices, 0)
    for buffer in state.open[:count]:
        if state.earliest[buffer] == lowest:
            for section in range(state.first[buffer], state.stop[buffer]):
                choices[section] += 1
    tightest, fewest = 0, np.inf
    for section in range(state.registers[START], state.registers[STOP]):
        if 0 < choices[section] / state.failures[section] < fewest:
            tightest, fewest = section, choices[section] / state.failures[section]
    chosen, rank = 0, NEVER
    for buffer in state.open[:count]:
        is_there = state.first[buffer] <= tightest < state.stop[buffer]
        if is_there and state.earliest[buffer] == lowest and state.rank[buffer] < rank:
            chosen, rank = buffer, state.rank[buffer]
    return chosen


def _place_beneath(state: SearchState, buffer: int, count: int) -> None:
    _push(state, buffer, False)
    top = state.offset[buffer] + state.size[buffer]
    for other in state.open[:count]:
        overlaps = (
            state.first[other] < state.stop[buffer] and state.first[buffer] < state.stop[other]
        )
        if overlaps and other != buffer:
            _record(state, other)
            state.offset[other] = max(state.offset[other], top + -top % state.alignment[other])
            # Right above one of its kind it could swap down, so it stays postponed.
            if state.kind[other] != state.kind[buffer]:
                state.status[other] = FREE


def _push(state: SearchState, buffer: int, on_top: bool) -> None:
    registers = state.registers
    row = state.decisions[registers[DEPTH]]
    row[0], row[1] = buffer, on_top
    row[2], row[3] = registers[START], registers[STOP]
    row[4], row[5] = registers[TRAIL], registers[REASONS]
    registers[DEPTH] += 1
    _record(state, buffer)
    state.status[buffer] = PLACED


def _record(state: SearchState, buffer: int) -> None:
    row = state.trail[state.registers[TRAIL]]
    row[0], row[1] = buffer, state.offset[buffer]
    row[2], row[3] = state.status[buffer], state.reason[buffer]
    state.registers[TRAIL] += 1


# Failures


def _blame_one(state: SearchState, buffer: int) -> None:
    state.blame[:] = CLEAR
    state.blame[buffer] = BLAMED


def _blame_overflow(state: SearchState, lowest: int) -> None:
    """Blame just enough of the highest buffers in a section that overflows above `lowest`."""
    room, full = state.ceiling[state.first[lowest]] - state.earliest[lowest], 0
    for section in range(state.first[lowest], state.stop[lowest]):
        if state.load[section] > room:
            state.failures[section] += 1
            full = section
    state.blame[:] = CLEAR
    for buffer in state.highest_first:
        is_there = state.first[buffer] <= full < state.stop[buffer]
        if is_there and state.status[buffer] != PLACED:
            state.blame[buffer] = BLAMED
            room -= state.size[buffer]
            if room < 0:
                return


def _explain(state: SearchState, count: int) -> None:
    """Extend the blame to whatever made a blamed buffer postponed."""
    blame, grown = state.blame, True
    while grown:
        grown = False
        for buffer in state.open[:count]:
            if blame[buffer] == BLAMED and state.status[buffer] == POSTPONED:
                blame[buffer], grown = EXPLAINED, True
                reason = state.reasons[state.reason[buffer]]
                for other in range(len(blame)):
                    blame[other] |= reason[other]
    # Unplaced buffers of other stretches keep their blame: the fault may lie with them.
    for buffer in range(len(blame)):
        blame[buffer] = BLAMED if blame[buffer] and state.status[buffer] != PLACED else CLEAR


def _backjump(state: SearchState) -> bool:
    """Undo decisions up to the last that is to blame, and take its other case. False if none."""
    registers = state.registers
    while registers[DEPTH] > 0:
        registers[DEPTH] -= 1
        row = state.decisions[registers[DEPTH]]
        buffer, on_top, start, stop = row[0], row[1], row[2], row[3]
        is_to_blame = _undo(state, row[4])
        registers[REASONS] = row[5]
        if on_top:
            _shift_ceiling(state, start, stop, state.size[buffer])
            is_to_blame = _blames_within(state, start, stop)
        if is_to_blame:
            state.blame[buffer] = BLAMED
            registers[START], registers[STOP] = start, stop
            if not on_top:
                _postpone(state, buffer)
                return True
    return False


def _blames_within(state: SearchState, start: int, stop: int) -> bool:
    found = False
    for buffer in range(len(state.blame)):
        found |= state.blame[buffer] != CLEAR and start <= state.first[buffer] < stop
    return found


def _undo(state: SearchState, length: int) -> bool:
    """Cut the trail back to `length`, and say whether that lets a blamed buffer down."""
    lets_down = False
    while state.registers[TRAIL] > length:
        state.registers[TRAIL] -= 1
        row = state.trail[state.registers[TRAIL]]
        buffer = row[0]
        lets_down |= state.blame[buffer] != CLEAR and state.offset[buffer] != row[1]
        state.offset[buffer], state.status[buffer], state.reason[buffer] = row[1], row[2], row[3]
    return lets_down


def _postpone(state: SearchState, buffer: int) -> None:
    """Postpone the buffer, and its exact copies with it."""
    reason = EVERYTHING
    if state.registers[REASONS] + 1 < len(state.reasons):
        state.registers[REASONS] += 1
        reason = state.registers[REASONS]
        for other in range(len(state.blame)):
            state.reasons[reason, other] = state.blame[other]
    for other in range(len(state.size)):
        is_copy = (
            state.kind[other] == state.kind[buffer] and state.size[other] == state.size[buffer]
        )
        if is_copy and state.status[other] == FREE:
            _record(state, other)
            state.status[other], state.reason[other] = POSTPONED, reason
