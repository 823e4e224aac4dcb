"""Taking back what a removed plugin gave to the backends and networks that stay.

That is its wrappers' answers, its memory managers, its named allocators and its planners. The
hooks are asked again without it, and the networks move as in a swap. The removal has already
happened and cannot be refused, so a network that cannot move only takes its next arenas anew.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from moorage.errors import MoorageError, PluginWarning
from moorage.memory._supply import Supply
from moorage.planning import STRATEGIES, Strategy
from moorage.runtime import swap
from moorage.runtime.arenas import ArenaGroup
from moorage.runtime.executor import Executor
from moorage.runtime.open_backend import OpenBackend


def withdraw(
    plugin: str,
    planners: Collection[Strategy],
    backends: Mapping[str, OpenBackend],
    executors: Sequence[Executor],
    residents: Sequence[swap.Resident],
) -> None:
    """`planners` are those that the plugin brought, and `backends` those that stay."""
    for executor in executors:
        _drop_planners(executor, planners)
    groups = dict.fromkeys(executor.group for executor in executors)
    remains = []
    for backend in backends.values():
        try:
            reopened = backend.forget_wrappers_of(plugin)
            for group in (None, *groups):
                old = backend.supply_if_open if group is None else (group.own or {}).get(backend.id)
                if old and (reopened or plugin in old.wrapper_plugins | old.allocator_plugins):
                    remains += _renew(plugin, backend, old, group, executors, residents)
        except MoorageError as error:
            remains.append(f"Backend {backend.id!r} cannot do without it: {error}")
    if remains:
        warnings.warn(
            f"Plugin {plugin!r} is removed, but not all that it brought. {' '.join(remains)} "
            "Unload the networks that are left, and call set_allocator.",
            PluginWarning,
            stacklevel=2,
        )


def _renew(
    plugin: str,
    backend: OpenBackend,
    old: Supply,
    group: ArenaGroup | None,
    executors: Sequence[Executor],
    residents: Sequence[swap.Resident],
) -> list[str]:
    """Replace a group's own supply, or else the backend's. Returns what had to stay, and why."""
    lent = plugin in old.allocator_plugins
    new = (
        backend.supply_of(None)
        if lent
        else backend.supply_of(old.ledger.allocator, old.allocator_plugins)
    )
    try:
        swap.swap(backend, new, executors, residents if group is None else (), group)
    except MoorageError as error:
        if new.source is not old.source:
            new = backend.supply_of(old.ledger.allocator)
        for executor in swap.followers(backend, executors, group):
            _change(executor, {backend.id: new}, {})
        swap.commit_supply(backend, new, group)
        if lent or old.adapted is not old.ledger.allocator:
            return [f"Weights on {backend.id!r} stay in the blocks that it gave: {error}"]
    return []


def _drop_planners(executor: Executor, planners: Collection[Strategy]) -> None:
    own = [planner for planner in planners if planner not in STRATEGIES.values()]
    if pools := [pool for pool, used in executor.loaded().planners.items() if used in own]:
        _change(executor, {}, dict.fromkeys(pools, STRATEGIES["auto"]))


def _change(
    executor: Executor, supplies: Mapping[str, Supply], planners: Mapping[str, Strategy]
) -> None:
    """The weights stay where they are. The next run plans again, and takes new arenas."""
    with executor.group.exclusively() as workspaces:
        memory = executor.loaded()
        executor.memory = replace(
            memory,
            supplies={**memory.supplies, **supplies},
            planners={**memory.planners, **planners},
        )
        for workspace in workspaces:
            workspace.empty()
