"""A stage with an arena and an offset for each of its buffers."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from moorage.errors import MoorageError, PluginError
from moorage.memory import MemoryManager
from moorage.memory._supply import Supply
from moorage.planning import Buffer, Plan, Strategy, plan
from moorage.runtime.aliasing import Aliases, Place, alias
from moorage.runtime.report import ArenaPlan, Crossing
from moorage.runtime.routes import Action, Arrangement, Execute, Routes
from moorage.runtime.stages import Stage


class Ends(NamedTuple):
    """The names at a network's two ends."""

    inputs: Set[str]
    outputs: Set[str]


class ArenaKey(NamedTuple):
    backend: str
    pool: str


@dataclass(frozen=True, eq=False)
class Layout:
    """It depends on the allocators too, since their sources decide what must be copied."""

    actions: tuple[Action, ...]
    aliases: Aliases
    sizes: Mapping[Place, int]
    homes: Mapping[Hashable, tuple[ArenaKey, int]]
    """For each root buffer but the variables: its arena, and its offset there."""
    arenas: Mapping[ArenaKey, int]
    alignment: int
    plans: Mapping[ArenaKey, tuple[list[Buffer], Plan]]
    crossings: tuple[Crossing, ...]

    def describe(self) -> list[ArenaPlan]:
        """The plans, with a name that a reader knows for each buffer."""
        described = []
        for key, (buffers, planned) in self.plans.items():
            names = _unique_names(buffers)
            offsets = {names[place]: offset for place, offset in planned.offsets.items()}
            named = tuple(replace(buffer, id=names[buffer.id]) for buffer in buffers)
            described.append(ArenaPlan(*key, named, replace(planned, offsets=offsets)))
        return described


def lay_out(
    stage: Stage,
    supplies: Mapping[str, Supply],
    ends: Ends,
    arrangement: Arrangement,
) -> Layout:
    outputs = {stage.origin(name) for name in ends.outputs}
    routes = Routes(stage, supplies, ends.inputs | outputs, outputs | stage.carried, arrangement)
    needs = routes.needs
    aliases = alias(needs)
    pools: dict[ArenaKey, list[Buffer]] = defaultdict(list)
    for place, buffer in aliases.roots():
        if place.call is not None or place.name not in arrangement.variables:
            other = "" if place.name in stage.tensors else arrangement.scratch_pool
            pools[ArenaKey(place.backend, arrangement.pools.get(place.name, other))].append(buffer)
    plans = {}
    homes: dict[Hashable, tuple[ArenaKey, int]] = {}
    for key, buffers in pools.items():
        strategy = arrangement.planners.get(key.pool) or arrangement.planners.get("", "auto")
        planned = managed_plan(supplies[key.backend], buffers, strategy)
        plans[key] = buffers, planned
        homes |= {place: (key, offset) for place, offset in planned.offsets.items()}
    return Layout(
        tuple(_without_needless_copies(action, aliases) for action in routes.actions),
        aliases,
        needs.sizes,
        homes,
        {key: planned.size for key, (_, planned) in plans.items()},
        max([needs.alignment, *(supply.alignment for supply in supplies.values())]),
        plans,
        tuple(routes.crossings),
    )


def managed_plan(supply: Supply, buffers: list[Buffer], strategy: str | Strategy) -> Plan:
    """The plan of the supply's memory manager, checked."""
    manager = supply.manager
    try:
        planned = manager.plan(buffers, strategy)
        if type(manager).plan is MemoryManager.plan:
            return planned
        checked = plan(buffers, lambda solid: {b.id: planned.offsets[b.id] for b in solid})
        return replace(checked, size=max(checked.size, planned.size))
    except MoorageError:
        raise
    except Exception as error:
        raise PluginError(
            f"Memory manager {type(manager).__name__} of backend {supply.opener.backend!r} "
            f"failed to plan: {error!r}."
        ) from error


def _without_needless_copies(action: Action, aliases: Aliases) -> Action:
    if not isinstance(action, Execute):
        return action
    timed = enumerate(action.call.program.steps, action.start)
    steps = tuple(step for moment, step in timed if moment not in aliases.dropped)
    return replace(
        action, call=replace(action.call, program=replace(action.call.program, steps=steps))
    )


def _unique_names(buffers: list[Buffer]) -> dict[Hashable, Hashable]:
    places: list[Place] = [buffer.id for buffer in buffers]  # type: ignore[misc]
    counts = Counter(place.name for place in places)
    return {
        place: place.name if counts[place.name] == 1 else f"{place.name}#{number}"
        for number, place in enumerate(places)
    }
