"""Blocks, allocators, tensor handles and what a backend implements to reach its memory."""

# ruff: noqa: E402
from typing import TYPE_CHECKING

from moorage._lazy import import_on_use
from moorage._platform import require_linux

require_linux()  # all that runs a model imports this package

from moorage.memory._block import Allocator, Block, MemorySource
from moorage.memory._handle import TensorHandle
from moorage.memory._host import HostFactory, HostRegion
from moorage.memory._manager import MemoryManager
from moorage.memory._region import HandleFactory, Region, Span
from moorage.memory._turns import bracket

if TYPE_CHECKING:
    from moorage.memory._adaptors import Limit, Pool, Stats, Track
    from moorage.memory._fds import DmaHeapAllocator, MemfdAllocator, UdmabufAllocator
    from moorage.memory._guard import Guard

__all__ = [
    "Allocator",
    "Block",
    "DmaHeapAllocator",
    "Guard",
    "HandleFactory",
    "HostFactory",
    "HostRegion",
    "Limit",
    "MemfdAllocator",
    "MemoryManager",
    "MemorySource",
    "Pool",
    "Region",
    "Span",
    "Stats",
    "TensorHandle",
    "Track",
    "UdmabufAllocator",
    "bracket",
]

# Every runtime imports this package, and most keep their backends' own allocators.
_MODULES = {
    **dict.fromkeys(("Limit", "Pool", "Stats", "Track"), f"{__name__}._adaptors"),
    **dict.fromkeys(("DmaHeapAllocator", "MemfdAllocator", "UdmabufAllocator"), f"{__name__}._fds"),
    "Guard": f"{__name__}._guard",
}
import_on_use(globals(), _MODULES)
