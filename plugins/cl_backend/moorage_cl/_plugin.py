"""The plugin's hooks. Listing its backend loads no OpenCL; opening it does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import moorage
from moorage.memory import Allocator, HandleFactory
from moorage.plugins import Backend, Capabilities, NetworkInfo
from moorage_cl._backend import OpenCLBackend
from moorage_cl._memory.allocators import DeviceAllocator, PinnedAllocator


@moorage.hookimpl
def moorage_backends() -> list[Backend]:
    return [OpenCLBackend()]


@moorage.hookimpl
def moorage_capabilities(backend: OpenCLBackend) -> Capabilities:
    return backend.memory.describe(backend.capabilities())


@moorage.hookimpl
def moorage_default_allocator(backend: OpenCLBackend) -> Allocator:
    return DeviceAllocator(backend)


@moorage.hookimpl
def moorage_use_allocator(backend: OpenCLBackend, allocator: Allocator) -> Allocator:
    return backend.memory.accept(allocator)


@moorage.hookimpl
def moorage_tensor_handle_factories(backend: OpenCLBackend) -> Sequence[HandleFactory]:
    return backend.memory.routes


@moorage.hookimpl
def moorage_allocators(backends: Sequence[Backend]) -> Mapping[str, Callable[[], Allocator]]:
    (backend,) = backends
    return {
        "device": partial(DeviceAllocator, backend),
        "pinned": partial(PinnedAllocator, backend),
    }


@moorage.hookimpl
def moorage_after_load(network: NetworkInfo, backends: Sequence[OpenCLBackend]) -> None:
    for backend in backends:
        if backend.id in network.backends:
            backend.loaded()


@moorage.hookimpl
def moorage_after_unload(network: NetworkInfo, backends: Sequence[OpenCLBackend]) -> None:
    for backend in backends:
        if backend.id in network.backends:
            backend.unloaded()
