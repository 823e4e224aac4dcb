"""Running a strategy, and checking its answer."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from moorage.errors import PlanError, unknown
from moorage.planning._buffers import Buffer, Strategy, extent, lower_bound
from moorage.planning._greedy import first_fit, wic

STRATEGIES: Mapping[str, Strategy] = MappingProxyType(
    {"auto": wic, "greedy": wic, "wic": wic, "first-fit": first_fit}
)


@dataclass(frozen=True)
class Plan:
    """Where each buffer lies in an arena of `size` bytes."""

    offsets: Mapping[Hashable, int]
    size: int
    lower_bound: int


def plan(
    buffers: Iterable[Buffer],
    strategy: str | Strategy = "auto",
    capacity: int | None = None,
    *,
    time_limit: float = 60.0,
) -> Plan:
    """Give each buffer an offset."""
    if isinstance(strategy, str):
        if strategy not in STRATEGIES:
            raise unknown("strategy", strategy, STRATEGIES)
        strategy = STRATEGIES[strategy]
    given = list(buffers)
    solid = [buffer for buffer in given if not buffer.is_empty]
    offsets = {buffer.id: 0 for buffer in given} | dict(strategy(solid))
    size = extent(solid, offsets)
    if capacity is not None and size > capacity:
        raise PlanError(f"The plan needs {size} bytes, and the capacity is {capacity}.")
    return Plan(offsets, size, lower_bound(solid))
