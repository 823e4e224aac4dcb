"""The memory of one OpenCL device, with no runtime around it."""

import os
from contextlib import ExitStack

import numpy as np

from moorage.errors import BackendError
from moorage.memory import MemoryManager, bracket
from moorage.memory._ledger import Ledger
from moorage.memory._supply import Opener, Supply
from moorage.plugins import Capabilities
from moorage_cl import DeviceAllocator
from moorage_cl._device import open_device
from moorage_cl._memory.device_memory import DeviceMemory
from tests.support import require


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def contents(region, size=None):
    out = np.empty(region.block.size if size is None else size, np.uint8)
    region.read(0, out)
    return out


class Rig(ExitStack):
    """It passes for a backend, and releases what it opened on the way out."""

    def __init__(self):
        super().__init__()
        try:
            device = open_device(os.environ.get("MOORAGE_CL_DEVICE"))
        except BackendError as error:
            require(False, f"an OpenCL device ({error})")
        self.memory = DeviceMemory(device)
        self.capabilities = self.memory.describe(Capabilities())
        self.opener = Opener("cl", self.memory.routes)

    def allocate(self, size, allocator=None):
        allocator = self.memory.accept(allocator or DeviceAllocator(self))
        parts = Ledger.of(allocator), allocator, MemoryManager(allocator), self.opener
        return self._region(Supply(*parts, self.capabilities.alignment).lease(size, "a test"))

    def adopt(self, block, *, shadow=False):
        return self._region(self.opener.adopt(block, shadow=shadow))

    def run(self, source, target, size):
        """Copy with a kernel, between the brackets that a network's run would put around it."""
        with bracket({source: "r", target: "w"}):
            source._transfers.copy_by_kernel(source.place(0), target.place(0), size)

    def check_coherent(self, region, outside):
        """Kernels see each change to `outside`, the owner's view, and the owner sees theirs."""
        other = self.allocate(outside.size)
        for turn in range(2):
            outside[:] = sent = noise(outside.size, turn)
            self.run(region, other, outside.size)
            np.testing.assert_array_equal(contents(other, outside.size), sent)
            other.write(0, ~sent)
            self.run(other, region, outside.size - 1)
            np.testing.assert_array_equal(outside, [*~sent[:-1], sent[-1]])

    def _region(self, lease):
        self.callback(lease.release)
        return lease.region
