"""What turns a backend's declared needs into arenas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from moorage.memory._block import Allocator, Block

if TYPE_CHECKING:
    from moorage.planning import Buffer, Plan, Strategy


class MemoryManager:
    """Plans working memory and takes its blocks. A plugin may return a subclass from its hook."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator

    def plan(self, buffers: Sequence[Buffer], strategy: str | Strategy) -> Plan:
        """Lay out one arena. `strategy` is what the user chose for the load."""
        from moorage.planning import plan  # a compiled file brings its plans

        return plan(buffers, strategy)

    def allocate(self, size: int, alignment: int) -> Block:
        """The memory of one arena."""
        return self.allocator.allocate(size, alignment)

    def free(self, block: Block) -> None:
        self.allocator.free(block)
