"""A network's allocators, its weights in them, and the layouts that follow from their kinds."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moorage._interrupts import interruptibly
from moorage._progress import progress
from moorage.compilation.compiled import (
    ArenaKey,
    BufferId,
    CompiledNetwork,
    Layout,
    Match,
    Variant,
    WeightLayout,
)
from moorage.errors import PluginError
from moorage.graph.values import Array, Tensor
from moorage.memory import MemoryManager, Span
from moorage.memory._handle import bytes_of
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.plugins import Capabilities, Constant
from moorage.runtime.open_backend import OpenBackend
from moorage.symbolic import Evaluator, fingerprint, is_symbolic, symbol

if TYPE_CHECKING:
    from moorage.planning import Buffer, Plan, Strategy

_TIGHT_PLANNERS = ("auto", "search", "greedy")


class ArenaSupply:
    """Where one backend's arenas come from, and how they are planned. A `MemoryTarget`."""

    def __init__(
        self, supply: Supply, capabilities: Capabilities, planners: Mapping[str, Strategy]
    ) -> None:
        """`planners` has a strategy for each pool that has its own, and for "" the others'."""
        self.source, self.alignment = supply.source, supply.alignment
        self.shared_sources = capabilities.shared_sources
        self.max_buffer_bytes = capabilities.max_buffer_bytes
        self.factory: type = type(supply.opener.factories[0])
        self.uses_default_planning = supply.uses_default_planning
        self._supply, self._planners = supply, planners

    def plan(self, buffers: Sequence[Buffer], pool: str, *, quick: bool) -> Plan:
        return self._supply.plan(buffers, _strategy("greedy") if quick else self._planner(pool))

    def is_tight(self, pool: str) -> bool:
        return self.uses_default_planning and self._planner(pool) in map(_strategy, _TIGHT_PLANNERS)

    def _planner(self, pool: str) -> Strategy:
        return self._planners.get(pool) or self._planners.get("") or _strategy("auto")


def _strategy(name: str) -> Strategy:
    from moorage.planning import STRATEGIES  # a compiled file brings its plans

    return STRATEGIES[name]


def memory_kinds(memory: Mapping[str, ArenaSupply]) -> dict[str, list[Any]] | None:
    """As JSON, what a layout for this memory depends on. None if a plugin does the planning."""
    if not all(each.uses_default_planning for each in memory.values()):
        return None
    kinds: dict[str, list[Any]] = {k: [m.alignment, m.max_buffer_bytes] for k, m in memory.items()}
    for k, each in memory.items() if len(memory) > 1 else ():  # they decide the crossings
        shared = sorted(source.name for source in each.shared_sources)
        kinds[k] += each.source.name, shared, each.factory.__qualname__
    return kinds


@dataclass(frozen=True)
class Weights:
    """A network's constants on one backend: written once, and moved when the allocator changes."""

    layout: WeightLayout
    leases: tuple[Lease, ...]

    @classmethod
    def allocate(cls, layout: WeightLayout, supply: Supply, owner: str, undo: ExitStack) -> Weights:
        leases = []
        for size in layout.blocks:
            why = f"the weights of {owner!r}"
            leases.append(supply.lease(size, why, alignment=layout.alignment))
            undo.callback(leases[-1].release)
        return cls(layout, tuple(leases))

    def write(self, backend: OpenBackend, constants: Sequence[tuple[Constant, Tensor]]) -> None:
        """Read, pack and store the constants, one at a time."""
        for done, (constant, source) in enumerate(constants, 1):
            span, array = self.span(constant.name), packed(backend, constant, source)
            if span.size:
                with backend.blamed(f"store constant {constant.name!r}"):
                    span.region.write(span.offset, bytes_of(array))
            del array  # before the next one is read
            progress(f"Storing weights on {backend.id}", done, len(constants))

    def moved(self, backend: OpenBackend, supply: Supply, owner: str, undo: ExitStack) -> Weights:
        """A copy in other memory. These weights stay as they are."""
        copy = Weights.allocate(self.layout, supply, owner, undo)
        with backend.blamed("copy weights to the new allocator"):
            for old, new, size in zip(self.leases, copy.leases, self.layout.blocks, strict=True):
                if size:
                    old.region.copy_to(0, new.region, 0, size)
        return copy

    def span(self, name: str) -> Span:
        block, offset, size = self.layout.places[name]
        return self.leases[block].span(offset, size)


def packed(backend: OpenBackend, constant: Constant, source: Tensor) -> Array:
    """What the backend makes of a constant's source."""
    with backend.blamed(f"store constant {constant.name!r}"):
        array = backend.backend.pack(constant, source.value())
        if array.dtype != constant.dtype or array.nbytes != constant.nbytes:
            raise PluginError(
                f"Backend {backend.id!r} declared constant {constant.name!r} as {constant.dtype}"
                f"{list(constant.shape)}, but packed {array.dtype}{list(array.shape)}."
            )
        return np.ascontiguousarray(array)


class SizedLayout(NamedTuple):
    """A layout with the numbers of one shape."""

    plan: ArenaPlans
    arenas: Mapping[ArenaKey, int]
    """The bytes that each needs."""
    symbols: Sequence[int]
    """The variant's own, and then those that stand for offsets."""


class ArenaPlans:
    """A layout, ready to be evaluated.

    Offsets are the deepest expressions of a variant. So they are evaluated once, here, and
    backends get each as a further symbol.
    """

    def __init__(self, layout: Layout, symbols: int) -> None:
        self.layout = layout
        self.homes: dict[BufferId, tuple[ArenaKey, int]] = {}
        """The arena and offset of each buffer that lies inside no other."""
        unit, numbers, offsets = layout.buffer_alignment, dict[Hashable, int](), list[int]()
        for key, arena in layout.arenas.items():
            for root, offset in zip(arena.buffers, arena.offsets, strict=True):
                if is_symbolic(offset):
                    if (name := fingerprint(offset)) not in numbers:
                        numbers[name] = unit * symbol(symbols + len(offsets))
                        offsets.append(offset // unit)
                    offset = numbers[name]
                self.homes[root.id] = key, offset
        self.symbols = symbols + len(offsets)
        """How many there are with these."""
        self._evaluate = Evaluator([*(arena.size for arena in layout.arenas.values()), *offsets])

    def at(self, symbols: Sequence[int]) -> SizedLayout:
        keys, numbers = self.layout.arenas, self._evaluate(symbols)
        return SizedLayout(
            self, dict(zip(keys, numbers, strict=False)), (*symbols, *numbers[len(keys) :])
        )


@dataclass(frozen=True, eq=False)
class NetworkMemory:
    """One network's allocators, weights and layouts.

    A swap builds a new one beside the old, and then changes one reference.
    """

    compiled: CompiledNetwork
    backends: Mapping[str, OpenBackend]
    planners: Mapping[str, Strategy]
    supplies: Mapping[str, Supply]
    weights: Mapping[str, Weights]
    _layouts: weakref.WeakKeyDictionary[Variant, ArenaPlans] = field(
        default_factory=weakref.WeakKeyDictionary, init=False
    )

    @property
    def leases(self) -> Iterator[Lease]:
        return (lease for weights in self.weights.values() for lease in weights.leases)

    @property
    def targets(self) -> dict[str, ArenaSupply]:
        return {
            name: ArenaSupply(supply, self.backends[name].capabilities, self.planners)
            for name, supply in self.supplies.items()
        }

    @cached_property
    def reserved(self) -> dict[ArenaKey, int]:
        """The arenas that suffice for every shape that the load foresaw."""
        return self.with_room(self._first_arenas, self.compiled.at_bounds)

    @property
    def bounds_cost(self) -> int:
        """How many of the reserved bytes are only there for counts at their bounds."""
        return sum(self.reserved.values()) - sum(self._first_arenas.values())

    def with_room(
        self, arenas: Mapping[ArenaKey, int], matches: Iterable[Match]
    ) -> dict[ArenaKey, int]:
        """These arenas, grown to suffice for some more shapes."""
        sizes = dict(arenas)
        for match in matches:
            for key, size in self.place(*match).arenas.items():
                sizes[key] = max(sizes.get(key, 0), size)
        return sizes

    @cached_property
    def _first_arenas(self) -> dict[ArenaKey, int]:
        sizes: dict[ArenaKey, int] = {}
        for variant in self.compiled.variants:
            for key, arena in self.layout(variant).arenas.items():
                sizes[key] = max(sizes.get(key, 0), arena.largest)
        return sizes

    def with_network(
        self, compiled: CompiledNetwork, weights: Mapping[str, Weights]
    ) -> NetworkMemory:
        """For a network whose layouts were made for these allocators."""
        memory = replace(self, compiled=compiled, weights=weights)
        for variant, layout in {**compiled.variants, **compiled.spares}.items():
            memory._keep(variant, layout)
        return memory

    def with_backend(self, backend: str, supply: Supply, weights: Weights) -> NetworkMemory:
        """The same, with one backend on another allocator."""
        supplies = {**self.supplies, backend: supply}
        moved = replace(self, supplies=supplies, weights={**self.weights, backend: weights})
        old = self.supplies[backend]
        plain = type(old.manager) is type(supply.manager) is MemoryManager
        if plain and (old.source is supply.source or len(supplies) == 1):
            moved._layouts.update(self._layouts)  # no route or plan can differ
        return moved

    def layout(self, variant: Variant) -> Layout:
        return self._plans(variant).layout

    def place(self, variant: Variant, symbols: Sequence[int]) -> SizedLayout:
        """It plans again only if an arena outgrows what its backend can open as one buffer."""
        placed = self._plans(variant).at(symbols)
        if variant.symbolic and any(size > self.limit(key) for key, size in placed.arenas.items()):
            return self._plan(variant, symbols).at(symbols)
        return placed

    def limit(self, key: ArenaKey) -> int:
        return self.backends[key.backend].capabilities.max_buffer_bytes or 1 << 63

    def _plans(self, variant: Variant) -> ArenaPlans:
        return self._layouts.get(variant) or self._plan(variant, None)

    def _plan(self, variant: Variant, symbols: Sequence[int] | None) -> ArenaPlans:
        from moorage.compilation.layout import lay_out

        layout = interruptibly(lay_out, variant, self.compiled, self.targets, symbols)
        return self._keep(variant, layout)

    def _keep(self, variant: Variant, layout: Layout) -> ArenaPlans:
        plans = self._layouts[variant] = ArenaPlans(layout, len(variant.domain.example))
        return plans
