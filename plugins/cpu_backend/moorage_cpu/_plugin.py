"""The hooks of the plugin "cpu"."""

from collections.abc import Callable

import moorage
from moorage.memory import Allocator
from moorage.plugins import Backend, Capabilities
from moorage_cpu._allocator import HostAllocator
from moorage_cpu._backend import CpuBackend
from moorage_cpu._reference import ReferenceBackend


@moorage.hookimpl
def moorage_backends() -> list[Backend]:
    return [CpuBackend(), ReferenceBackend()]


@moorage.hookimpl
def moorage_capabilities(backend: CpuBackend | ReferenceBackend) -> Capabilities:
    return backend.capabilities()


@moorage.hookimpl
def moorage_default_allocator(backend: Backend) -> HostAllocator:
    return HostAllocator()


@moorage.hookimpl
def moorage_allocators() -> dict[str, Callable[[], Allocator]]:
    return {"host": HostAllocator}
