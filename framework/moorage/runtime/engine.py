"""The inside of a network: from inputs to outputs, stage by stage, in one workspace."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from moorage.errors import InputError, ProtectedError, StateError
from moorage.graph.values import Array, Tensor
from moorage.memory._supply import Supply
from moorage.runtime.bound import Binder, Bound, Passage, Port, finish
from moorage.runtime.footing import Footing
from moorage.runtime.layout import ArenaKey, Layout
from moorage.runtime.profile import Profiler
from moorage.runtime.report import Unplanned
from moorage.runtime.slots import Slot
from moorage.runtime.stages import HOST_BYTES, Specialiser, Stage
from moorage.runtime.transfers import Value, fetch
from moorage.runtime.workspaces import Workspace, Workspaces, release_all


@dataclass(eq=False)
class Household:
    """Networks that share their workspaces, and therefore their allocators."""

    workspaces: Workspaces
    own: Mapping[str, Supply] | None
    """What `allocators=` gave. Without it, the networks follow the runtime's allocators."""
    members: weakref.WeakSet[Engine] = field(default_factory=weakref.WeakSet)

    @property
    def backends(self) -> set[str]:
        return {backend for member in self.members for backend in member.slots}


class Ports:
    """A binding's tensors, by name. Stages that are bound to them are cached while it lives."""

    def __init__(self, ports: Mapping[str, Port]) -> None:
        self.by_name = ports
        self.tickets: weakref.WeakKeyDictionary[Stage, _Ticket] = weakref.WeakKeyDictionary()


class _Ticket:
    """A cache key that dies with either the binding or the stage."""


_NO_TICKET = _Ticket()


@dataclass(eq=False)
class Engine:
    name: str
    slots: Mapping[str, Slot]
    specialiser: Specialiser
    keys: tuple[str, ...]
    """The inputs whose values decide shapes."""
    household: Household
    protected: bool
    rooted: frozenset[str]
    """The backends that cannot move it to another allocator."""
    strict: bool
    footing: Footing | None = None
    """None once the network is unloaded."""
    reserved: dict[ArenaKey, int] = field(default_factory=dict)
    last: tuple[Sequence[Stage], Sequence[Unplanned]] = ((), ())
    """The stages of the latest run, and what it had to allocate."""
    plain: Ports = field(default_factory=lambda: Ports({}))

    def loaded(self) -> Footing:
        if (footing := self.footing) is None:
            raise StateError(f"Network {self.name!r} was unloaded. Load it again to use it.")
        return footing

    def first(self, inputs: Mapping[str, Tensor], values: Mapping[str, Value]) -> Stage:
        """The stage that starts a run on these sized inputs."""
        facts: list[Hashable] = [tensor.shape for tensor in inputs.values()]
        if self.keys:
            self.loaded()  # or its backends may be closed, and unfit to specialise
            inputs = {**inputs, **{key: _with_value(inputs[key], values) for key in self.keys}}
            facts += (inputs[key].value().tobytes() for key in self.keys)
        return self.specialiser.after(None, tuple(facts), inputs.values())

    def run(
        self, stage: Stage, values: dict[str, Value], ports: Ports, profiler: Profiler | None = None
    ) -> Stage:
        """Run from `stage` on, and return the last one. Unbound outputs appear in `values`."""
        return self.household.workspaces.lend(self.run_in, stage, values, ports, profiler)

    def run_in(
        self,
        workspace: Workspace,
        stage: Stage,
        values: dict[str, Value],
        ports: Ports,
        profiler: Profiler | None,
    ) -> Stage:
        passage, stages = Passage(values), [stage]
        try:
            while True:
                bound = workspace.bound.get(ports.tickets.get(stage, _NO_TICKET))
                if bound is None or profiler is not None:
                    bound = self._settle(workspace, stage, ports, passage, profiler)
                for task in bound.tasks:
                    task(passage)
                if not stage.rest:
                    break
                stages.append(stage := self._following(stage, passage))
            if bound.leftover:
                finish(bound, passage, ports.by_name)
            self.last = stages, passage.unplanned
            return stage
        finally:
            if passage.leases:
                release_all(passage.leases)

    def warm(self, stage: Stage, ports: Ports) -> None:
        """Do now what the first run would have to do: find room, and bind."""
        self.household.workspaces.lend(self._settle, stage, ports, Passage({}), None)

    def bind(self, stage: Stage, footing: Footing, workspace: Workspace, ports: Ports) -> Bound:
        """The result stays in the workspace until a swap, an unload or a new arena empties that."""
        if self.protected:
            _refuse_read_back(stage)
        bound = Binder(stage, footing, workspace, ports.by_name).bind()
        workspace.bound[ports.tickets.setdefault(stage, _Ticket())] = bound
        return bound

    def _settle(
        self,
        workspace: Workspace,
        stage: Stage,
        ports: Ports,
        passage: Passage,
        profiler: Profiler | None,
    ) -> Bound:
        footing = self.loaded()
        for slot in self.slots.values():
            slot.require()
        self._grow(workspace, footing, footing.layout(stage), passage)
        if profiler is not None:
            return Binder(stage, footing, workspace, ports.by_name, profiler).bind()
        return self.bind(stage, footing, workspace, ports)

    def _grow(
        self, workspace: Workspace, footing: Footing, layout: Layout, passage: Passage
    ) -> None:
        """The old arena goes only once the new one is there, so that a refusal costs nothing."""
        sizes = {
            key: max(size, self.reserved.get(key, 0))
            for key, size in layout.arenas.items()
            if not workspace.fits(key, size, layout.alignment)
        }
        if not sizes:
            return
        with ExitStack() as undo:
            draft = workspace.draft(sizes, footing.supplies, layout.alignment, self.name, undo)
            workspace.become(draft)
        reason = "no arena this large was at hand for these shapes"
        passage.unplanned += (Unplanned("(arena)", k.backend, n, reason) for k, n in sizes.items())

    def _following(self, stage: Stage, passage: Passage) -> Stage:
        learnt = {tensor.name: tensor for tensor in passage.found}
        passage.found.clear()
        for name in stage.awaits:
            learnt[name] = _with_value(learnt.get(name) or stage.tensors[name], passage.values)
        facts = tuple((t.shape, t.constant and t.value().tobytes()) for t in learnt.values())
        return self.specialiser.after(stage, facts, learnt.values())


def _with_value(tensor: Tensor, values: Mapping[str, Value]) -> Tensor:
    if tensor.nbytes > HOST_BYTES:
        raise InputError(f"{tensor.name!r} decides a shape, and has over {HOST_BYTES} bytes.")
    array: Array = fetch(values[tensor.name], tensor)
    return Tensor.of(tensor.name, array)


def _refuse_read_back(stage: Stage) -> None:
    for call in stage.calls:
        if call.program.reads_back:
            raise ProtectedError(
                f"A protected network cannot run this model on {call.slot.id!r}: the program "
                "reports to the host, for instance whether an index was in range."
            )
