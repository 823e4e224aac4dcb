"""A whole Moorage backend that generates C, and runs it in memory of its own."""

from functools import partial

import moorage
from moorage.memory import MemorySource
from moorage.plugins import Capabilities
from moorage_c.backend import CBackend
from moorage_c.expressions import TYPES
from moorage_c.memory import DeviceAllocator, DeviceFactory

MOORAGE_API_VERSION = 3


@moorage.hookimpl
def moorage_backends():
    return [CBackend()]


@moorage.hookimpl
def moorage_capabilities():
    return Capabilities(
        sources={MemorySource.DEVICE},
        shared_sources={MemorySource.DEVICE},
        dtypes=set(TYPES),
        async_execution=True,
        non_const_weights=True,
        symbolic_sizes=True,
        loops=True,
        counts=True,
        storable=True,
        caches_in_place=True,
    )


@moorage.hookimpl
def moorage_default_allocator(backend):
    return DeviceAllocator(backend)


@moorage.hookimpl
def moorage_allocators(backends):
    return {"c-device": partial(DeviceAllocator, backends[0])}


@moorage.hookimpl
def moorage_tensor_handle_factories(backend):
    return [DeviceFactory(backend)]
