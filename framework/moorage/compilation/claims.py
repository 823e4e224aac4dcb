"""Asking backends about a composite node, before it is replaced by the nodes that it stands for."""

from collections.abc import Callable, Sequence
from functools import cached_property

from moorage.compilation.placement import Target, why_not
from moorage.graph.values import Node


class BackendClaims:
    """The backends of one load. None is opened until there is something to ask."""

    def __init__(self, candidates: Callable[[], Sequence[Target]]) -> None:
        self._candidates = candidates

    @cached_property
    def _targets(self) -> list[Target]:
        return [t for t in self._candidates() if t.priority_while_closed is not None or t.available]

    def wanted(self) -> bool:
        return any(target.capabilities.composite_operators for target in self._targets)

    def keeps(self, node: Node, parts: Sequence[Node]) -> bool:
        """Any backend may take a plugin's operator, as it could with no such plugin there."""
        by_plugin = node.definition is not None and node.definition.operator is not None
        if not (by_plugin or self.wanted()):
            return False
        for target in (target for target in self._targets if target.available):
            declared = target.capabilities.composite_operators
            asked = declared or (by_plugin and not target.capabilities.fallback)
            if asked and why_not(target, node) is None:
                return True
            if all(why_not(target, part) is None for part in parts):
                return False
            if by_plugin and not asked and why_not(target, node) is None:
                return True
        return False
