"""The trainable manager: the weights, and a region like theirs for each optimiser variable."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from moorage._fork import watch_forks
from moorage.errors import ProtectedError, StateError
from moorage.graph.values import Array, Tensor
from moorage.memory import Span
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.memory._transfers import fetch, put
from moorage.planning import Buffer, Strategy
from moorage.runtime.arenas import release_all
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.report import ArenaPlan
from moorage.training._model import Weight

TRAINABLE = "trainable"
_FLOAT32 = np.dtype(np.float32)


class Variables:
    """Region 0 holds the weights. A weight has the same offset in every region.

    They are residents of the runtime, so they move when their backend's allocator is swapped.
    """

    def __init__(
        self,
        backend: OpenBackend,
        weights: Sequence[Weight],
        regions: Sequence[str],
        strategy: Strategy,
        owner: str,
    ) -> None:
        self.backend, self.regions, self._owner = backend, tuple(regions), owner
        self.weights = {weight.name: weight for weight in weights}
        self._alignment = max(backend.capabilities.alignment, 64)
        self._buffers = [Buffer(w.name, 0, 1, w.nbytes, self._alignment) for w in weights]
        self._plan = backend.supply.plan(self._buffers, strategy)
        with ExitStack() as undo:
            self.leases = self._lease(backend.supply, undo)
            undo.pop_all()
        self.moves = 0
        self._after_fork()
        watch_forks(self)

    @property
    def nbytes(self) -> int:
        return sum(lease.region.block.size for lease in self.leases)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a swap away. Nothing inside may wait for a change to the runtime."""
        with self._lock:
            yield

    def span(self, name: str, region: int) -> Span:
        if not self.leases:
            raise StateError(f"The trainer of {self._owner!r} is closed.")
        return self.leases[region].span(self._plan.offsets[name], self.weights[name].nbytes)

    def read(self, name: str, region: int) -> Array:
        """A copy, in the model's own layout."""
        weight = self.weights[name]
        stored = fetch(self.span(name, region), Tensor(name, _FLOAT32, weight.stored_shape))
        return stored.transpose(np.argsort(weight.axes)).copy() if weight.axes else stored

    def write(self, name: str, region: int, value: Array) -> None:
        weight = self.weights[name]
        put(
            value.transpose(weight.axes or range(value.ndim)), self.span(name, region), value.nbytes
        )

    def move(
        self, backend: OpenBackend, supply: Supply, undo: ExitStack
    ) -> Callable[[], list[Lease]]:
        if backend is not self.backend or not self.leases:
            return list
        leases = self._lease(supply, undo)
        with backend.blamed("copy trained weights to the new allocator"):
            for old, new in zip(self.leases, leases, strict=True):
                old.region.copy_to(0, new.region, 0, self._plan.size)

        def commit() -> list[Lease]:
            old, self.leases = self.leases, leases
            self.moves += 1
            return old

        return commit

    def release(self) -> None:
        with self.held():
            leases, self.leases = self.leases, []
        release_all(leases)

    def describe(self) -> ArenaPlan:
        """All regions end to end: variable `k` of a weight is at `k × capacity + offset`."""
        capacity, buffers, offsets = self.backend.supply.padded(self._plan.size), [], {}
        for number, region in enumerate(self.regions):
            for buffer in self._buffers:
                buffers.append(replace(buffer, id=f"{region}/{buffer.id}"))
                offsets[buffers[-1].id] = number * capacity + self._plan.offsets[buffer.id]
        count = len(self.regions)
        size, bound = capacity * (count - 1) + self._plan.size, self._plan.lower_bound * count
        whole = replace(self._plan, offsets=offsets, size=size, lower_bound=bound)
        return ArenaPlan(self.backend.id, TRAINABLE, tuple(buffers), whole)

    def _lease(self, supply: Supply, undo: ExitStack) -> list[Lease]:
        if supply.protected:
            raise ProtectedError("Training reads its loss back, so its memory cannot be protected.")
        leases = []
        for region in self.regions:
            why = f"the trainable memory ({region}) of {self._owner!r}"
            leases.append(supply.lease(self._plan.size, why, alignment=self._alignment, arena=True))
            undo.callback(leases[-1].release)
        return leases

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
