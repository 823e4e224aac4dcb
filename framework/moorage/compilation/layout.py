"""Laying a variant out in memory: its transfers, its aliases, and a plan for each arena."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from moorage.compilation import offsets
from moorage.compilation.aliasing import alias
from moorage.compilation.compiled import (
    Action,
    Arena,
    ArenaKey,
    CompiledNetwork,
    Execute,
    Layout,
    Lifetime,
    Location,
    Variant,
)
from moorage.compilation.routes import MemoryTarget, Routes
from moorage.compilation.signature import LARGEST_SIZE
from moorage.planning import Buffer, Plan
from moorage.symbolic import Evaluator, Trace, bounds, is_symbolic

_SLIGHT_WASTE = 0.04
"""Where sizes are open, a search for a better plan at one shape is not worth a run's wait."""


def lay_out(
    variant: Variant,
    network: CompiledNetwork,
    memory: Mapping[str, MemoryTarget],
    example: Sequence[int] | None = None,
) -> Layout:
    """For each shape of the variant. Its plans are at their best for the symbols `example`."""
    example = variant.domain.example if example is None else example
    return Trace.within(variant.domain).run(_lay_out, variant, network, memory, example)


def _lay_out(
    variant: Variant,
    network: CompiledNetwork,
    memory: Mapping[str, MemoryTarget],
    example: Sequence[int],
) -> Layout:
    arrangement = network.arrangement
    routes = Routes(variant, network, memory)
    needs = routes.needs
    aliases = alias(needs, lambda sizes: Evaluator(sizes)(example))
    pools: dict[ArenaKey, list[Lifetime]] = defaultdict(list)
    for root in aliases.roots():
        backend, name, _ = root.id
        if root.id in routes.lasting:
            pool = f"carried to {variant.following and variant.following.position[0]}"
            pools[ArenaKey(backend, pool)].append(root._replace(upper=len(needs.uses) + 1))
        elif root.id not in routes.in_state:
            other = "" if name in variant.tensors else arrangement.scratch_pool
            pools[ArenaKey(backend, arrangement.pools.get(name, other))].append(root)
    arenas = {}
    for key, buffers in pools.items():
        planner = _Planner(memory[key.backend], key.pool, needs.alignment, variant, example)
        for number, arena in enumerate(planner.arenas(buffers), 1):
            pool = key.pool if number == 1 else f"{key.pool or 'arena'} {number}"
            arenas[key._replace(pool=pool)] = arena
    return Layout(
        actions=tuple(_without_needless_copies(routes, aliases.dropped | routes.dropped)),
        locations={name: Location(*aliases.locate(name), n) for name, n in needs.sizes.items()},
        arenas=arenas,
        alignment=max([needs.alignment, *(target.alignment for target in memory.values())]),
        buffer_alignment=needs.alignment,
        crossings=tuple(routes.crossings),
        lasting=frozenset(routes.lasting),
        in_state=routes.in_state,
    )


def _without_needless_copies(routes: Routes, dropped: set[int]) -> Iterator[Action]:
    for start, action in routes.actions:
        if isinstance(action, Execute):
            call = action.call
            timed = enumerate(call.program.steps, start)
            steps = tuple(step for moment, step in timed if moment not in dropped)
            action = action._replace(call=replace(call, program=replace(call.program, steps=steps)))
        yield action


class _Planner:
    """Plans the buffers of one pool, on one backend."""

    def __init__(
        self,
        target: MemoryTarget,
        pool: str,
        alignment: int,
        variant: Variant,
        example: Sequence[int],
    ) -> None:
        self._target, self._pool, self._unit, self._example = target, pool, alignment, example
        self._names = variant.names
        self._general = not variant.domain.pinned
        self._bounded = all(0 <= low <= high < LARGEST_SIZE for low, high in variant.domain.ranges)

    def arenas(self, buffers: Sequence[Lifetime]) -> Iterator[Arena]:
        """One arena, unless that would be more than the backend can open as one buffer."""
        limit = self._target.max_buffer_bytes
        sizes = self._never_empty(buffers, Evaluator(each.size for each in buffers)(self._example))
        tight = self._target.is_tight(self._pool)
        quick_first = tight and any(is_symbolic(buffer.size) for buffer in buffers)
        plan = self._search(buffers, sizes, quick=quick_first)
        if quick_first and plan.waste > _SLIGHT_WASTE:
            plan = self._search(buffers, sizes)
        if limit is None or plan.size <= limit:
            arena = self._arena(buffers, sizes, plan, tight=tight)
            if limit is None or arena.largest <= limit or not self._bounded:
                yield arena
                return
        if self._bounded:
            sizes = self._never_empty(buffers, [bounds(each.size)[1] for each in buffers])
        yield from self._split(list(zip(buffers, sizes, strict=True)), limit)

    def _split(self, rest: list[tuple[Lifetime, int]], limit: int) -> Iterator[Arena]:
        """What a plan puts below the limit stays, and the rest is planned again."""
        while rest:
            plan = self._search([buffer for buffer, _ in rest], [size for _, size in rest])
            ends = [plan.offsets[buffer.id] + size for buffer, size in rest]
            top = max([end for end in ends if end <= limit] or [min(ends)])
            buffers, sizes = zip(
                *itertools.compress(rest, (end <= top for end in ends)), strict=True
            )
            rest = [each for each, end in zip(rest, ends, strict=True) if end > top]
            yield self._arena(buffers, sizes, replace(plan, size=top), tight=False)

    def _never_empty(self, buffers: Sequence[Lifetime], sizes: Sequence[int]) -> list[int]:
        """A buffer that is empty for this shape still needs its place for the others."""
        pairs = zip(buffers, sizes, strict=True)
        return [max(size, self._unit * is_symbolic(buffer.size)) for buffer, size in pairs]

    def _search(
        self, buffers: Sequence[Lifetime], sizes: Sequence[int], quick: bool = False
    ) -> Plan:
        pairs = zip(buffers, self._never_empty(buffers, sizes), strict=True)
        problem = [Buffer(b.id, b.lower, b.upper, size, self._unit) for b, size in pairs]
        return self._target.plan(problem, self._pool, quick=quick)

    def _arena(
        self, buffers: Sequence[Lifetime], sizes: Sequence[int], plan: Plan, *, tight: bool
    ) -> Arena:
        if not any(is_symbolic(buffer.size) for buffer in buffers):
            starts = tuple(plan.offsets[buffer.id] for buffer in buffers)
            return Arena(tuple(buffers), starts, plan.size, plan.size)
        if not tight:
            stacking = offsets.as_planned(buffers, sizes, plan, self._unit)
        elif self._general:
            search = partial(self._search, buffers, quick=True)
            stacking = offsets.tightest(
                buffers, plan, search, self._unit, self._example, self._names
            )
        else:
            stacking = offsets.compacted(buffers, plan, self._unit)
        starts, size = tuple(self._unit * n for n in stacking.offsets), self._unit * stacking.size
        return Arena(tuple(buffers), starts, size, bounds(size)[1])
