"""Finding out whether a driver works on host pointers in place. No query says so."""

import mmap

import numpy as np
import pyopencl as cl

from moorage_cl._device import Device
from moorage_cl._memory.buffers import Bytes


def is_cpu(device: Device) -> bool:
    return bool(device.handle.type & cl.device_type.CPU)


def is_discrete(device: Device) -> bool:
    try:
        return not is_cpu(device) and not device.handle.host_unified_memory
    except cl.Error:  # OpenCL 2.0 deprecates the query
        return True


def pointer_alignment(device: Device) -> int | None:
    """What a host pointer and its size must be multiples of to be shared; None if none is."""
    pages, alignments = fresh_pages(4), (1, 64, mmap.PAGESIZE)
    # An odd multiple, so that it is aligned to nothing larger.
    return next((n for n in alignments if _is_shared(device, pages[n : 4 * n])), None)


def fresh_pages(count: int) -> Bytes:
    return np.frombuffer(mmap.mmap(-1, count * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)


def _is_shared(device: Device, host: Bytes) -> bool:
    """Whether each side sees the other's writes with no map. A shadow copy passes once at most."""
    flags = cl.mem_flags.READ_WRITE
    try:
        probe = cl.Buffer(device.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        plain = cl.Buffer(device.context, flags, host.size)
        return all(_exchange(device.queue, host, probe, plain, value) for value in (1, 3))
    except cl.Error:
        return False


def _exchange(
    queue: cl.CommandQueue, host: Bytes, probe: cl.Buffer, plain: cl.Buffer, value: int
) -> bool:
    seen = np.zeros_like(host)
    host[:] = value
    cl.enqueue_copy(queue, plain, probe)
    cl.enqueue_copy(queue, seen, plain)
    cl.enqueue_copy(queue, plain, np.full_like(host, value + 1))
    cl.enqueue_copy(queue, probe, plain).wait()
    return bool((seen == value).all() and (host == value + 1).all())
