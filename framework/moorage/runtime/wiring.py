"""Connecting a caller's tensors to a network's inputs and outputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from moorage.errors import InputError, ProtectedError, UnsupportedError, unknown
from moorage.graph.values import Tensor
from moorage.memory import Block, Region, Span, TensorHandle
from moorage.memory._block import Extent
from moorage.memory._lease import Lease
from moorage.runtime import tensors
from moorage.runtime.bound import Port
from moorage.runtime.engine import Engine, Ports
from moorage.runtime.report import Crossing
from moorage.runtime.signature import Signature, check_dtype
from moorage.runtime.slots import Slot
from moorage.runtime.stages import Stage


@dataclass(frozen=True)
class Wiring:
    """The result of a bind."""

    inputs: Mapping[str, TensorHandle]
    outputs: Mapping[str, TensorHandle]
    sized: Mapping[str, Tensor]
    ports: Ports
    stage: Stage
    copies: tuple[Crossing, ...]
    borrowed: tuple[Lease, ...]


def check_protection(engine: Engine, name: str, handle: TensorHandle, *, output: bool) -> None:
    if handle.protected and not engine.protected:
        raise ProtectedError(
            f"{name!r} is protected, but network {engine.name!r} is not. "
            "Load it with an allocator of protected memory."
        )
    if output and engine.protected and not handle.protected:
        raise ProtectedError(f"Output {name!r} of a protected network must be protected too.")


class Wirer:
    """Turns what a caller gave into handles, and decides which can be used in place."""

    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        users: Mapping[str, Sequence[Slot]],
        copy: bool | None,
    ) -> None:
        """`users` has the backends that touch each input and output."""
        self._engine, self._signature, self._users, self._copy = engine, signature, users, copy
        self._undo = ExitStack()
        self._ports: dict[str, Port] = {}
        self._copies: list[Crossing] = []
        self._borrowed: list[Lease] = []

    def wire(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Wiring:
        self._signature.check_names(inputs)
        if not isinstance(outputs, Mapping):
            raise InputError(f"Outputs go in a dict by name, not in a {type(outputs).__name__}.")
        for name in outputs.keys() - self._signature.outputs.keys():
            raise unknown("output", name, self._signature.outputs)
        with self._undo:
            sources = {name: self._input(name, inputs[name]) for name in self._signature.inputs}
            sized = {name: self._ports[name].tensor for name in sources}
            stage = self._engine.first(sized, {n: port.span for n, port in self._ports.items()})
            targets = {
                name: self._output(self._expected(name, stage), outputs.get(name), sources)
                for name in self._signature.outputs
            }
            self._check_overlaps(sources, targets)
            ports = Ports(self._ports)
            self._engine.warm(stage, ports)
            self._undo.pop_all()
        copies, borrowed = tuple(self._copies), tuple(self._borrowed)
        return Wiring(sources, targets, sized, ports, stage, copies, borrowed)

    def _input(self, name: str, value: Any) -> TensorHandle:
        declared = self._signature.inputs[name]
        if name in self._signature.frames and not isinstance(value, TensorHandle | Block):
            value = self._signature.array(name, value)
        handle = self._handle(declared, value, f"Input {name!r}")
        check_protection(self._engine, name, handle, output=False)
        self._connect(self._signature.sized(name, handle), handle, output=False)
        return handle

    def _expected(self, name: str, stage: Stage) -> Tensor:
        return stage.tensors.get(name, self._signature.outputs[name])

    def _output(
        self, expected: Tensor, value: Any, sources: Mapping[str, TensorHandle]
    ) -> TensorHandle:
        name = expected.name
        footing = self._engine.loaded()
        if (source := footing.arrangement.ties.get(name)) is not None:
            value = sources[source]
        if name in sources:
            if value is not None and value is not sources[name]:
                raise InputError(f"Output {name!r} is the input of that name. Leave it out.")
            return sources[name]
        if value is None:
            if not expected.sized:
                raise UnsupportedError(
                    f"The size of output {name!r} depends on the data. Use run(), or bind a tensor."
                )
            supply = footing.supplies[self._users[name][0].id]
            value = self._undo.enter_context(
                tensors.allocate(supply, expected.shape, expected.dtype)
            )
        elif not isinstance(value, TensorHandle | Block) and not tensors.has_memory(value):
            raise InputError(f"Output {name!r} needs memory to write to, not {value!r:.40}.")
        handle = self._handle(expected, value, f"Output {name!r}")
        check_protection(self._engine, name, handle, output=True)
        check_dtype("Output", expected, handle)
        if handle._readonly:
            raise InputError(f"Output {name!r} lies in read-only memory.")
        self._connect(replace(expected, shape=handle.shape, data=None), handle, output=True)
        return handle

    def _handle(self, tensor: Tensor, value: Any, what: str) -> TensorHandle:
        if isinstance(value, TensorHandle):
            return value
        shape = dtype = None
        if isinstance(value, int | float | list | tuple):
            dtype = tensor.dtype
        elif isinstance(value, Block) or _is_raw(value):
            shape, dtype = tensor.shape if tensor.sized else None, tensor.dtype
        slot = self._users[tensor.name][0]
        return self._undo.enter_context(tensors.adopt(slot, value, shape, dtype, self._copy, what))

    def _connect(self, tensor: Tensor, handle: TensorHandle, *, output: bool) -> None:
        lease = handle._held("bind")
        in_place = {}
        for slot in self._users[tensor.name]:
            region, obstacle = self._reach(handle, lease, slot)
            if region is not None:
                in_place[slot.id] = region
            if obstacle is None or not tensor.nbytes:
                continue
            self._permit_copy(tensor, handle, slot, obstacle)
            ends = (slot.id, "caller") if output else ("caller", slot.id)
            self._copies.append(Crossing(tensor.name, *ends, tensor.nbytes, "copy", obstacle))
        self._ports[tensor.name] = Port(tensor, Span(lease.region, 0, tensor.nbytes), in_place)

    def _permit_copy(self, tensor: Tensor, handle: TensorHandle, slot: Slot, obstacle: str) -> None:
        if self._copy is False:
            raise InputError(
                f"{tensor.name!r} cannot be used on {slot.id!r} without a copy ({obstacle}). "
                f"Pass copy=None, or take the tensor from allocate_tensor({slot.id!r}, ...)."
            )
        if self._engine.strict and self._copy is None and handle.backend != slot.id:
            raise UnsupportedError(
                f"strict=True forbids a copy of {tensor.name!r} between backends ({obstacle}). "
                f"Take the tensor from allocate_tensor({slot.id!r}, ...)."
            )

    def _reach(
        self, handle: TensorHandle, lease: Lease, slot: Slot
    ) -> tuple[Region | None, str | None]:
        """The region through which a backend uses a handle, and why there is a copy, if one."""
        if self._copy:
            return None, "a copy was asked for"
        if handle._opener is slot.opener:
            return lease.region, None if handle.zero_copy else tensors.why_copied(handle)
        if handle._opener is None:
            return None, tensors.why_copied(handle)
        try:
            borrowed = slot.opener.borrow(lease)
        except UnsupportedError as refusal:
            return None, f"it belongs to {handle.backend!r}; {refusal}"
        self._borrowed.append(borrowed)
        self._undo.callback(borrowed.release)
        return borrowed.region, None

    def _check_overlaps(
        self, sources: Mapping[str, TensorHandle], targets: Mapping[str, TensorHandle]
    ) -> None:
        ties = self._engine.loaded().arrangement.ties
        written = {name for name in targets if name not in sources and name not in ties}
        handles = {**sources, **{name: targets[name] for name in written}}
        extents = {name: handle._extent() for name, handle in handles.items()}
        for output, other in _clashes(extents, written):
            raise InputError(
                f"Output {output!r} overlaps {other!r} in memory, so a run would spoil it. "
                "Give each output memory of its own."
            )


def _is_raw(value: Any) -> bool:
    """Whether it is a buffer that says nothing of what it holds, such as an mmap."""
    try:
        with memoryview(value) as view:
            return view.format == "B" and view.ndim == 1 and not hasattr(value, "dtype")
    except (TypeError, ValueError):
        return False


def _clashes(extents: Mapping[str, Extent], written: Set[str]) -> Iterator[tuple[str, str]]:
    """Pairs that overlap, a written one first. If there are any, this finds at least one."""
    furthest: dict[tuple[Hashable, bool], str] = {}
    for name in sorted(extents, key=lambda name: (extents[name].start, name)):
        extent, writes = extents[name], name in written
        for rival_writes in (True, False) if writes else (True,):
            rival = furthest.get((extent.space, rival_writes))
            if rival is not None and extents[rival].overlaps(extent):
                yield (rival, name) if rival_writes else (name, rival)
        leader = furthest.setdefault((extent.space, writes), name)
        if extents[leader].end < extent.end:
            furthest[extent.space, writes] = name
