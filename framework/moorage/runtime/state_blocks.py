"""The blocks of a state, and the *slot* in them of each of its tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from moorage.compilation.compiled import BLOCK_BYTES, CompiledNetwork, StateKind
from moorage.memory import Span
from moorage.memory._lease import Lease
from moorage.memory._sizes import round_up
from moorage.memory._supply import Supply

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""For each state tensor, by the name of its input, in the layout in which it is stored."""


class Slot(NamedTuple):
    """Where one state tensor lies in its block."""

    name: str
    offset: int
    size: int


class BlockPlan(NamedTuple):
    """One block to ask a backend's allocator for."""

    backend: str
    size: int
    alignment: int
    purpose: str
    slots: Sequence[Slot]
    planned: bool = False
    """Whether a memory manager planned it, and so is the one to take it."""


Packer: TypeAlias = Callable[[Shapes], Iterable[BlockPlan]]
"""Lays out a state that has room for these shapes."""


@dataclass(frozen=True, eq=False)
class StateBlocks:
    """A state's memory. A tensor of fixed size has two slots in it, and any other has one."""

    shapes: Shapes
    """The largest that each has room for."""
    supplies: Mapping[str, Supply]
    slots: Mapping[str, tuple[Span, ...]]
    leases: Mapping[str, Sequence[Lease]]
    """By backend."""

    @classmethod
    def allocate(
        cls, pack: Packer, shapes: Shapes, supplies: Mapping[str, Supply], undo: ExitStack
    ) -> StateBlocks:
        slots, leases = dict[str, tuple[Span, ...]](), dict[str, list[Lease]]()
        for block in pack(shapes):
            lease = supplies[block.backend].lease(
                block.size, block.purpose, alignment=block.alignment, arena=block.planned
            )
            undo.callback(lease.release)
            leases.setdefault(block.backend, []).append(lease)
            for name, offset, size in block.slots:
                slots[name] = (*slots.get(name, ()), lease.span(offset, size))
        return cls(shapes, supplies, slots, leases)

    def slot(self, name: str, side: int) -> Span:
        return self.slots[name][-side]

    def held(self) -> list[Lease]:
        return [lease for leases in self.leases.values() for lease in leases]


def packed_blocks(network: CompiledNetwork, owner: str, shapes: Shapes) -> Iterator[BlockPlan]:
    """A network's own state: on each backend, in as few blocks as their greatest size allows."""
    purpose = f"a state of {owner!r}"
    for backend, weights in network.weights.items():
        end, slots = 0, list[Slot]()
        for tensor in (each for each in network.arrangement.state if network.home(each) == backend):
            size = math.prod(shapes[tensor.name]) * tensor.dtype.itemsize
            for _ in range(2 if tensor.kind is StateKind.FIXED else 1):
                if slots and end + size > BLOCK_BYTES:
                    yield BlockPlan(backend, end, weights.alignment, purpose, slots)
                    end, slots = 0, []
                slots.append(Slot(tensor.name, end, size))
                end += round_up(max(size, 1), weights.alignment)
        if slots:
            yield BlockPlan(backend, end, weights.alignment, purpose, slots)
