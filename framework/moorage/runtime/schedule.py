"""Cutting a placed graph into as few parts as it allows, and having the backends prepare them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moorage.errors import PluginError
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins import Prepared, Rejected
from moorage.runtime.hosting import branches, is_if, measures, units
from moorage.runtime.placement import Placer
from moorage.runtime.slots import Slot


@dataclass(eq=False)
class Part:
    """One backend's subgraph, with the shape arithmetic that lies between its nodes."""

    slot: Slot | None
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


def parts(schedule: Schedule) -> Iterator[Part]:
    for item in schedule:
        if isinstance(item, Part):
            yield item
        else:
            for side in item.sides:
                yield from parts(side)


def prepare(
    graph: Subgraph, placer: Placer, options: Mapping[str, Mapping[str, Any]], *, in_order: bool
) -> Schedule:
    """Schedule and prepare until no backend hands a node back."""
    while True:
        schedule = _Scheduler(graph, placer, in_order).schedule()
        if all(_prepare(part, placer, options) for part in parts(schedule)):
            return schedule


def _prepare(part: Part, placer: Placer, options: Mapping[str, Mapping[str, Any]]) -> bool:
    if (slot := part.slot) is None:
        return True
    try:
        with slot.blamed("prepare a subgraph"):
            part.prepared = slot.backend.prepare(part.subgraph, options[slot.id])
    except Rejected as rejected:
        own = [node.name for node in part.subgraph.nodes if node.name in rejected.reasons]
        if not own:
            raise PluginError(
                f"Backend {slot.id!r} rejected no node of its own: {rejected}"
            ) from None
        for name in own:
            placer.reject(slot, name, rejected.reasons[name])
        return False
    if not isinstance(part.prepared, Prepared):
        raise PluginError(f"prepare of backend {slot.id!r} returned {part.prepared!r:.60}.")
    return True


class _Scheduler:
    """List scheduling that stays on one backend for as long as any node of it is ready."""

    def __init__(self, graph: Subgraph, placer: Placer, in_order: bool) -> None:
        self._graph, self._placer, self._in_order = graph, placer, in_order
        self._host, self._deciding = placer.hosting.host, placer.hosting.deciding
        self._units = units(graph)
        self._slots = [placer.choose(unit) for unit in self._units]
        self._followers: list[list[tuple[int, bool]]] = [[] for _ in self._units]
        self._waits = [0] * len(self._units)
        self._link()

    def schedule(self) -> Schedule:
        starts: list[Slot | None] = [*dict.fromkeys(filter(None, self._slots))] or [None]
        runs = min(map(self._runs, starts), key=self._count_parts)
        needed = {tensor.name for tensor in self._graph.outputs}
        items: list[Part | Branch] = []
        for run in reversed(runs):
            items.append(self._item(run, needed))
            needed.update(items[-1].reads)
        return tuple(reversed(items))

    def _link(self) -> None:
        """Note who follows whom, and whether only in a later part: once a value or size is in."""
        maker: dict[str, tuple[int, Node]] = {}
        for at, unit in enumerate(self._units):
            edges = {at - 1: False} if self._in_order and at else {}
            for node in unit:
                awaited = {tensor.name for tensor in self._deciding.get(node, ())}
                for tensor in node.reads:
                    source, made_by = maker.get(tensor.name, (at, node))
                    if source != at:
                        unsized = made_by not in self._deciding and not tensor.sized
                        read_back = tensor.name in awaited and made_by not in self._host
                        edges[source] = edges.get(source, False) or unsized or read_back
                maker.update((tensor.name, (at, node)) for tensor in node.writes)
            for source, later in edges.items():
                self._followers[source].append((at, later))
            self._waits[at] = len(edges)

    def _runs(self, first: Slot | None) -> list[list[int]]:
        waits = list(self._waits)
        ready: dict[Slot | str, list[int]] = defaultdict(list)

        def satisfy(at: int) -> None:
            waits[at] -= 1
            if waits[at] <= 0:
                heapq.heappush(ready[self._queue(at)], at)

        for at in [at for at, count in enumerate(waits) if count == 0]:
            satisfy(at)
        runs: list[list[int]] = []
        while any(ready.values()):
            run: list[int] = []
            current: Slot | str | None = first if first and not runs and ready[first] else None
            while (at := self._next(ready, current, started=bool(run))) is not None:  # type: ignore[assignment]
                run.append(at)
                if self._queue(at) != "host":
                    current = self._queue(at)
                for follower, later in self._followers[at]:
                    if not later and current != "if":
                        satisfy(follower)
            for at in run:
                for follower, later in self._followers[at]:
                    if later or current == "if":
                        satisfy(follower)
            runs.append(run)
        return runs

    def _queue(self, at: int) -> Slot | str:
        return self._slots[at] or ("if" if is_if(self._units[at][0]) else "host")

    @staticmethod
    def _next(
        ready: dict[Slot | str, list[int]], current: Slot | str | None, *, started: bool
    ) -> int | None:
        if current == "if":
            return None
        if ready["host"]:
            return heapq.heappop(ready["host"])
        if current is not None:
            return heapq.heappop(ready[current]) if ready[current] else None
        choices = [queue for key, queue in ready.items() if queue and key != "if"]
        if not choices and not started:
            choices = [ready["if"]]
        return heapq.heappop(min(choices)) if choices else None

    def _count_parts(self, runs: list[list[int]]) -> int:
        return sum(any(self._slots[at] for at in run) for run in runs)

    def _item(self, run: Sequence[int], needed: set[str]) -> Part | Branch:
        nodes = tuple(node for at in run for node in self._units[at])
        reads = tuple(tensor.name for tensor in _outside(nodes))
        decided = {tensor.name for node in nodes for tensor in self._deciding.get(node, ())}
        decided.update(
            t.name for n in nodes if n in self._host and not measures(n) for t in n.reads
        )
        awaits = tuple(name for name in reads if name in decided)
        if self._queue(run[0]) == "if":
            then, otherwise = (
                _Scheduler(side, self._placer, self._in_order).schedule()
                for side in branches(nodes[0])
            )
            return Branch(nodes[0], (then, otherwise), reads, awaits)
        own = tuple(node for node in nodes if node not in self._host)
        wanted = needed | self._measured(nodes, own)
        outputs = tuple(t for node in own for t in node.writes if t.name in wanted)
        slot = next((self._slots[at] for at in run if self._slots[at]), None)
        return Part(slot, nodes, Subgraph(own, _outside(own), outputs), reads, awaits)

    @staticmethod
    def _measured(nodes: Sequence[Node], own: Sequence[Node]) -> set[str]:
        """Tensors that only `Shape` reads. They count as outputs, so that no node is dead."""
        read = {tensor.name for node in own for tensor in node.reads}
        return {tensor.name for node in nodes for tensor in node.reads} - read


def _outside(nodes: Sequence[Node]) -> tuple[Tensor, ...]:
    made = {tensor.name for node in nodes for tensor in node.writes}
    read = (tensor for node in nodes for tensor in node.reads)
    return tuple({t.name: t for t in read if not t.constant and t.name not in made}.values())
