"""The way of each tensor through a variant: in, from backend to backend, and out."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

from moorage.compilation.aliasing import Move, Needs, Use
from moorage.compilation.compiled import (
    Action,
    BufferId,
    CompiledNetwork,
    CopyAcross,
    CopyIn,
    CopyOut,
    Crossing,
    Execute,
    ProgramCall,
    StateKind,
    StateTensor,
    Variant,
)
from moorage.memory import MemorySource
from moorage.planning import Buffer, Plan
from moorage.plugins import Step
from moorage.symbolic import known, maximum, same


class MemoryTarget(Protocol):
    """One backend's memory, as far as a layout depends on it."""

    source: MemorySource
    shared_sources: frozenset[MemorySource]
    """What the backend can use in place."""
    factory: type
    """The class of its best handle factory."""
    alignment: int
    max_buffer_bytes: int | None

    def plan(self, buffers: Sequence[Buffer], pool: str, *, quick: bool) -> Plan:
        """A checked plan, by the planner that was chosen for this pool, or by a `quick` one."""

    def is_tight(self, pool: str) -> bool:
        """Whether that planner only wants a small plan, so that its gaps may be closed."""


class Routes:
    """Lays a variant's calls end to end, with the transfers that they need between them."""

    def __init__(
        self, variant: Variant, network: CompiledNetwork, memory: Mapping[str, MemoryTarget]
    ) -> None:
        outputs = set(map(variant.origin, network.signature.outputs))
        carried = variant.following.inputs if variant.following else ()
        self._variant, self._memory, self._arrangement = variant, memory, network.arrangement
        self._bindable = network.signature.inputs.keys() | outputs
        self._leaving = outputs.union(tensor.name for tensor in carried)
        self._made: dict[str, BufferId] = {}
        self._present: dict[tuple[str, str], BufferId] = {}
        self._uses: list[Use] = []
        self._sizes: dict[BufferId, int] = {}
        self._pinned: set[BufferId] = set()
        self._ties: dict[BufferId, BufferId] = {}
        self.actions: list[tuple[int, Action]] = []
        """Each with the moment at which it starts. Every step of a program is a moment."""
        self.crossings: list[Crossing] = []
        self.in_state: dict[BufferId, str] = {}
        self.dropped: set[int] = set()
        """The moments at which a cache would be copied onto itself."""
        self.lasting: set[BufferId] = set()
        self._network = network
        self._results = {variant.origin(each.output): each for each in self._arrangement.state}
        for number, call in enumerate(variant.calls):
            self._add(number, call)
        self._route_state()

    @property
    def needs(self) -> Needs:
        alignment = max((call.program.alignment for call in self._variant.calls), default=1)
        return Needs(self._uses, self._sizes, self._pinned, self._ties, alignment)

    def _add(self, number: int, call: ProgramCall) -> None:
        backend, sizes, steps = call.backend, call.program.buffers, call.program.steps
        named = {name for step in steps for name in (*step.reads, *step.writes, *step.scratch)}
        buffers = {name: BufferId(backend, name, number) for name in sizes if name in named}
        for local, name in call.inputs.items():
            if local in named:
                buffers[local] = self._input_buffer(name, backend)
        for name in call.outputs:
            buffers[name] = self._output_buffer(name, backend)
        for local, buffer in buffers.items():
            self._sizes[buffer] = maximum(self._sizes.get(buffer, sizes[local]), sizes[local])
        # Outputs stay until the call has ended; an empty one may have no step at all.
        ending = Use(reads=tuple(buffers[name] for name in call.outputs))
        self._add_action(Execute(call, buffers), *(_use(step, buffers) for step in steps), ending)
        for name in call.outputs:
            if name in self._leaving and (self._variant.following or name not in self._results):
                self._add_action(CopyOut(buffers[name]))
                if self._is_carried_in_place(name):
                    self.lasting.add(buffers[name])
                    self._pinned.add(buffers[name])

    def _is_carried_in_place(self, name: str) -> bool:
        """Whether a tensor that leaves is only for later stages, and they need no host copy."""
        stage = self._variant.following
        own = name not in self._bindable and name not in self._results
        return own and stage is not None and stage.counted and name not in stage.valued

    def _route_state(self) -> None:
        """Let the state's tensors be used where they lie, or else have them copied."""
        for tensor in self._arrangement.state:
            home, origin = self._network.home(tensor), self._variant.origin(tensor.output)
            for backend in self._memory:
                if (past := self._present.get((backend, tensor.name))) is None:
                    continue
                if (obstacle := self._obstacle(past, home)) is None:
                    self.in_state[past] = tensor.name
                else:
                    self._note_copy(past, "state", backend, obstacle)
            if (present := self._made.get(origin)) is None:
                continue
            if (obstacle := self._obstacle(present, home) or self._hazard(tensor, present)) is None:
                self.in_state[present] = tensor.output
            else:
                self._note_copy(present, present.backend, "state", obstacle)
            if not self._variant.following:  # it stays until nothing can fail any more
                self._add_action(CopyOut(present), Use(reads=(present,)))

    def _obstacle(self, buffer: BufferId, home: str) -> str | None:
        if buffer.backend != home:
            return f"the state lies on {home!r}"
        padded = not known(self._sizes[buffer] == self._variant.tensors[buffer.name].nbytes)
        return f"{home!r} pads it" if padded else None

    def _hazard(self, tensor: StateTensor, present: BufferId) -> str | None:
        """Why writing the output in the state's memory could spoil what that holds.

        A cache is safe if its program begins it with a copy of the past. That copy is dropped.
        """
        if tensor.kind in (StateKind.FIXED, StateKind.OVERWRITTEN):
            return None
        sized, past = self._variant.tensors.get(tensor.name), BufferId(present.backend, tensor.name)
        if tensor.kind is StateKind.CACHE and sized:
            if known(sized.nbytes == 0):
                return None
            moment, move = self._first_writes.get(present, (0, None))
            whole = move and same(move[2:], (sized.nbytes, 0, 0))
            if move and whole and move.source == past and past in self.in_state:
                self.dropped.add(moment)
                return None
        return "it is made afresh, not by adding to what the state holds"

    @cached_property
    def _first_writes(self) -> dict[BufferId, tuple[int, Move | None]]:
        timed = reversed(list(enumerate(self._uses)))
        return {buffer: (moment, use.move) for moment, use in timed for buffer in use.writes}

    def _note_copy(self, buffer: BufferId, source: str, target: str, reason: str) -> None:
        if not known((size := self._variant.tensors[buffer.name].nbytes) == 0):
            self.crossings.append(Crossing(buffer.name, source, target, size, "copy", reason))

    def _add_action(self, action: Action, *uses: Use) -> None:
        self.actions.append((len(self._uses), action))
        self._uses += uses

    def _output_buffer(self, name: str, backend: str) -> BufferId:
        buffer = self._made[name] = self._present[backend, name] = self._buffer(backend, name)
        if (source := self._arrangement.ties.get(name)) is not None:
            self._ties[buffer] = self._input_buffer(source, backend)
        return buffer

    def _input_buffer(self, name: str, backend: str) -> BufferId:
        """Where a backend finds a tensor, after whatever it takes to get it there."""
        if (backend, name) not in self._present:
            made = self._made.get(name)
            found = self._copy_in(name, backend) if made is None else self._cross(made, backend)
            self._present[backend, name] = found
        return self._present[backend, name]

    def _copy_in(self, name: str, backend: str) -> BufferId:
        buffer = self._buffer(backend, name)
        self._add_action(CopyIn(buffer), Use(writes=(buffer,)))
        return buffer

    def _cross(self, made: BufferId, backend: str) -> BufferId:
        route, reason = self._route(made, backend)
        size = self._variant.tensors[made.name].nbytes
        self.crossings.append(Crossing(made.name, made.backend, backend, size, route, reason))
        if route != "copy":
            self._pinned.add(made)
            return made
        buffer = self._buffer(backend, made.name)
        self._add_action(CopyAcross(made, buffer), Use(reads=(made,), writes=(buffer,)))
        return buffer

    def _route(self, made: BufferId, backend: str) -> tuple[str, str]:
        theirs, ours = self._memory[made.backend], self._memory[backend]
        kind = theirs.source.name
        if made.name in self._bindable:
            return "copy", "it is an output too, and may lie in the caller's memory"
        if theirs.source is MemorySource.DEVICE:
            return "copy", f"only {made.backend!r} can address its DEVICE memory"
        if theirs.source not in ours.shared_sources:
            return "copy", f"{backend!r} cannot use {kind} memory in place"
        if theirs.source not in theirs.shared_sources:
            return "copy", f"{made.backend!r} works on a shadow copy of its {kind} memory"
        if theirs.factory is ours.factory:
            return "direct", f"both use {kind} memory through the same handle factory"
        return "import", f"{backend!r} imports {kind} memory in place"

    def _buffer(self, backend: str, name: str) -> BufferId:
        buffer = BufferId(backend, name)
        self._sizes[buffer] = self._variant.tensors[name].nbytes
        if name in self._bindable:
            self._pinned.add(buffer)
        return buffer


def _use(step: Step, buffers: Mapping[str, BufferId]) -> Use:
    """What a step touches. Constants are left out, as they lie with the weights."""
    move, copy = None, step.copy
    if copy and copy.source in buffers:
        source, target = buffers[copy.source], buffers[copy.target]
        move = Move(source, target, copy.size, copy.source_offset, copy.target_offset)
    return Use(
        tuple(buffers[name] for name in step.reads if name in buffers),
        tuple(buffers[name] for name in (*step.writes, *step.scratch)),
        tuple((buffers[new], buffers[old]) for new, old in step.in_place if old in buffers),
        move,
    )
