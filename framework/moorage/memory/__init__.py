"""Blocks, allocators, tensor handles and what a backend implements to reach its memory."""

from moorage.memory._block import Allocator, Block, MemorySource
from moorage.memory._handle import TensorHandle
from moorage.memory._host import HostFactory, HostRegion
from moorage.memory._manager import MemoryManager
from moorage.memory._region import HandleFactory, Region, Span

__all__ = [
    "Allocator",
    "Block",
    "HandleFactory",
    "HostFactory",
    "HostRegion",
    "MemoryManager",
    "MemorySource",
    "Region",
    "Span",
    "TensorHandle",
]
