"""The OpenCL backend, "cl". Importing this package loads no OpenCL."""

from moorage_cl._memory.allocators import DeviceAllocator, PinnedAllocator

__all__ = ["DeviceAllocator", "PinnedAllocator"]
