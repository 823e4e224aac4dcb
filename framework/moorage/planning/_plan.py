"""From buffers and a strategy to a checked plan."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType

from moorage.errors import InputError, MoorageError, PlanError, unknown
from moorage.planning._buffers import (
    Buffer,
    Strategy,
    extent,
    live_bytes,
    lower_bound,
    whole_number,
)
from moorage.planning._check import checked_buffers, checked_offsets
from moorage.planning._classic import blob, bump, first_fit, wic
from moorage.planning._errors import InfeasibleError
from moorage.planning._greedy import greedy
from moorage.planning._search import TIME_LIMIT, Search

STRATEGIES: Mapping[str, Strategy] = MappingProxyType(
    {
        "auto": Search(exhaustive=False),
        "search": Search(exhaustive=True),
        "greedy": greedy,
        "wic": wic,
        "first-fit": first_fit,
        "blob": blob,
        "bump": bump,
    }
)


@dataclass(frozen=True)
class Plan:
    """Where each buffer lies in an arena of `size` bytes. No plan beats `lower_bound`."""

    offsets: Mapping[Hashable, int]
    size: int
    lower_bound: int

    @property
    def waste(self) -> float:
        """The bytes above the lower bound, as a share of it."""
        return self.size / self.lower_bound - 1 if self.lower_bound else 0.0


@dataclass(frozen=True)
class Peak:
    """The first step with the most bytes in use, and the buffers in use then, largest first."""

    step: int
    buffers: tuple[Buffer, ...]


def plan(
    buffers: Iterable[Buffer],
    strategy: str | Strategy = "auto",
    capacity: int | None = None,
    *,
    time_limit: float = TIME_LIMIT,
) -> Plan:
    """Give each buffer an offset, so that no two that are in use together share a byte.

    With a `capacity`, the plan fits it, or else this raises `InfeasibleError` if no plan can,
    `TimeLimitError` if the search did not find one in `time_limit` seconds, and a plain
    `PlanError` if the strategy does not search.
    """
    name, function = _resolve(strategy)
    capacity = None if capacity is None else whole_number(capacity, "The capacity")
    _check_limits(capacity, time_limit)
    given = checked_buffers(buffers)
    solid = tuple([buffer for buffer in given if not buffer.is_empty])
    bound = lower_bound(solid)
    if capacity is not None and bound > capacity:
        raise InfeasibleError(
            f"A plan within {capacity:,} bytes is impossible: "
            f"{bound:,} bytes are in use at step {peak(solid).step}."
        )
    if isinstance(function, Search):
        answer: object = function(solid, capacity, time_limit)
    else:
        answer = _call(function, solid, name)
    offsets = checked_offsets(solid, answer, name)
    size = extent(solid, offsets)
    if capacity is not None and size > capacity:
        raise PlanError(
            f"The strategy {name!r} needs {size:,} bytes, and the capacity is {capacity:,}. "
            f"The lower bound is {bound:,}, so 'search' may find a plan that fits."
        )
    return Plan({buffer.id: offsets.get(buffer.id, 0) for buffer in given}, size, bound)


def peak(buffers: Iterable[Buffer]) -> Peak:
    """Which buffers make the lower bound."""
    solid = [buffer for buffer in checked_buffers(buffers) if not buffer.is_empty]
    in_use = live_bytes(solid)
    step = max(in_use, key=in_use.__getitem__, default=0)
    live = [buffer for buffer in solid if buffer.lower <= step < buffer.upper]
    return Peak(step, tuple(sorted(live, key=lambda buffer: -buffer.size)))


def offsets_in(plan: Plan, buffers: list[Buffer]) -> Mapping[Hashable, int]:
    """The plan's offsets, if it is a plan of these buffers."""
    for buffer in buffers:
        if buffer.id not in plan.offsets:
            raise InputError(f"Buffer {buffer.id!r} is not in the plan. Pass the planned buffers.")
    return plan.offsets


def _resolve(strategy: str | Strategy) -> tuple[str, Strategy]:
    if callable(strategy):
        names = (name for name, built_in in STRATEGIES.items() if built_in is strategy)
        return next(names, getattr(strategy, "__name__", repr(strategy))), strategy
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise unknown("strategy", strategy, STRATEGIES)
    return strategy, STRATEGIES[strategy]


def _check_limits(capacity: int | None, time_limit: object) -> None:
    if capacity is not None and capacity < 0:
        raise InputError(f"The capacity must not be negative, and is {capacity}.")
    if not isinstance(time_limit, Real) or not float(time_limit) > 0:
        raise InputError(
            f"The time limit must be a positive number of seconds, not {time_limit!r}."
        )


def _call(strategy: Strategy, buffers: tuple[Buffer, ...], name: str) -> object:
    try:
        return strategy(buffers)
    except MoorageError:
        raise
    except Exception as error:
        raise PlanError(f"The strategy {name!r} failed: {error!r}.") from error
