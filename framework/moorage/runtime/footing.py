"""What a network stands on: its allocators, its weights there, and the layouts that follow."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from moorage.memory import MemoryManager
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.runtime.layout import Ends, Layout, lay_out
from moorage.runtime.routes import Arrangement
from moorage.runtime.stages import Stage
from moorage.runtime.weights import Weights


@dataclass(frozen=True, eq=False)
class Footing:
    """A swap builds a new one beside the old, and then changes one reference."""

    supplies: Mapping[str, Supply]
    weights: Mapping[str, Weights]
    ends: Ends
    arrangement: Arrangement
    _layouts: weakref.WeakKeyDictionary[Stage, Layout] = field(
        default_factory=weakref.WeakKeyDictionary, init=False
    )

    @property
    def leases(self) -> Iterator[Lease]:
        return (lease for weights in self.weights.values() for lease in weights.leases)

    def with_backend(self, backend: str, supply: Supply, weights: Weights) -> Footing:
        """The same, with one backend on another allocator."""
        supplies = {**self.supplies, backend: supply}
        moved = replace(self, supplies=supplies, weights={**self.weights, backend: weights})
        old = self.supplies[backend]
        plain = type(old.manager) is type(supply.manager) is MemoryManager
        if plain and (old.source is supply.source or len(supplies) == 1):
            moved._layouts.update(self._layouts)  # no route or plan can differ
        return moved

    def layout(self, stage: Stage) -> Layout:
        if (found := self._layouts.get(stage)) is None:
            made = lay_out(stage, self.supplies, self.ends, self.arrangement)
            found = self._layouts.setdefault(stage, made)
        return found
