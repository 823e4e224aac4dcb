"""The inside of a `State`: where its tensors lie, how far they are filled, and how a run ends.

A run never spoils what a state holds. A cache gets its new tokens behind the old ones, a tensor of
fixed size is written into the other of its two *slots*, and any other is copied once the run has
succeeded. What the state holds then changes with one assignment. Trained weights are the exception:
they are too large to have twice, and are overwritten.

Only a thread that has one of the network's workspaces may use a `State`'s, so a swap or an unload,
which takes them all, needs no other lock.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar

import numpy as np

from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.compilation.compiled import (
    ArenaKey,
    StateKind,
    StateTensor,
    Variant,
)
from moorage.compilation.signature import Ranges
from moorage.errors import InputError, StateError
from moorage.graph.values import Array, Tensor
from moorage.memory import Span
from moorage.memory._lease import Lease
from moorage.memory._supply import Supply
from moorage.memory._transfers import Value, fetch, put
from moorage.runtime.arenas import Workspace, release_all
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.ports import Ports, StatePort
from moorage.runtime.state_blocks import Packer, Shapes, StateBlocks
from moorage.runtime.tasks import RunContext

_Result = TypeVar("_Result")
_ZEROS = 1 << 20
"""The most bytes that are cleared at once."""


class Contents(NamedTuple):
    """What a state holds."""

    shapes: Shapes
    side: int = 0
    """Which of its two slots each tensor of fixed size is in."""


class StateMemory:
    """The tensors of one state. It holds nothing before `fill`."""

    def __init__(
        self,
        tensors: Sequence[StateTensor],
        pack: Packer,
        owner: str,
        ranges: Ranges | None = None,
        capacity: int = 0,
        *,
        own: bool = False,
    ) -> None:
        """`ranges` has the sizes that the load allowed."""
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.capacity, self.own = capacity, own
        """With `own`, it was given an allocator, and stays there through a swap."""
        self.contents = Contents({})
        self.reserved: dict[ArenaKey, int] | None = None
        """The arenas that a token needs when the state is all but full, once that is known."""
        self._pack, self._owner, self._ranges = pack, owner, ranges
        self._inputs: tuple[Shapes, dict[str, Tensor]] = ({}, {})
        """Its tensors as a run's inputs, and the shapes that they were made for."""
        self._blocks: StateBlocks | None = None
        self._ports: weakref.WeakKeyDictionary[Ports, dict[int, Ports]] = (
            weakref.WeakKeyDictionary()
        )
        """By the caller's own ports and by side."""
        self._growing = [t for t in self.tensors.values() if t.kind.grows]
        self._limits = [
            (name, axis, sizes)
            for name, tensor in self.tensors.items()
            for axis, sizes in enumerate(ranges[name] if ranges else ())
            if sizes and type(tensor.stored_shape[axis]) is not int
        ]
        self._alternates = any(t.kind is StateKind.FIXED for t in self.tensors.values())
        self._after_fork()
        watch_forks(self)

    @property
    def released(self) -> bool:
        return self._blocks is None

    def require(self) -> StateBlocks:
        if (blocks := self._blocks) is None:
            raise StateError(
                f"This state of {self._owner!r} was released, or its network was unloaded."
            )
        return blocks

    @property
    def length(self) -> int:
        shapes = self.contents.shapes
        return max((shapes[t.name][t.stored_axis] for t in self._growing), default=0)

    def nbytes(self, backend: str) -> int:
        leases = blocks.leases.get(backend, ()) if (blocks := self._blocks) else ()
        return sum(lease.region.block.size for lease in leases)

    def locked(
        self, workspace: Workspace, work: Callable[..., _Result], *arguments: object
    ) -> _Result:
        """Threads that share a state take turns. An interrupt could leave a `with` open."""
        try:
            self._lock.acquire()
            result = work(workspace, *arguments)
            self._lock.release()
            return result
        except BaseException:
            with suppress(RuntimeError):  # this thread did not have it yet, or has it no more
                self._lock.release()
            raise

    # Runs.

    def enter(self, run: RunContext, ports: Ports) -> Ports:
        """Add the state to a run's inputs, and give the ports that the run is to be bound to."""
        joined, shapes = self.ports(ports), self.contents.shapes
        if self._inputs[0] != shapes:
            self._inputs = shapes, self._sized(shapes)
        run.values.update(joined.spans)
        run.inputs, run.finish = {**run.inputs, **self._inputs[1]}, self._finish
        return joined

    def _sized(self, shapes: Shapes) -> dict[str, Tensor]:
        for name, axis, sizes in self._limits:
            if shapes[name][axis] not in sizes:
                raise InputError(
                    f"State {name!r} has come to a size of {shapes[name][axis]}, but the network "
                    f"was loaded for {sizes[0]} to {sizes[-1]}."
                )
        return {name: Tensor(name, each.dtype, shapes[name]) for name, each in self.tensors.items()}

    def ports(self, own: Ports) -> Ports:
        """A caller's ports, with those of the state as it now lies."""
        blocks, side = self.require(), self.contents.side
        sides = self._ports.get(own) or self._ports.setdefault(own, {})
        if side not in sides:
            sides[side] = Ports(own.by_name, self._state_ports(blocks, side))
        return sides[side]

    def when_full(
        self, inputs: Mapping[str, Tensor], declared: Mapping[str, Tensor]
    ) -> dict[str, Tensor] | None:
        """A run's inputs, as they would be for the last token that there is room for.

        An open size that is one more than the length is taken for that of an attention mask.
        """
        if not 0 < (length := self.length) < self.capacity:
            return None
        grown = {}
        for name, tensor in inputs.items():
            shape = list(tensor.dims)
            if name not in self.tensors:
                for axis, dim in enumerate(declared[name].shape or ()):
                    if type(dim) is not int and shape[axis] == length + 1:
                        shape[axis] = self.capacity
            elif self.tensors[name].kind.grows:
                shape[self.tensors[name].stored_axis] = self.capacity - 1
            grown[name] = Tensor(name, tensor.dtype, tuple(shape))
        return grown

    def _state_ports(self, blocks: StateBlocks, side: int) -> dict[str, StatePort]:
        return {
            end: StatePort(tensor, blocks.slot(name, slot), blocks.shapes[name])
            for name, tensor in self.tensors.items()
            for end, slot in ((name, side), (tensor.output, 1 - side))
        }

    def _finish(self, variant: Variant, run: RunContext) -> None:
        side = self.contents.side ^ self._alternates
        if len(run.written) == len(self.tensors):
            self.contents = Contents(run.written, side)
        else:
            self._copy_results(variant, run, side)

    @uninterrupted
    def _copy_results(self, variant: Variant, run: RunContext, side: int) -> None:
        """Those that were not written in place. None is copied until all are known to fit."""
        results: dict[str, tuple[Tensor, Value]] = {}
        for name, tensor in self.tensors.items():
            if name not in run.written:
                result = run.tensor(origin := variant.origin(tensor.output))
                if tensor.kind is not StateKind.KEPT:
                    StatePort(
                        tensor, self.require().slot(name, side), self.require().shapes[name]
                    ).check(result.dims)
                if tensor.kind is not StateKind.KEPT or result.nbytes:
                    results[name] = result, run.values[origin]
        shapes = {**self.contents.shapes, **run.written}
        shapes |= {name: result.dims for name, (result, _) in results.items()}
        with ExitStack() as retire:
            self._make_room(shapes, retire, Contents({**self.contents.shapes, **run.written}, side))
            for name, (result, value) in results.items():
                put(value, self.require().slot(name, side), result.nbytes)
            self.contents = Contents(shapes, side)

    # What its user does between runs.

    @uninterrupted
    def fill(
        self, shapes: Shapes, values: Mapping[str, Array], supplies: Mapping[str, Supply]
    ) -> None:
        """Start again with these shapes, and with zeros where there is no value."""
        with ExitStack() as retire:
            if self._blocks is None:
                self._blocks = self._moved(self._room_for(shapes), supplies, Contents({}))
            self._make_room(shapes, retire, Contents({}))
            for name, tensor in self.tensors.items():
                slot, size = self.require().slot(name, 0), _nbytes(tensor, shapes)
                if name in values:
                    put(tensor.to_stored(values[name]), slot, size)
                else:
                    _clear(slot, size)
            self.contents = Contents(shapes)

    @uninterrupted
    def copy(self) -> StateMemory:
        blocks, tensors = self.require(), list(self.tensors.values())
        twin = StateMemory(
            tensors, self._pack, self._owner, self._ranges, self.capacity, own=self.own
        )
        twin._blocks = self._moved(blocks.shapes, blocks.supplies, self.contents)
        twin.contents = self.contents
        return twin

    def write(self, name: str, value: Array) -> None:
        """The value has the shape that the tensor now has."""
        slot = self.require().slot(name, self.contents.side)
        put(self.tensors[name].to_stored(value), slot, value.nbytes)

    def read(self, name: str) -> Array:
        tensor, (shapes, side) = self.tensors[name], self.contents
        stored = fetch(self.require().slot(name, side), Tensor(name, tensor.dtype, shapes[name]))
        return np.asarray(tensor.to_model(stored), order="C")

    @uninterrupted
    def truncate(self, length: int) -> None:
        shapes, side = dict(self.contents.shapes), self.contents.side
        for tensor in (t for t in self._growing if shapes[t.name][t.stored_axis] > length):
            name, axis = tensor.name, tensor.stored_axis
            if math.prod(shapes[name][:axis]) > 1:  # what stays is not just its first bytes
                kept = self.read(name)[(slice(None),) * axis + (slice(length),)]
                put(kept, self.require().slot(name, side), kept.nbytes)
            shapes[name] = (*shapes[name][:axis], length, *shapes[name][axis + 1 :])
        self.contents = Contents(shapes, side)

    # Its memory.

    def move(
        self, backend: OpenBackend, supply: Supply, undo: ExitStack
    ) -> Callable[[], list[Lease]]:
        """Make a copy. The result commits to it, which cannot fail, and returns the old memory."""
        if self.own or self._blocks is None or backend.id not in self._blocks.leases:
            return list  # nothing to commit, and nothing to release
        supplies = {**self._blocks.supplies, backend.id: supply}
        with backend.blamed("copy a state to the new allocator"):
            blocks = self._moved(self._blocks.shapes, supplies, self.contents)
        undo.callback(release_all, blocks.held())
        return lambda: self._replace(blocks)

    def detach(self) -> list[Lease]:
        """Give up the memory, which is then the caller's to release."""
        return self._replace(None)

    def _replace(self, blocks: StateBlocks | None) -> list[Lease]:
        self._ports.clear()  # programs go before the memory that they point to
        old, self._blocks = self._blocks, blocks
        return old.held() if old else []

    def _room_for(self, shapes: Shapes) -> Shapes:
        roomy = dict(shapes)
        for tensor in self._growing:
            shape, axis = shapes[tensor.name], tensor.stored_axis
            roomy[tensor.name] = (*shape[:axis], self.capacity, *shape[axis + 1 :])
        return roomy

    def _make_room(self, shapes: Shapes, retire: ExitStack, keep: Contents) -> None:
        """Move, if the batch has changed, or a tensor that is kept has outgrown its slot."""
        blocks, wanted = self.require(), dict(self._room_for(shapes))
        for name, tensor in self.tensors.items():
            if tensor.kind is StateKind.KEPT:
                sizes = (blocks.shapes[name], wanted[name])
                wanted[name] = max(sizes, key=math.prod)
        if wanted != blocks.shapes:
            retire.callback(release_all, self._replace(self._moved(wanted, blocks.supplies, keep)))

    def _moved(self, shapes: Shapes, supplies: Mapping[str, Supply], keep: Contents) -> StateBlocks:
        with ExitStack() as undo:
            blocks = StateBlocks.allocate(self._pack, shapes, supplies, undo)
            for name in keep.shapes:
                size = _nbytes(self.tensors[name], keep.shapes)
                put(self.require().slot(name, keep.side), blocks.slot(name, keep.side), size)
            undo.pop_all()
        return blocks

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def _nbytes(tensor: StateTensor, shapes: Shapes) -> int:
    return math.prod(shapes[tensor.name]) * tensor.dtype.itemsize


def _clear(slot: Span, size: int) -> None:
    zeros = np.zeros(min(size, _ZEROS), np.uint8)
    for start in range(0, size, _ZEROS):
        slot.region.write(slot.offset + start, zeros[: size - start])
