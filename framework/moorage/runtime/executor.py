"""The inside of a network: from inputs to outputs, variant by variant, in one workspace."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from moorage._interrupts import uninterrupted
from moorage._progress import kernels_compiled
from moorage.compilation.compiled import ArenaKey, CompiledNetwork, Match, Stage, Variant
from moorage.compilation.counts import at_bounds
from moorage.errors import AllocatorError, InputError, OutOfMemoryError, ProtectedError, StateError
from moorage.graph.limits import HOST_BYTES
from moorage.graph.values import Tensor
from moorage.memory._transfers import Value, fetch, put
from moorage.runtime.arenas import ArenaGroup, Workspace, release_all
from moorage.runtime.bound import Binder, BoundVariant
from moorage.runtime.memory import NetworkMemory, SizedLayout
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.ports import CacheKey, Port, Ports
from moorage.runtime.queue import RunQueue
from moorage.runtime.tasks import RunContext, Unplanned
from moorage.runtime.variants import Variants
from moorage.symbolic import Evaluator

if TYPE_CHECKING:
    from moorage.runtime.profile import Profiler
    from moorage.runtime.state_memory import StateMemory

_NO_KEY = CacheKey()
_COUNT_HEADROOM = 1.125
"""Counts waver from run to run, so an arena that grows for one gets this much more."""


class LastRun(NamedTuple):
    """What the report tells of the latest run."""

    matches: Sequence[Match] = ()
    unplanned: Sequence[Unplanned] = ()
    specialised: int = 0
    compiled: int = 0


class Executor:
    """Runs a compiled network. The runtime holds this, and only users hold the `Network`."""

    def __init__(
        self,
        name: str,
        compiled: CompiledNetwork,
        variants: Variants,
        backends: Mapping[str, OpenBackend],
        group: ArenaGroup,
        *,
        protected: bool,
        strict: bool,
    ) -> None:
        self.name, self.compiled, self.backends, self.group = name, compiled, backends, group
        held = {name for each in compiled.arrangement.state for name in (each.name, each.output)}
        self.signature = compiled.signature.without(held) if held else compiled.signature
        """As the caller sees it: without the tensors that a state holds."""
        self.protected, self.strict = protected, strict
        self.memory: NetworkMemory | None = None
        """None unless the network is loaded."""
        self.queue = RunQueue(name, len(group.workspaces))
        self.unbound = Ports({})
        self.last = LastRun(tuple(Match(v, v.domain.example) for v in compiled.variants)[:1])
        self.delayed_runs = 0
        self.states: weakref.WeakKeyDictionary[StateMemory, None] = weakref.WeakKeyDictionary()
        self._has_had_state = False
        self.variants = variants

    def loaded(self) -> NetworkMemory:
        if (memory := self.memory) is None:
            raise StateError(self.queue.refusal)
        return memory

    def match(self, stage: Stage, tensors: Mapping[str, Tensor], context: RunContext) -> Match:
        """The variant that goes on from a stage, given its inputs' sizes."""
        facts: list[Hashable] = [tensor.shape for tensor in tensors.values()]
        if stage.valued:
            tensors = _with_values(stage, tensors, context.values)
            facts += (tensors[name].value().tobytes() for name in stage.valued)
        key = (stage.position, *facts)
        if (match := self.variants.recent.get(key)) is None:
            self.loaded()  # or its backends may be closed, and unfit to specialise
            match, new = self.variants.find(key, stage, tensors)
            context.specialised += new
        return match

    def run(self, context: RunContext, ports: Ports, profiler: Profiler | None = None) -> Variant:
        """Run once, and return the last variant. Unbound outputs appear in `context.values`."""
        match = self.match(self.compiled.start, context.inputs, context)
        return self.group.lend(self.run_in, match, context, ports, profiler)

    def at_bounds(self, match: Match) -> list[Match]:
        """The stages that follow one, if each count comes out at its bound."""
        return list(
            at_bounds(match, lambda stage, given: self.variants.find(None, stage, given)[0])
        )

    def prepare_all(
        self, workspace: Workspace, matches: Sequence[Match], context: RunContext, ports: Ports
    ) -> None:
        """Bind a run's first stage. The later ones get room and kernels, if memory allows."""
        self.prepare(workspace, matches[0], context, ports)
        with suppress(*() if self.strict else (OutOfMemoryError, AllocatorError)):
            for match in matches[1:]:
                self.prepare(workspace, match, RunContext({}, {}), self.unbound)

    def _reserve_bounds(self, match: Match, context: RunContext) -> None:
        """For a shape that the load could not foresee, so that no later data finds less room."""
        if not self.compiled.at_bounds:
            context.reserved = self.loaded().with_room(context.reserved, self.at_bounds(match))

    def advance(
        self,
        workspace: Workspace,
        memory: StateMemory,
        context: RunContext,
        ports: Ports,
        profiler: Profiler | None,
    ) -> Variant:
        """Run once with a state, whose lock the caller has."""
        self.loaded()
        ports = memory.enter(context, ports)
        match = self.match(self.compiled.start, context.inputs, context)
        if memory.reserved is None and match.variant.symbolic:
            memory.reserved = self._arenas_when_full(match, memory, context)
        context.reserved = memory.reserved or {}
        return self.run_in(workspace, match, context, ports, profiler)

    def _arenas_when_full(
        self, match: Match, memory: StateMemory, context: RunContext
    ) -> dict[ArenaKey, int] | None:
        """What this run would need at the state's capacity; None if its variant cannot tell."""
        if (tensors := memory.when_full(context.inputs, self.compiled.signature.inputs)) is None:
            return None
        start = self.compiled.start
        _, symbols = start.symbols(_with_values(start, tensors, context.values))
        if not Evaluator.of_domain(match.variant.domain)(symbols):
            return None
        return dict(self.loaded().place(match.variant, symbols).arenas)

    def add_state(self, workspace: Workspace, memory: StateMemory) -> None:
        """Take in a new state. A load cannot bind without one, so the first compiles kernels."""
        for match in () if self._has_had_state else self.compiled.foreseen:
            with suppress(InputError):  # the state need not have room for the variant's example
                self.prepare(workspace, match, RunContext({}, {}), memory.ports(self.unbound))
        self._has_had_state, self.states[memory] = True, None

    def run_in(
        self,
        workspace: Workspace,
        match: Match,
        context: RunContext,
        ports: Ports,
        profiler: Profiler | None,
    ) -> Variant:
        matches = [match]
        try:
            while True:
                variant, symbols = match
                bound = workspace.bound.get(ports.keys.get(variant, _NO_KEY))
                if (
                    profiler is not None
                    or bound is None
                    or not bound.suits(symbols, context.values)
                ):
                    if variant.counts and self.strict and len(matches) == 1:
                        self._reserve_bounds(match, context)
                    bound = self.prepare(workspace, match, context, ports, profiler)
                if context.wanted is not None and variant.following is None:
                    every = set(map(variant.origin, self.signature.outputs))
                    context.unwanted = every.difference(map(variant.origin, context.wanted))
                for task in bound.tasks:
                    task(context)
                if (stage := variant.following) is None:
                    break
                match = self.match(
                    stage, {t.name: context.tensor(t.name) for t in stage.inputs}, context
                )
                matches.append(match)
            if bound.leftover:
                _deliver(bound.leftover, context, ports.by_name)
            if context.finish:
                context.finish(variant, context)
            self.last = LastRun(matches, context.unplanned, context.specialised, context.compiled)
            if context.specialised or context.compiled:
                self.delayed_runs += 1
            return variant
        finally:
            if context.leases:
                release_all(context.leases)

    @uninterrupted
    def prepare(
        self,
        workspace: Workspace,
        match: Match,
        context: RunContext,
        ports: Ports,
        profiler: Profiler | None = None,
    ) -> BoundVariant:
        """Find room for a shape, and bind the variant there or only fill in its new numbers."""
        memory = self.loaded()
        for backend in self.backends.values():
            backend.require()
        placed = memory.place(*match)
        if context.reserved:
            try:
                self._grow(workspace, memory, placed._replace(arenas=context.reserved), context)
            except OutOfMemoryError:
                context.reserved.clear()  # they will grow as they must
        self._grow(workspace, memory, placed, context)
        before = kernels_compiled()
        bound = self.bind(match, placed, memory, workspace, ports, context.values, profiler)
        context.compiled += kernels_compiled() - before
        return bound

    def bind(
        self,
        match: Match,
        placed: SizedLayout,
        memory: NetworkMemory,
        workspace: Workspace,
        ports: Ports,
        values: Mapping[str, Value] | None = None,
        profiler: Profiler | None = None,
    ) -> BoundVariant:
        """The result stays in the workspace until a swap, an unload or a new arena empties that."""
        variant, symbols = match
        key = ports.keys.get(variant) or ports.keys.setdefault(variant, CacheKey())
        bound: BoundVariant | None = None if profiler else workspace.bound.get(key)
        if bound is None or bound.layout() is not placed.plan.layout:
            if self.protected:
                _refuse_read_back(variant)
            bound = Binder(variant, placed.plan, memory, workspace, ports, profiler).bind()
            if profiler is None:
                workspace.bound[key] = bound
        bound.resize(symbols, placed, values or {})
        return bound

    def _grow(
        self, workspace: Workspace, memory: NetworkMemory, placed: SizedLayout, context: RunContext
    ) -> None:
        alignment = placed.plan.layout.alignment
        sizes = {
            key: max(size, memory.reserved.get(key, 0))
            for key, size in placed.arenas.items()
            if not workspace.fits(key, size, alignment)
        }
        if sizes:
            counted = self.compiled.read_backs and not self.compiled.unbounded
            headroom = _COUNT_HEADROOM if counted and not self.strict else 1
            workspace.grow(sizes, memory.limit, memory.supplies, alignment, self.name, headroom)
            reason = "no arena this large was at hand for these shapes"
            grown = (Unplanned("(arena)", k.backend, workspace.size(k), reason) for k in sizes)
            context.unplanned += grown


def _with_values(
    stage: Stage, tensors: Mapping[str, Tensor], values: Mapping[str, Value]
) -> dict[str, Tensor]:
    return {**tensors, **{name: _with_value(tensors[name], values) for name in stage.valued}}


def _with_value(tensor: Tensor, values: Mapping[str, Value]) -> Tensor:
    if tensor.nbytes > HOST_BYTES:
        raise InputError(f"{tensor.name!r} decides a shape, and has over {HOST_BYTES} bytes.")
    return Tensor.of(tensor.name, fetch(values[tensor.name], tensor))


def _deliver(leftover: Mapping[str, str], context: RunContext, ports: Mapping[str, Port]) -> None:
    """The outputs that are an input, a shape value, or something that was held on the way."""
    for name, origin in leftover.items():
        if origin in context.unwanted:
            continue
        tensor, value = context.tensor(origin), context.values[origin]
        if (port := ports.get(name)) is None:
            context.values[origin] = fetch(value, tensor)
        elif value is not port.span:
            port.check(tensor.dims)
            context.shapes[name] = tensor.dims
            put(value, port.span, tensor.nbytes)


def _refuse_read_back(variant: Variant) -> None:
    for call in variant.calls:
        if call.program.reads_back:
            raise ProtectedError(
                f"A protected network cannot run this model on {call.backend!r}: the program "
                "reports to the host, for instance whether an index was in range."
            )
