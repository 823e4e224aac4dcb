"""Choosing a backend for each node: the first, in order of preference, that takes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from moorage.compilation.compiled import PlacedNode
from moorage.compilation.shape_values import ShapeValues, branches, is_if, units
from moorage.errors import PluginError, UnsupportedError
from moorage.graph import meaning
from moorage.graph.values import Node, Subgraph
from moorage.plugins import Backend, Capabilities

_MAX_LISTED = 12


class Target(Protocol):
    """A backend, as far as compiling needs to know it."""

    id: str
    backend: Backend
    capabilities: Capabilities
    reason: str | None
    """Why it is not available."""

    @property
    def available(self) -> bool: ...

    @property
    def priority_while_closed(self) -> int | None:
        """Set while it is closed, and would rather stay so until a node needs it."""

    def blamed(self, action: str) -> AbstractContextManager[None]:
        """Turns the backend's stray exceptions into errors that name it."""


class LoweredFrom(NamedTuple):
    """The node that another is a part of, and the backend that it was lowered for."""

    node: Node
    target: Target


@dataclass
class Placer:
    """Places one graph, again and again if backends hand nodes back."""

    targets: Sequence[Target]
    shapes: ShapeValues
    origins: Mapping[str, LoweredFrom] = field(default_factory=dict)
    _refusals: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def by_runtime(self, node: Node) -> bool:
        return node in self.shapes.evaluated or (is_if(node) and node in self.shapes.deciding)

    def check(self, graph: Subgraph) -> None:
        """Raise if some nodes have no backend, and name each of their operators once."""
        refused: dict[tuple[str, str], str] = {}
        for unit in self._units(graph):
            if not self.by_runtime(unit[0]) and self.choose(unit) is None:
                for node in self._unsupported(unit):
                    refused.setdefault((node.domain, node.op), self._explained(node, unit))
        if refused:
            listed = list(refused.values())
            more = f", nor {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
            these = "these operators" if listed[1:] else "this operator"
            raise UnsupportedError(
                f"No backend can run {', nor '.join(listed[:_MAX_LISTED])}{more}. Allow more "
                f"backends, or install a plugin with {these}."
            )

    def choose(self, unit: tuple[Node, ...]) -> Target | None:
        """The backend for nodes that stay together, or None if the runtime runs them itself."""
        if self.by_runtime(unit[0]):
            return None
        return next((t for t in self.targets if self._refusal(t, unit) is None), None)

    def reject(self, target: Target, node: str, reason: str) -> None:
        self._refusals[target.id, node] = reason

    def placed(self, graph: Subgraph) -> Iterator[PlacedNode]:
        """Where each node went, and why the backends before that one did not take it."""
        for unit, lowered_for in self._as_written(graph):
            target = lowered_for or self.choose(unit)
            passed = self.targets[: self.targets.index(target)] if target else ()
            reasons = {other.id: self._refusal(other, unit) or "" for other in passed}
            yield from (
                PlacedNode(n.name, n.op, target.id if target else None, reasons) for n in unit
            )

    def surveyed(self, graph: Subgraph) -> Iterator[PlacedNode]:
        """The same with every backend's reason, and no error. What the runtime runs is left out."""
        for unit, lowered_for in self._as_written(graph):
            if not self.by_runtime(unit[0]):
                refusals = {
                    target.id: None if target is lowered_for else self._refusal(target, unit)
                    for target in self.targets
                }
                chosen = next((name for name, why in refusals.items() if why is None), None)
                reasons = {name: why for name, why in refusals.items() if why is not None}
                yield from (PlacedNode(node.name, node.op, chosen, reasons) for node in unit)

    def _as_written(self, graph: Subgraph) -> Iterator[tuple[tuple[Node, ...], Target | None]]:
        """The model's own nodes: one that was lowered comes once, with its backend."""
        seen = set()
        for unit in self._units(graph):
            if (origin := self.origins.get(unit[0].name)) is None:
                yield unit, None
            elif origin.node not in seen:
                seen.add(origin.node)
                yield (origin.node,), origin.target

    def _units(self, graph: Subgraph) -> Iterator[tuple[Node, ...]]:
        for unit in units(graph):
            yield unit
            if is_if(unit[0]) and self.by_runtime(unit[0]):
                for branch in branches(unit[0]):
                    yield from self._units(branch)

    def _unsupported(self, unit: tuple[Node, ...]) -> list[Node]:
        """An operator that is missing leaves its results untyped, so its readers fail with it."""
        refused_by_all = [
            node for node in unit if all(self._why_not(t, node) for t in self.targets)
        ]
        missing = list(filter(is_foreign, refused_by_all))
        refused = (node for node in unit if self._why_not(self.targets[-1], node))
        return missing or refused_by_all[:1] or [next(refused, unit[0])]

    def _explained(self, node: Node, unit: tuple[Node, ...]) -> str:
        """The node, and what the backends say. Those that say the same are listed together."""
        if node.definition and node.definition.refusal:
            domain = f" of domain {node.domain!r}" if node.domain else ""
            return f"{node}{domain} ({node.definition.refusal})"
        missing = is_foreign(node)
        by_reason: dict[str, list[str]] = {}
        for target in self.targets:
            reason = self._why_not(target, node) or self._refusal(target, unit) or ""
            lacking = missing and node.op in reason
            by_reason.setdefault("no such operator" if lacking else reason, []).append(target.id)
        reasons = "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in by_reason.items())
        if not missing:
            return f"{node} ({reasons})"
        domain = f" of domain {node.domain!r}" if node.domain else ""
        where = "" if node.op in node.name else f" in node {node.name!r}"
        return f"the operator {node.op}{domain}{where} ({reasons})"

    def _refusal(self, target: Target, unit: tuple[Node, ...]) -> str | None:
        for node in unit:
            if (reason := self._why_not(target, node)) is not None:
                return reason if len(unit) == 1 else f"it must stay with {node}: {reason}"
        return None

    def _why_not(self, target: Target, node: Node) -> str | None:
        if not target.available:
            return f"it is unavailable: {target.reason}".rstrip(".")
        if (origin := self.origins.get(node.name)) and origin.node is not node:
            if target is not origin.target:
                return f"it is a part of {origin.node}, which runs on {origin.target.id!r}"
            return self._refusals.get((target.id, node.name))
        key = target.id, node.name
        if key not in self._refusals:
            self._refusals[key] = why_not(target, node)
        return self._refusals[key]


def why_not(target: Target, node: Node) -> str | None:
    with target.blamed(f"say whether it runs {node}"):
        reason = target.backend.why_not(node)
    if not isinstance(reason, str | None):
        raise PluginError(
            f"why_not of backend {target.id!r} returned {reason!r}, not None or a reason."
        )
    return reason and reason.rstrip(".")


def is_foreign(node: Node) -> bool:
    """Whether neither ONNX, Moorage nor a plugin defines the operator."""
    from moorage.formats import schemas  # needs onnx

    return not meaning.has_operator(node) and schemas.of(node) is None
