"""The device's memory. It is only `malloc`, but Moorage never learns that."""

import ctypes

from moorage.errors import UnsupportedError
from moorage.memory import Block, MemorySource, Region

libc = ctypes.CDLL(None)
libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.aligned_alloc.restype = ctypes.c_void_p


class DeviceAllocator:
    source = MemorySource.DEVICE

    def __init__(self, device):
        self.device = device

    def allocate(self, size, alignment):
        pointer = ctypes.c_void_p(libc.aligned_alloc(alignment, size))
        if not pointer:
            raise MemoryError
        return Block.from_device(pointer, size, self.device)

    def free(self, block):
        libc.free(block.owner)


class DeviceRegion(Region):
    def pointer(self, offset):
        return self.block.owner.value + offset

    def read(self, offset, out):
        ctypes.memmove(out.ctypes.data, self.pointer(offset), out.size)

    def write(self, offset, data):
        ctypes.memmove(self.pointer(offset), data.ctypes.data, data.size)


class DeviceFactory:
    name = "c"

    def __init__(self, device):
        self.device = device

    def open(self, block, *, imported):
        if block.source is not MemorySource.DEVICE or block.device is not self.device:
            raise UnsupportedError("it reaches only the memory of its own device")
        return DeviceRegion(block)
