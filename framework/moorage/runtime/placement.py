"""Choosing a backend for each node: the first, in order of preference, that takes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from moorage.errors import PluginError, UnsupportedError
from moorage.graph.values import Node, Subgraph
from moorage.runtime.hosting import Hosting, branches, is_if, units
from moorage.runtime.report import PlacedNode
from moorage.runtime.slots import Slot


@dataclass
class Placer:
    """Places one graph, again and again if backends hand nodes back."""

    slots: Sequence[Slot]
    hosting: Hosting
    _verdicts: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def by_runtime(self, node: Node) -> bool:
        return node in self.hosting.host or (is_if(node) and node in self.hosting.deciding)

    def choose(self, unit: tuple[Node, ...]) -> Slot | None:
        """The backend for nodes that stay together, or None if the runtime runs them itself."""
        if self.by_runtime(unit[0]):
            return None
        for slot in self.slots:
            if self._refusal(slot, unit) is None:
                return slot
        reasons = "; ".join(f"{slot.id}: {self._refusal(slot, unit)}" for slot in self.slots)
        culprit = next((node for node in unit if self._why_not(self.slots[-1], node)), unit[0])
        raise UnsupportedError(
            f"No backend can run {culprit} ({reasons}). "
            "Allow more backends, or install one that has this operator."
        )

    def reject(self, slot: Slot, node: str, reason: str) -> None:
        self._verdicts[slot.id, node] = reason

    def placed(self, graph: Subgraph) -> Iterator[PlacedNode]:
        """Where each node went, and why the backends before that one did not take it."""
        for unit in self._units(graph):
            slot = self.choose(unit)
            passed = self.slots[: self.slots.index(slot)] if slot else ()
            reasons = {other.id: self._refusal(other, unit) or "" for other in passed}
            yield from (PlacedNode(n.name, n.op, slot.id if slot else None, reasons) for n in unit)

    def surveyed(self, graph: Subgraph) -> Iterator[PlacedNode]:
        """The same with every backend's reason, and no error. What the runtime runs is left out."""
        for unit in self._units(graph):
            if not self.by_runtime(unit[0]):
                verdicts = {slot.id: self._refusal(slot, unit) for slot in self.slots}
                taker = next((name for name, why in verdicts.items() if why is None), None)
                reasons = {name: why for name, why in verdicts.items() if why is not None}
                yield from (PlacedNode(node.name, node.op, taker, reasons) for node in unit)

    def _units(self, graph: Subgraph) -> Iterator[tuple[Node, ...]]:
        for unit in units(graph):
            yield unit
            if is_if(unit[0]) and self.by_runtime(unit[0]):
                for branch in branches(unit[0]):
                    yield from self._units(branch)

    def _refusal(self, slot: Slot, unit: tuple[Node, ...]) -> str | None:
        for node in unit:
            if (reason := self._why_not(slot, node)) is not None:
                return reason if len(unit) == 1 else f"it must stay with {node}: {reason}"
        return None

    def _why_not(self, slot: Slot, node: Node) -> str | None:
        if not slot.available:
            return f"it is unavailable: {slot.reason}".rstrip(".")
        key = slot.id, node.name
        if key not in self._verdicts:
            with slot.blamed(f"say whether it runs {node}"):
                reason = slot.backend.why_not(node)
            if not isinstance(reason, str | None):
                raise PluginError(
                    f"why_not of backend {slot.id!r} returned {reason!r}, not None or a reason."
                )
            self._verdicts[key] = reason and reason.rstrip(".")
        return self._verdicts[key]
