"""From a graph to a network: place, prepare, store the weights, plan, reserve and bind."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from moorage.errors import FallbackWarning, InputError, ProtectedError, UnsupportedError
from moorage.graph.values import Subgraph, Tensor
from moorage.memory._supply import Supply
from moorage.runtime.changes import move_in
from moorage.runtime.engine import Engine, Household
from moorage.runtime.footing import Footing
from moorage.runtime.hosting import SMALL_BYTES, Hosting, branches, hosting
from moorage.runtime.layout import Ends
from moorage.runtime.network import Network, Placement
from moorage.runtime.placement import Placer
from moorage.runtime.report import PlacedNode
from moorage.runtime.routes import Arrangement
from moorage.runtime.schedule import Branch, Schedule, parts, prepare
from moorage.runtime.signature import Signature
from moorage.runtime.slots import Slot
from moorage.runtime.stages import Specialiser, Stage
from moorage.runtime.weights import Weights


@dataclass(frozen=True)
class Request:
    """A load's arguments, checked and resolved."""

    name: str
    signature: Signature
    slots: Sequence[Slot]
    """In order of preference. Those that are unavailable are there to be reported."""
    options: Mapping[str, Mapping[str, Any]]
    household: Household
    arrangement: Arrangement
    strict: bool


def load(graph: Subgraph, request: Request, unload: Callable[[Network], None]) -> Network:
    hosted = hosting(graph)
    placer = Placer(request.slots, hosted)
    schedule = prepare(graph, placer, request.options, in_order=bool(request.arrangement.ties))
    slots = _used(schedule, request)
    own = request.household.own
    supplies = {name: slot.supply if own is None else own[name] for name, slot in slots.items()}
    protected = _protection(request, supplies, hosted)
    placement = _placement(graph, schedule, placer, request, slots)
    _answer_for(placement.fallbacks, hosted, request)
    rooted = frozenset(p.slot.id for p in parts(schedule) if p.slot and not p.prepared.movable)
    specialiser = Specialiser(schedule, hosted)
    engine = Engine(
        request.name,
        slots,
        specialiser,
        hosted.keys,
        request.household,
        protected,
        rooted,
        request.strict,
    )
    stages = [] if hosted.keys else _reserved_stages(engine, request.signature)
    with ExitStack() as undo:
        weights = {
            name: Weights.write(slot, schedule, supplies[name], request.name, undo)
            for name, slot in slots.items()
        }
        _drop_weights(graph, hosted)
        ends = Ends(request.signature.inputs.keys(), request.signature.outputs.keys())
        footing = Footing(supplies, weights, ends, request.arrangement)
        network = Network(engine, request.signature, placement, unload)
        move_in(engine, footing, stages, undo)
    return network


def _used(schedule: Schedule, request: Request) -> dict[str, Slot]:
    """A model that is all shape arithmetic still needs a backend, to hold its tensors."""
    used = {part.slot for part in parts(schedule) if part.slot}
    chosen = [slot for slot in request.slots if slot in used]
    return {s.id: s for s in chosen or [next(slot for slot in request.slots if slot.available)]}


def _protection(request: Request, supplies: Mapping[str, Supply], hosted: Hosting) -> bool:
    guarded = [name for name, supply in supplies.items() if supply.protected]
    exposed = [name for name in supplies if name not in guarded]
    if guarded and exposed:
        raise ProtectedError(
            f"Network {request.name!r} would be protected on {guarded[0]!r}, but some nodes would "
            f"run on {exposed[0]!r}, in unprotected memory."
        )
    if guarded and hosted.pauses:
        raise ProtectedError(f"A protected network cannot read back, but {hosted.pauses[0]}.")
    if any(member.protected != bool(guarded) for member in request.household.members):
        raise ProtectedError("A protected network cannot share memory with an unprotected one.")
    return bool(guarded)


def _placement(
    graph: Subgraph, schedule: Schedule, placer: Placer, request: Request, slots: Mapping[str, Slot]
) -> Placement:
    nodes = tuple(placer.placed(graph))
    fallbacks = tuple(
        placed
        for placed in nodes
        if placed.backend and (placed.reasons or slots[placed.backend].capabilities.fallback)
    )
    writers: dict[str, list[Slot]] = defaultdict(list)
    readers: dict[str, list[Slot]] = defaultdict(list)
    _note_users(schedule, writers, readers)
    anywhere = list(slots.values())[:1]
    users = {
        name: tuple(dict.fromkeys(writers[name] or readers[name] or anywhere))
        for name in (*request.signature.inputs, *request.signature.outputs)
    }
    return Placement(nodes, fallbacks, users)


def _note_users(
    schedule: Schedule, writers: dict[str, list[Slot]], readers: dict[str, list[Slot]]
) -> None:
    """The output of an `If` has the writers of both its sides."""
    for item in schedule:
        if isinstance(item, Branch):
            for side, graph in zip(item.sides, branches(item.node), strict=True):
                _note_users(side, writers, readers)
                for outer, inner in zip(item.node.outputs, graph.outputs, strict=True):
                    if outer:
                        writers[outer.name] += dict.fromkeys(writers[inner.name])
        elif item.slot:
            for tensor in item.subgraph.inputs:
                readers[tensor.name].append(item.slot)
            for tensor in item.subgraph.outputs:
                writers[tensor.name].append(item.slot)


def _answer_for(fallbacks: Sequence[PlacedNode], hosted: Hosting, request: Request) -> None:
    """Warn of last resorts; under `strict`, refuse. With no fallback, nothing crosses either."""
    if request.strict and fallbacks:
        raise UnsupportedError(f"strict=True forbids a fallback: {fallbacks[0]}.")
    if request.strict and hosted.pauses:
        raise UnsupportedError(f"strict=True forbids unplanned memory, but {hosted.pauses[0]}.")
    slow = {slot.id for slot in request.slots if slot.capabilities.fallback}
    if landed := [placed for placed in fallbacks if placed.backend in slow]:
        message = (
            f"{len(landed)} nodes of {request.name!r} run on a slow fallback backend, "
            f"among them {landed[0]}. See network.report()."
        )
        warnings.warn(message, FallbackWarning, stacklevel=5)


def _reserved_stages(engine: Engine, signature: Signature) -> list[Stage]:
    """The largest shapes come last. Small ones count too, as they may take more scratch."""
    corners, stages = signature.corners(), []
    for smallest in corners[:-1]:
        with suppress(InputError):  # a range may start below what the model can take
            stages.append(engine.first(smallest, {}))
    return stages + [engine.first(largest, {}) for largest in corners[-1:]]


def _drop_weights(graph: Subgraph, hosted: Hosting) -> None:
    """Keep what a later specialisation may ask for, and let the file go."""
    deciding = {tensor.name for tensors in hosted.deciding.values() for tensor in tensors}

    def kept(tensor: Tensor) -> bool:
        return not tensor.sized or tensor.nbytes <= SMALL_BYTES or tensor.name in deciding

    keep = {tensor.data for tensor in graph.constants if tensor.data and kept(tensor)}
    for data in keep:  # first, as a folded constant may be read from one that is dropped
        data.keep()
    for tensor in graph.constants:
        if tensor.data and tensor.data not in keep:
            tensor.data.drop()
