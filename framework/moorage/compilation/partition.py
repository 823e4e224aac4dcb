"""Cutting a placed graph into as few parts as it allows, and having the backends prepare them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moorage.compilation.ordering import Lane, RuntimeWork, Sources, order
from moorage.compilation.placement import Placer, Target
from moorage.compilation.shape_values import branches, is_if, measures, units
from moorage.errors import PluginError
from moorage.graph.edit import map_bodies
from moorage.graph.loops import is_loop
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins import Prepared, Rejected


@dataclass(eq=False)
class Part:
    """One backend's subgraph, with the shape arithmetic that lies between its nodes."""

    target: Target | None
    """None if there is only shape arithmetic."""
    nodes: tuple[Node, ...]
    subgraph: Subgraph
    reads: tuple[str, ...]
    """What comes from earlier items. Its shapes must be known before the part is specialised."""
    awaits: tuple[str, ...]
    """Those of `reads` whose values must be known too."""
    prepared: Prepared = field(default_factory=Prepared)


@dataclass(frozen=True, eq=False)
class Branch:
    """An `If`, with each side scheduled."""

    node: Node
    sides: tuple[Schedule, Schedule]
    reads: tuple[str, ...]
    awaits: tuple[str, ...]


Schedule = tuple[Part | Branch, ...]
"""A graph's parts and branches, in the order in which they run."""


def parts(schedule: Schedule) -> Iterator[Part]:
    for item in schedule:
        if isinstance(item, Part):
            yield item
        else:
            for side in item.sides:
                yield from parts(side)


def partition(
    graph: Subgraph, placer: Placer, options: Mapping[str, Mapping[str, Any]], *, in_order: bool
) -> Schedule:
    """Schedule and prepare until no backend hands a node back."""
    while True:
        placer.check(graph)
        schedule = _Scheduler(graph, placer, in_order).schedule()
        # Every part is heard before the next round, or there would be a round for each.
        accepted = [_prepare(part, placer, options) for part in parts(schedule)]
        if all(accepted):
            return schedule


def _prepare(part: Part, placer: Placer, options: Mapping[str, Mapping[str, Any]]) -> bool:
    if (target := part.target) is None:
        return True
    try:
        with target.blamed("prepare a subgraph"):
            part.prepared = target.backend.prepare(part.subgraph, options[target.id])
    except Rejected as rejected:
        own = [node.name for node in part.subgraph.nodes if node.name in rejected.reasons]
        if not own:
            raise PluginError(
                f"Backend {target.id!r} rejected no node of its own: {rejected}"
            ) from None
        for name in own:
            placer.reject(target, name, rejected.reasons[name])
        return False
    if not isinstance(part.prepared, Prepared):
        raise PluginError(f"prepare of backend {target.id!r} returned {part.prepared!r:.60}.")
    return True


class _Scheduler:
    """Finds what depends on what, has it ordered, and makes an item of each run."""

    def __init__(self, graph: Subgraph, placer: Placer, in_order: bool) -> None:
        self._graph, self._placer, self._in_order = graph, placer, in_order
        self._evaluated, self._deciding = placer.shapes.evaluated, placer.shapes.deciding
        self._units = units(graph)
        self._lanes = [self._lane(unit) for unit in self._units]

    def schedule(self) -> Schedule:
        runs = order(self._lanes, list(self._sources()))
        needed = {tensor.name for tensor in self._graph.outputs}
        items: list[Part | Branch] = []
        for run in reversed(runs):
            items.append(self._item(run, needed))
            needed.update(items[-1].reads)
        return tuple(reversed(items))

    def _lane(self, unit: tuple[Node, ...]) -> Lane:
        return self._placer.choose(unit) or (
            RuntimeWork.BRANCH if is_if(unit[0]) else RuntimeWork.ARITHMETIC
        )

    def _sources(self) -> Iterator[Sources]:
        producers: dict[str, tuple[int, Node]] = {}
        for at, unit in enumerate(self._units):
            sources = {at - 1: False} if self._in_order and at else {}
            for reader, tensor in ((node, tensor) for node in unit for tensor in node.reads):
                if tensor.name in producers:
                    source, producer = producers[tensor.name]
                    sources[source] = sources.get(source) or self._reads_back(
                        producer, tensor, reader
                    )
            producers.update((tensor.name, (at, node)) for node in unit for tensor in node.writes)
            yield sources

    def _reads_back(self, producer: Node, tensor: Tensor, reader: Node) -> bool:
        """Whether the producer must have run before the reader can be specialised."""
        unsized = producer not in self._deciding and not tensor.sized
        awaited = any(each.name == tensor.name for each in self._deciding.get(reader, ()))
        return unsized or (awaited and producer not in self._evaluated)

    def _item(self, run: Sequence[int], needed: set[str]) -> Part | Branch:
        """`needed` names what the graph's outputs and later items read."""
        nodes = tuple(node for at in run for node in self._units[at])
        lanes = [self._lanes[at] for at in run]
        reads = tuple(tensor.name for tensor in _external_inputs(nodes))
        decisive = {tensor.name for node in nodes for tensor in self._values_needed(node)}
        awaits = tuple(name for name in reads if name in decisive)
        if lanes == [RuntimeWork.BRANCH]:
            then, otherwise = (
                _Scheduler(side, self._placer, self._in_order).schedule()
                for side in branches(nodes[0])
            )
            return Branch(nodes[0], (then, otherwise), reads, awaits)
        own = self._for_backend(nodes)
        measured = self._measured(nodes, own)
        written = (tensor for node in own for tensor in node.writes)
        outputs = tuple(t for t in written if t.name in needed or t.name in measured)
        target = next((lane for lane in lanes if not isinstance(lane, RuntimeWork)), None)
        return Part(target, nodes, Subgraph(own, _external_inputs(own), outputs), reads, awaits)

    def _for_backend(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """Without the shape arithmetic, that in the bodies of loops included."""

        def pruned(body: Subgraph) -> Subgraph:
            return replace(body, nodes=self._for_backend(body.nodes))

        own = (node for node in nodes if node not in self._evaluated)
        return tuple(map_bodies(node, pruned) if is_loop(node) else node for node in own)

    def _values_needed(self, node: Node) -> Iterable[Tensor]:
        evaluated = node in self._evaluated and not measures(node)
        return node.reads if evaluated else self._deciding.get(node, ())

    @staticmethod
    def _measured(nodes: Sequence[Node], own: Sequence[Node]) -> set[str]:
        """Tensors that only `Shape` reads. They count as outputs, so that no node is dead."""
        read = {tensor.name for node in own for tensor in node.reads}
        return {tensor.name for node in nodes for tensor in node.reads} - read


def _external_inputs(nodes: Sequence[Node]) -> tuple[Tensor, ...]:
    made = {tensor.name for node in nodes for tensor in node.writes}
    read = (tensor for node in nodes for tensor in node.reads)
    return tuple({t.name: t for t in read if not t.constant and t.name not in made}.values())
