"""Memory that CUDA exports, on a real NVIDIA GPU."""

import math
import os
from contextlib import ExitStack

import numpy as np
import pytest

import moorage
from benchmarks import models
from moorage.errors import InputError
from moorage.memory import Block, MemorySource
from moorage_cl import PinnedAllocator
from tests.support.models import assert_close, oracle

cuda = pytest.importorskip("cuda.bindings.driver", reason="needs an NVIDIA GPU and cuda-bindings")

MODEL, INPUT, OUTPUT = "resnet50-random", (1, 3, 224, 224), (1, 1000)


def checked(results):
    status, *values = results
    assert status == cuda.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


class CudaTensor(ExitStack):
    """float32 in memory from cuMemCreate, which only CUDA's calls touch."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.nbytes = shape, 4 * math.prod(shape)
        as_fd = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        kind = cuda.CUmemAllocationProp()
        kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.requestedHandleTypes = as_fd
        least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = checked(cuda.cuMemGetAllocationGranularity(kind, least))
        size = -(-self.nbytes // unit) * unit
        memory = checked(cuda.cuMemCreate(size, kind, 0))
        self.callback(cuda.cuMemRelease, memory)
        self.pointer = self._map(memory, size)
        fd = int(checked(cuda.cuMemExportToShareableHandle(memory, as_fd, 0)))
        self.block = Block.from_fd(fd, size, MemorySource.OPAQUE_FD)
        os.close(fd)

    def write(self, array):
        checked(cuda.cuMemcpyHtoD(self.pointer, array.ctypes.data, self.nbytes))
        checked(cuda.cuCtxSynchronize())

    def read(self):
        array = np.empty(self.shape, np.float32)
        checked(cuda.cuMemcpyDtoH(array.ctypes.data, self.pointer, self.nbytes))
        return array

    def _map(self, memory, size):
        pointer = checked(cuda.cuMemAddressReserve(size, 0, 0, 0))
        self.callback(cuda.cuMemAddressFree, pointer, size)
        checked(cuda.cuMemMap(pointer, size, 0, memory, 0))
        self.callback(cuda.cuMemUnmap, pointer, size)
        access = cuda.CUmemAccessDesc()
        access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cuda.cuMemSetAccess(pointer, size, [access], 1))
        return pointer


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime(plugins=["cl"], options={"cl": {"device": "nvidia"}}) as runtime:
        if "cl" not in runtime.backends:
            pytest.skip("needs an NVIDIA GPU")
        checked(cuda.cuInit(0))
        device = checked(cuda.cuDeviceGet(0))
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device))))
        yield runtime
        cuda.cuDevicePrimaryCtxRelease(device)


@pytest.fixture(scope="module")
def network(runtime):
    return runtime.load(models.path(MODEL), backends=["cl"], shapes={"input": INPUT})


@pytest.fixture(scope="module")
def cases():
    images = np.random.default_rng(0).standard_normal((2, *INPUT), np.float32)
    return [(image, oracle(models.path(MODEL), {"input": image})["output"]) for image in images]


def test_resnet_reads_and_writes_cudas_memory_in_place(network, cases):
    with CudaTensor(INPUT) as x, CudaTensor(OUTPUT) as y:
        binding = network.bind({"input": x.block}, {"output": y.block}, copy=False)
        for image, expected in cases:
            x.write(image)
            binding.run()
            assert_close(y.read(), expected)
        assert network.report().copies == ()
        np.testing.assert_array_equal(binding.outputs["output"], y.read())
        binding.inputs["input"].release()
        binding.outputs["output"].release()


def test_imports_of_cudas_memory_leak_no_fd(runtime):
    with CudaTensor(OUTPUT) as x:
        counts = []
        for _ in range(50):
            with runtime.import_tensor("cl", x.block, shape=OUTPUT, dtype="float32") as handle:
                np.asarray(handle)
            counts.append(len(os.listdir("/proc/self/fd")))  # noqa: PTH208
        assert counts[-1] == counts[5]


@pytest.mark.parametrize("pinned", [False, True])
def test_host_imports_are_right_and_reported_as_copies(runtime, network, cases, pinned):
    x, y = np.zeros(INPUT, np.float32), np.zeros(OUTPUT, np.float32)
    if pinned:
        block = PinnedAllocator(runtime.backends["cl"]).allocate(x.nbytes, 64)
        x = block.view().view(np.float32).reshape(INPUT)
    with pytest.raises(InputError, match="without a copy"):
        network.bind({"input": x}, {"output": y}, copy=False)
    binding = network.bind({"input": x}, {"output": y})
    for image, expected in cases:
        x[...] = image
        binding.run()
        assert_close(y, expected)
    copies = {(copy.tensor, copy.nbytes) for copy in network.report().copies}
    assert copies == {("input", x.nbytes), ("output", y.nbytes)}
