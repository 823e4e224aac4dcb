"""The steps from a graph to a `CompiledNetwork`, in their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from moorage.compilation.compiled import (
    BLOCK_BYTES,
    Arrangement,
    CompiledNetwork,
    Stage,
    WeightLayout,
)
from moorage.compilation.coverage import (
    variants_after_counts,
    variants_for_ranges,
    variants_for_switches,
)
from moorage.compilation.layout import lay_out
from moorage.compilation.lowering import lowered, with_shared_max_turns
from moorage.compilation.partition import Branch, Schedule, partition, parts
from moorage.compilation.placement import Placer, Target
from moorage.compilation.randomness import with_keys
from moorage.compilation.routes import MemoryTarget
from moorage.compilation.shape_values import SMALL_BYTES, branches, shape_values
from moorage.compilation.signature import Signature
from moorage.compilation.specialise import Specialiser
from moorage.errors import PluginError
from moorage.graph.edit import with_origins
from moorage.graph.values import Subgraph, Tensor
from moorage.memory._sizes import round_up
from moorage.plugins import Constant


class Compilation:
    """One graph, placed on backends and prepared by them.

    `network` has no variants yet, since those need to know the kinds of memory: see `reserved`.
    A loaded network keeps `specialiser`, for the shapes that its load did not foresee.
    """

    def __init__(
        self,
        graph: Subgraph,
        signature: Signature,
        arrangement: Arrangement,
        targets: Sequence[Target],
        options: Mapping[str, Mapping[str, Any]],
    ) -> None:
        """`targets` are in order of preference. Unavailable ones are there to be reported."""
        self._read = graph.constants
        graph, origins = lowered(with_keys(graph, targets), targets)
        self._graph, self._shapes = graph, shape_values(graph)
        placer = Placer(targets, self._shapes, origins)
        options = with_shared_max_turns(targets, options)
        schedule = partition(graph, placer, options, in_order=bool(arrangement.ties))
        used = _used(schedule, targets)
        self.constants = {target.id: _constants(target, schedule) for target in used}
        """What each backend declared, with the tensors that it is packed from."""
        placement = tuple(placer.placed(graph))
        slow = {target.id for target in used if target.capabilities.fallback}
        self.network = CompiledNetwork(
            signature=signature,
            arrangement=arrangement,
            weights={t.id: _weight_layout(t, schedule, self.constants[t.id]) for t in used},
            placement=placement,
            fallbacks=tuple(p for p in placement if p.backend in slow or (p.backend and p.reasons)),
            users=_users(schedule, (*signature.inputs, *signature.outputs), used[0].id),
            read_backs=self._shapes.read_backs,
            unbounded=self._shapes.unbounded,
            start=Stage(tuple(signature.inputs.values()), self._shapes.inputs),
            random_keys=self._shapes.random_keys,
        )
        self.specialiser = Specialiser(
            schedule, self._shapes, signature.ranges, tuple(signature.outputs)
        )

    def reserved(self, memory: Mapping[str, MemoryTarget]) -> CompiledNetwork:
        """The network, with the variants that its fixed shapes or its ranges call for."""
        network = self.network
        variants = variants_for_ranges(self.specialiser, network.start, network.signature)
        later, largest = variants_after_counts(self.specialiser, variants)
        sides = variants_for_switches(self.specialiser, network.start, network.signature)
        return replace(
            network,
            variants={variant: lay_out(variant, network, memory) for variant in variants},
            spares={variant: lay_out(variant, network, memory) for variant in later + sides},
            at_bounds=largest,
            sides=tuple(sides),
        )

    def drop_weights(self) -> None:
        """Keep what a later variant may ask for, and let the file go."""
        deciding = {t.name for tensors in self._shapes.deciding.values() for t in tensors}

        def kept(tensor: Tensor) -> bool:
            return not tensor.sized or tensor.nbytes <= SMALL_BYTES or tensor.name in deciding

        constants = with_origins((*self._graph.constants, *self._read)).values()
        keep = {tensor.data for tensor in constants if tensor.data and kept(tensor)}
        for data in keep:  # first, as a folded constant may be read from one that is dropped
            data.keep()
        for tensor in constants:
            if tensor.data and tensor.data not in keep:
                tensor.data.drop()


def _used(schedule: Schedule, targets: Sequence[Target]) -> list[Target]:
    """A model that is all shape arithmetic still needs a backend, to hold its tensors."""
    used = {part.target for part in parts(schedule)}
    return [t for t in targets if t in used] or [next(t for t in targets if t.available)]


def _constants(target: Target, schedule: Schedule) -> list[tuple[Constant, Tensor]]:
    found: dict[str, tuple[Constant, Tensor]] = {}
    for part in (part for part in parts(schedule) if part.target is target):
        sources = with_origins(part.subgraph.constants)
        for constant in part.prepared.constants:
            if constant.source not in sources:
                raise PluginError(
                    f"Backend {target.id!r} declared a constant from {constant.source!r}, "
                    "which is no constant of its subgraph."
                )
            if found.setdefault(constant.name, (constant, sources[constant.source]))[0] != constant:
                raise PluginError(
                    f"Backend {target.id!r} declared two constants {constant.name!r}."
                )
    return list(found.values())


def _weight_layout(
    target: Target, schedule: Schedule, constants: Iterable[tuple[Constant, Tensor]]
) -> WeightLayout:
    alignment = max(target.capabilities.alignment, 64)
    blocks: list[int] = []
    places = {}
    for constant, _ in constants:
        padded = round_up(constant.nbytes, alignment)
        if not blocks or (blocks[-1] and blocks[-1] + padded > BLOCK_BYTES):
            blocks.append(0)
        places[constant.name] = len(blocks) - 1, blocks[-1], constant.nbytes
        blocks[-1] += padded
    movable = all(part.prepared.movable for part in parts(schedule) if part.target is target)
    return WeightLayout(tuple(blocks), places, alignment, movable)


def _users(schedule: Schedule, names: Iterable[str], default: str) -> dict[str, tuple[str, ...]]:
    writers: dict[str, list[str]] = defaultdict(list)
    readers: dict[str, list[str]] = defaultdict(list)
    _note_users(schedule, writers, readers)
    return {n: tuple(dict.fromkeys(writers[n] or readers[n] or [default])) for n in names}


def _note_users(
    schedule: Schedule, writers: dict[str, list[str]], readers: dict[str, list[str]]
) -> None:
    """The output of an `If` has the writers of both its sides."""
    for item in schedule:
        if isinstance(item, Branch):
            for side, graph in zip(item.sides, branches(item.node), strict=True):
                _note_users(side, writers, readers)
                for outer, inner in zip(item.node.outputs, graph.outputs, strict=True):
                    if outer:
                        writers[outer.name] += dict.fromkeys(writers[inner.name])
        elif item.target:
            for tensor in item.subgraph.inputs:
                readers[tensor.name].append(item.target.id)
            for tensor in item.subgraph.outputs:
                writers[tensor.name].append(item.target.id)
