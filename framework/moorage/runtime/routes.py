"""The way of each tensor through a stage: in, from backend to backend, and out."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from moorage.memory import MemorySource
from moorage.memory._supply import Supply
from moorage.planning import Strategy
from moorage.plugins import Step
from moorage.runtime.aliasing import Move, Needs, Place, Use
from moorage.runtime.report import Crossing
from moorage.runtime.slots import Slot
from moorage.runtime.stages import Call, Stage


@dataclass(frozen=True)
class Arrangement:
    """What the author of a graph, such as a training step, asks of its memory."""

    ties: Mapping[str, str] = field(default_factory=dict)
    """Outputs that are written into an input's memory. The nodes then run in their given order."""
    variables: Set[str] = frozenset()
    """Inputs and outputs that are always bound in place, so that no arena holds room for them."""
    pools: Mapping[str, str] = field(default_factory=dict)
    """Tensors that live in an arena of their own, by its name."""
    scratch_pool: str = ""
    """The arena of the buffers that are no tensor's: a backend's scratch and its own copies."""
    planners: Mapping[str, str | Strategy] = field(default_factory=dict)


@dataclass(frozen=True)
class Load:
    """Put a value into the stage: an input, a result of an earlier stage, or one the host knows."""

    name: str
    place: Place


@dataclass(frozen=True)
class Store:
    """Take a value out: an output, or something that a later stage needs."""

    name: str
    place: Place


@dataclass(frozen=True)
class Cross:
    """Copy a tensor from one backend to another."""

    source: Place
    target: Place


@dataclass(frozen=True)
class Execute:
    """Run one program. Its steps are the stage's moments from `start` on."""

    call: Call
    places: Mapping[str, Place]
    start: int


Action = Load | Store | Cross | Execute


class Routes:
    """Lays a stage's calls end to end, with the transfers that they need between them."""

    def __init__(
        self,
        stage: Stage,
        supplies: Mapping[str, Supply],
        ports: Set[str],
        leaving: Set[str],
        arrangement: Arrangement,
    ) -> None:
        """`ports` are the tensors that a caller may bind; `leaving` those that are taken out."""
        self._stage, self._supplies, self._ports = stage, supplies, ports
        self._leaving, self._arrangement = leaving, arrangement
        self._slots = {call.slot.id: call.slot for call in stage.calls}
        self._made: dict[str, Place] = {}
        self._present: dict[tuple[str, str], Place] = {}
        self._uses: list[Use] = []
        self._sizes: dict[Place, int] = {}
        self._pinned: set[Place] = set()
        self._ties: dict[Place, Place] = {}
        self.actions: list[Action] = []
        self.crossings: list[Crossing] = []
        for number, call in enumerate(stage.calls):
            self._add(number, call)

    @property
    def needs(self) -> Needs:
        alignment = max((call.program.alignment for call in self._stage.calls), default=1)
        return Needs(self._uses, self._sizes, self._pinned, self._ties, alignment)

    def _add(self, number: int, call: Call) -> None:
        backend, buffers = call.slot.id, call.program.buffers
        named = {
            n for step in call.program.steps for n in (*step.reads, *step.writes, *step.scratch)
        }
        places = {name: Place(backend, name, number) for name in buffers if name in named}
        for local, name in call.inputs.items():
            if local in named:
                places[local] = self._bring(name, call.slot)
        for name in call.outputs:
            places[name] = self._make(name, call.slot)
        for local, place in places.items():
            self._sizes[place] = max(self._sizes.get(place, 0), buffers[local])
        self.actions.append(Execute(call, places, len(self._uses)))
        self._uses.extend(_use(step, places) for step in call.program.steps)
        # Outputs stay until the call has ended; an empty one may have no step at all.
        self._uses.append(Use(reads=tuple(places[name] for name in call.outputs)))
        self.actions.extend(Store(n, places[n]) for n in call.outputs if n in self._leaving)

    def _make(self, name: str, slot: Slot) -> Place:
        place = self._made[name] = self._present[slot.id, name] = self._place(slot, name)
        if (source := self._arrangement.ties.get(name)) is not None:
            self._ties[place] = self._bring(source, slot)
        return place

    def _bring(self, name: str, slot: Slot) -> Place:
        """Where a backend finds a tensor, after whatever it takes to get it there."""
        if (slot.id, name) not in self._present:
            made = self._made.get(name)
            found = self._load(name, slot) if made is None else self._cross(made, slot)
            self._present[slot.id, name] = found
        return self._present[slot.id, name]

    def _load(self, name: str, slot: Slot) -> Place:
        place = self._place(slot, name)
        self.actions.append(Load(name, place))
        self._uses.append(Use(writes=(place,)))
        return place

    def _cross(self, made: Place, slot: Slot) -> Place:
        route, reason = self._route(made, slot)
        size = self._stage.tensors[made.name].nbytes
        self.crossings.append(Crossing(made.name, made.backend, slot.id, size, route, reason))
        if route != "copy":
            self._pinned.add(made)
            return made
        place = self._place(slot, made.name)
        self.actions.append(Cross(made, place))
        self._uses.append(Use(reads=(made,), writes=(place,)))
        return place

    def _route(self, made: Place, slot: Slot) -> tuple[str, str]:
        theirs, ours = self._supplies[made.backend], self._supplies[slot.id]
        kind = theirs.source.name
        if made.name in self._ports:
            return "copy", "it is an output too, and may lie in the caller's memory"
        if theirs.source is MemorySource.DEVICE:
            return "copy", f"only {made.backend!r} can address its DEVICE memory"
        if theirs.source not in slot.capabilities.shared_sources:
            return "copy", f"{slot.id!r} cannot use {kind} memory in place"
        if theirs.source not in self._slots[made.backend].capabilities.shared_sources:
            return "copy", f"{made.backend!r} works on a shadow copy of its {kind} memory"
        best = [type(supply.opener.factories[0]) for supply in (theirs, ours)]
        if best[0] is best[1]:
            return "direct", f"both use {kind} memory through the same handle factory"
        return "import", f"{slot.id!r} imports {kind} memory in place"

    def _place(self, slot: Slot, name: str) -> Place:
        place = Place(slot.id, name)
        self._sizes[place] = self._stage.tensors[name].nbytes
        if name in self._ports:
            self._pinned.add(place)
        return place


def _use(step: Step, places: Mapping[str, Place]) -> Use:
    """A step's buffers as places. Constants have none, as they lie with the weights."""
    move, copy = None, step.copy
    if copy and copy.source in places:
        source, target = places[copy.source], places[copy.target]
        move = Move(source, target, copy.size, copy.source_offset, copy.target_offset)
    return Use(
        tuple(places[name] for name in step.reads if name in places),
        tuple(places[name] for name in (*step.writes, *step.scratch)),
        tuple((places[new], places[old]) for new, old in step.in_place if old in places),
        move,
    )
