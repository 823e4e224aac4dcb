"""Move a network to another allocator while a thread keeps running it.

python examples/02_swap_allocators.py MODEL.onnx
"""

import sys

import numpy as np

import moorage
from moorage.memory import Limit, MemfdAllocator, Track
from moorage_cpu import HostAllocator

private = Track(HostAllocator())
shared = Track(Limit(MemfdAllocator(), "1GiB"))

with moorage.Runtime(allocators={"cpu": private}) as runtime:
    network = runtime.load(sys.argv[1], backends=["cpu"])
    feeds = {
        name: np.ones([dim if isinstance(dim, int) else 1 for dim in tensor.shape], tensor.dtype)
        for name, tensor in network.inputs.items()
    }
    expected = network.run(feeds)
    print(f"before: {private.stats.live_bytes} private bytes, {shared.stats.live_bytes} shared")

    futures = [network.submit(feeds) for _ in range(50)]
    runtime.set_allocator("cpu", shared)
    same = all(
        np.array_equal(f.result()[name], expected[name]) for f in futures for name in expected
    )

    print(f"after: {private.stats.live_bytes} private bytes, {shared.stats.live_bytes} shared")
    print("every result is the same:", same)
