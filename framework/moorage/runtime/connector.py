"""Making a binding: from what a caller gave to handles, used in place wherever that can be."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from moorage.compilation.compiled import Crossing, Match
from moorage.compilation.signature import check_dtype
from moorage.errors import InputError, ProtectedError, UnsupportedError, unknown
from moorage.graph.values import Array, Tensor
from moorage.memory import Block, Region, Span, TensorHandle, _tensors
from moorage.memory._block import Extent
from moorage.memory._lease import Lease
from moorage.runtime.binding import Binding, BoundState
from moorage.runtime.executor import Executor
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.ports import Port, Ports
from moorage.runtime.tasks import RunContext
from moorage.symbolic import evaluated


def check_protection(executor: Executor, name: str, handle: TensorHandle, *, output: bool) -> None:
    if handle.protected and not executor.protected:
        raise ProtectedError(
            f"{name!r} is protected, but network {executor.name!r} is not. "
            "Load it with an allocator of protected memory."
        )
    if output and executor.protected and not handle.protected:
        raise ProtectedError(f"Output {name!r} of a protected network must be protected too.")


class Connector:
    """Turns what a caller gave into handles, and decides which can be used in place."""

    def __init__(
        self, executor: Executor, copy: bool | None, state: BoundState | None = None
    ) -> None:
        self._executor, self._signature, self._copy = executor, executor.signature, copy
        self._state = state
        self._users = {
            name: [executor.backends[backend] for backend in backends]
            for name, backends in executor.compiled.users.items()
        }
        self._undo = ExitStack()
        self._ports: dict[str, Port] = {}
        self._copies: list[Crossing] = []
        self._borrowed: list[Lease] = []
        self._sized_later: Set[str] = frozenset()
        """The outputs whose sizes are known only once a run has read something back."""

    def connect(
        self, network: object, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> Binding:
        """The binding keeps `network`, since one that nothing holds is collected, and forgotten."""
        executor, signature = self._executor, self._signature
        values = signature.completed(inputs := signature.spread(inputs))
        if not isinstance(outputs, Mapping):
            raise InputError(f"Outputs go in a dict by name, not in a {type(outputs).__name__}.")
        for name in outputs.keys() - signature.outputs.keys():
            raise unknown("output", name, signature.outputs)
        with self._undo:
            own = {name: self._default(name, values[name]) for name in values if name not in inputs}
            sources = {n: self._input(n, own.get(n, values[n])) for n in signature.inputs}
            sized = {name: port.tensor for name, port in self._ports.items()}
            context = RunContext(sized, {name: port.span for name, port in self._ports.items()})
            if self._state:
                self._state.enter(context)
            match = executor.match(executor.compiled.start, context.inputs, context)
            matches = [match, *executor.at_bounds(match)]
            self._sized_later = signature.outputs.keys() - match.variant.tensors.keys()
            targets = {
                name: self._output(
                    _largest(declared, matches if outputs.get(name) is None else matches[:1]),
                    outputs.get(name),
                    sources,
                )
                for name, declared in signature.outputs.items()
            }
            self._check_overlaps(sources, targets)
            ports = Ports(self._ports)
            if self._state is None:  # or else its shapes may change before the first run
                executor.group.lend(executor.prepare_all, matches, context, ports)
            self._undo.pop_all()
        kept = network, self._borrowed
        return Binding(executor, sources, targets, ports, match, self._copies, kept, self._state)

    def _default(self, name: str, value: Array) -> TensorHandle | Array:
        """An input that was left out gets a tensor of its own, which the caller may rewrite."""
        if self._executor.protected:  # the host cannot write to that memory
            return value.copy()
        supply = self._executor.loaded().supplies[self._users[name][0].id]
        handle = self._undo.enter_context(_tensors.allocate(supply, value.shape, value.dtype))
        with handle.map("w") as mapped:
            mapped[...] = value
        return handle

    def _input(self, name: str, value: Any) -> TensorHandle:
        declared = self._signature.inputs[name]
        if name in self._signature.frames and not isinstance(value, TensorHandle | Block):
            value = _tensors.as_array(value, f"Frame {name!r}", None)  # whole, with its padding
            self._signature.sized(name, value)
        handle = self._handle(declared, value, f"Input {name!r}")
        check_protection(self._executor, name, handle, output=False)
        self._connect(self._signature.sized(name, handle), handle, output=False)
        return handle

    def _output(
        self, expected: Tensor, value: Any, sources: Mapping[str, TensorHandle]
    ) -> TensorHandle:
        name = expected.name
        if name in sources:
            if value is not None and value is not sources[name]:
                raise InputError(f"Output {name!r} is the input of that name. Leave it out.")
            return sources[name]
        if value is None:
            if not expected.sized:
                raise UnsupportedError(
                    f"The size of output {name!r} depends on the data, and has no known bound. "
                    "Use run(), or bind a tensor that is large enough."
                )
            supply = self._executor.loaded().supplies[self._users[name][0].id]
            value = self._undo.enter_context(
                _tensors.allocate(supply, expected.shape, expected.dtype)
            )
        elif not isinstance(value, TensorHandle | Block) and not _tensors.has_memory(value):
            raise InputError(f"Output {name!r} needs memory to write to, not {value!r:.40}.")
        handle = self._handle(expected, value, f"Output {name!r}")
        check_protection(self._executor, name, handle, output=True)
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
        elif tensor.name in self._signature.frames and value.flags.c_contiguous:
            shape = tensor.shape
        backend = self._users[tensor.name][0]
        return self._undo.enter_context(
            _tensors.adopt(backend.importer, value, shape, dtype, self._copy, what)
        )

    def _connect(self, tensor: Tensor, handle: TensorHandle, *, output: bool) -> None:
        lease = handle._held("bind")
        in_place = {}
        for backend in self._users[tensor.name]:
            region, obstacle = self._region_for(handle, lease, backend)
            if region is not None:
                in_place[backend.id] = region
            if obstacle is None or not tensor.nbytes:
                continue
            self._permit_copy(tensor, handle, backend, obstacle)
            ends = (backend.id, "caller") if output else ("caller", backend.id)
            self._copies.append(Crossing(tensor.name, *ends, tensor.nbytes, "copy", obstacle))
        span, variable_size = (
            Span(lease.region, 0, tensor.nbytes),
            output and tensor.name in self._sized_later,
        )
        self._ports[tensor.name] = Port(tensor, span, in_place, variable_size)

    def _permit_copy(
        self, tensor: Tensor, handle: TensorHandle, backend: OpenBackend, obstacle: str
    ) -> None:
        if self._copy is False:
            raise InputError(
                f"{tensor.name!r} cannot be used on {backend.id!r} without a copy ({obstacle}). "
                f"Pass copy=None, or take the tensor from allocate_tensor({backend.id!r}, ...)."
            )
        if self._executor.strict and self._copy is None and handle.backend != backend.id:
            raise UnsupportedError(
                f"strict=True forbids a copy of {tensor.name!r} between backends ({obstacle}). "
                f"Take the tensor from allocate_tensor({backend.id!r}, ...)."
            )

    def _region_for(
        self, handle: TensorHandle, lease: Lease, backend: OpenBackend
    ) -> tuple[Region | None, str | None]:
        """The region through which a backend uses a handle, and why there is a copy, if one."""
        if self._copy:
            return None, "a copy was asked for"
        if handle._opener is backend.opener:
            return lease.region, None if handle.zero_copy else _tensors.why_copied(handle)
        if handle._opener is None:
            return None, _tensors.why_copied(handle)
        try:
            borrowed = backend.opener.borrow(lease)
        except UnsupportedError as refusal:
            return None, f"it belongs to {handle.backend!r}; {refusal}"
        self._borrowed.append(borrowed)
        self._undo.callback(borrowed.release)
        return borrowed.region, None

    def _check_overlaps(
        self, sources: Mapping[str, TensorHandle], targets: Mapping[str, TensorHandle]
    ) -> None:
        written = {name for name in targets if name not in sources}
        handles = {**sources, **{name: targets[name] for name in written}}
        extents = {name: handle._extent() for name, handle in handles.items()}
        for output, other in _overlapping_pairs(extents, written):
            raise InputError(
                f"Output {output!r} overlaps {other!r} in memory, so a run would spoil it. "
                "Give each output memory of its own."
            )


def _largest(output: Tensor, matches: Sequence[Match]) -> Tensor:
    """Sized by the first of a run's stages that knows it, if any does."""
    for variant, symbols in matches:
        if output.name in variant.tensors:
            return evaluated(variant.tensors[output.name], symbols)
    return output


def _is_raw(value: Any) -> bool:
    """Whether it is a buffer that says nothing of what it holds, such as an mmap."""
    try:
        with memoryview(value) as view:
            return view.format == "B" and view.ndim == 1 and not hasattr(value, "dtype")
    except (TypeError, ValueError):
        return False


def _overlapping_pairs(
    extents: Mapping[str, Extent], written: Set[str]
) -> Iterator[tuple[str, str]]:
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
