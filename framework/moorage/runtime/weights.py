"""A network's constants on one backend: written once, and moved when the allocator changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from moorage._progress import progress
from moorage.errors import PluginError
from moorage.graph.values import Array, Tensor
from moorage.memory import Span
from moorage.memory._handle import bytes_of
from moorage.memory._lease import Lease
from moorage.memory._sizes import round_up
from moorage.memory._supply import Supply
from moorage.plugins import Constant
from moorage.runtime.schedule import Schedule, parts
from moorage.runtime.slots import Slot

BLOCK_BYTES = 64 << 20
"""Constants share blocks up to this size, which is what udmabuf and small GPUs give at most."""


@dataclass(frozen=True)
class Weights:
    leases: tuple[Lease, ...]
    sizes: tuple[int, ...]
    places: Mapping[str, tuple[int, int, int]]
    """The block, offset and size of each constant."""
    alignment: int

    @classmethod
    def write(
        cls, slot: Slot, schedule: Schedule, supply: Supply, owner: str, undo: ExitStack
    ) -> Weights:
        declared = _declared(slot, schedule)
        alignment = max(slot.capabilities.alignment, 64)
        sizes, places = _arrange((constant for constant, _ in declared), alignment)
        weights = cls(_lease(sizes, alignment, supply, owner, undo), sizes, places, alignment)
        for done, (constant, source) in enumerate(declared, 1):
            span = weights.span(constant.name)
            with slot.blamed(f"store constant {constant.name!r}"):
                packed = _checked(slot, constant, slot.backend.pack(constant, source.value()))
                if span.size:
                    span.region.write(span.offset, bytes_of(packed))
            del packed  # before the next one is read
            progress(f"Storing weights on {slot.id}", done, len(declared))
        return weights

    def moved(self, slot: Slot, supply: Supply, owner: str, undo: ExitStack) -> Weights:
        """A copy in other memory. These weights stay as they are."""
        leases = _lease(self.sizes, self.alignment, supply, owner, undo)
        with slot.blamed("copy weights to the new allocator"):
            for old, new, size in zip(self.leases, leases, self.sizes, strict=True):
                if size:
                    old.region.copy_to(0, new.region, 0, size)
        return Weights(leases, self.sizes, self.places, self.alignment)

    def span(self, name: str) -> Span:
        block, offset, size = self.places[name]
        return self.leases[block].span(offset, size)


def _declared(slot: Slot, schedule: Schedule) -> list[tuple[Constant, Tensor]]:
    found: dict[str, tuple[Constant, Tensor]] = {}
    for part in (part for part in parts(schedule) if part.slot is slot):
        sources = {tensor.name: tensor for tensor in part.subgraph.constants}
        for constant in part.prepared.constants:
            if constant.source not in sources:
                raise PluginError(
                    f"Backend {slot.id!r} declared a constant from {constant.source!r}, "
                    "which is no constant of its subgraph."
                )
            if found.setdefault(constant.name, (constant, sources[constant.source]))[0] != constant:
                raise PluginError(f"Backend {slot.id!r} declared two constants {constant.name!r}.")
    return list(found.values())


def _arrange(
    constants: Iterable[Constant], alignment: int
) -> tuple[tuple[int, ...], dict[str, tuple[int, int, int]]]:
    sizes: list[int] = []
    places = {}
    for constant in constants:
        padded = round_up(constant.nbytes, alignment)
        if not sizes or (sizes[-1] and sizes[-1] + padded > BLOCK_BYTES):
            sizes.append(0)
        places[constant.name] = len(sizes) - 1, sizes[-1], constant.nbytes
        sizes[-1] += padded
    return tuple(sizes), places


def _lease(
    sizes: Iterable[int], alignment: int, supply: Supply, owner: str, undo: ExitStack
) -> tuple[Lease, ...]:
    leases = []
    for size in sizes:
        leases.append(supply.lease(size, f"the weights of {owner!r}", alignment=alignment))
        undo.callback(leases[-1].release)
    return tuple(leases)


def _checked(slot: Slot, constant: Constant, packed: Array) -> Array:
    if packed.dtype != constant.dtype or packed.nbytes != constant.nbytes:
        raise PluginError(
            f"Backend {slot.id!r} declared constant {constant.name!r} as {constant.dtype}"
            f"{list(constant.shape)}, but packed {packed.dtype}{list(packed.shape)}."
        )
    return np.ascontiguousarray(packed)
