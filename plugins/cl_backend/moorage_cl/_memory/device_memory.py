"""What one open device can do with memory: the answers to the plugin's memory hooks."""

import dataclasses
import mmap
from collections.abc import Iterable

from moorage.errors import AllocatorError
from moorage.memory import Allocator, MemorySource
from moorage.plugins import Capabilities
from moorage_cl._device import Device
from moorage_cl._memory import routes, sharing
from moorage_cl._memory.buffers import Buffers
from moorage_cl._memory.transfers import Transfers

_BEST_FIRST = (
    routes.DeviceRoute,
    routes.ArmRoute,
    routes.KhronosRoute,
    routes.QualcommRoute,
    routes.PointerRoute,
    routes.ShadowRoute,
)
_NEEDS = {
    MemorySource.DMA_BUF_PROTECTED: "cl_arm_import_memory_protected",
    MemorySource.OPAQUE_FD: "cl_khr_external_memory_opaque_fd",
}


class DeviceMemory:
    """One device's routes and allocators.

    It needs no closing: regions and allocators keep it, and its device, alive.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.buffers = Buffers(device)
        transfers = Transfers(self.buffers, discrete=sharing.is_discrete(device))
        every = [route(transfers) for route in _BEST_FIRST]
        self._reasons = {route.name: route.reasons for route in every}
        self.routes: list[routes.Route] = [route for route in every if route.sources]

    def describe(self, capabilities: Capabilities) -> Capabilities:
        """The same capabilities, with the fields about memory filled in."""
        shared = _sources(route for route in self.routes if route.in_place)
        alignments = (route.alignment for route in self.routes)
        return dataclasses.replace(
            capabilities,
            sources=_sources(self.routes),
            shared_sources=shared,
            alignment=min(mmap.PAGESIZE, max(64, self.device.alignment, *alignments)),
            max_buffer_bytes=self.device.largest_buffer,
            protected_content=MemorySource.DMA_BUF_PROTECTED in shared,
            extras={
                **capabilities.extras,
                "memory_routes": [route.name for route in self.routes],
                "why_these_routes": {name: list(why) for name, why in self._reasons.items()},
            },
        )

    def accept(self, allocator: Allocator) -> Allocator:
        """The allocator needs no wrapper, as the routes import each of its blocks."""
        if allocator.source not in _sources(self.routes):
            raise AllocatorError(
                f"Backend 'cl' cannot use {allocator.source.name} memory: the driver of "
                f"{self.device.name} lacks {_NEEDS[allocator.source]}."
            )
        return allocator


def _sources(chosen: Iterable[routes.Route]) -> frozenset[MemorySource]:
    return frozenset(source for route in chosen for source in route.sources)
