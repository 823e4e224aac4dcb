"""Finding an OpenCL device, and the facts about it that the rest of the plugin needs."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

import pyopencl as cl

from moorage.errors import BackendError, OutOfMemoryError

Kind: TypeAlias = Literal["gpu", "accelerator", "cpu"]

_KINDS: dict[Kind, int] = {  # best first
    "gpu": cl.device_type.GPU,
    "accelerator": cl.device_type.ACCELERATOR,
    "cpu": cl.device_type.CPU,
}
_BEFORE_1_2 = re.compile(r"OpenCL (C )?1\.[01]\b")
NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What decides the shape of a kernel."""

    kind: Kind
    compute_units: int
    group_size: int
    """The most work-items in a work-group, along its first dimension."""
    local_bytes: int
    vector_width: int
    """The floats in one of a work-item's registers."""
    doubles: bool
    argument_bytes: int = 1024
    """The most that a kernel's arguments may come to."""
    halves: bool = False
    """Whether it has `cl_khr_fp16`. Without that, float16 can still be loaded and stored."""
    dot: str = ""
    """Whose dot product of bytes it has, if any: "khronos", "arm" or "nvidia"."""
    tensor_cores: bool = False
    """Whether it has the instructions of `warps.cl`."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Device:
    """An open device. It needs no closing: whatever still uses it keeps it alive."""

    handle: cl.Device
    context: cl.Context
    queue: cl.CommandQueue
    """In order, for transfers. Programs run on queues of their own."""
    name: str
    driver: str
    extensions: frozenset[str]
    limits: Limits
    alignment: int
    """Of the start of a buffer, in bytes."""
    largest_buffer: int
    build_options: str

    def options_for(self, source: str) -> str:
        """Compilers take OpenCL C 1.2 by default, and may hide the Khronos dot product there."""
        newer = "dot_4x8packed" in source and self.limits.dot == "khronos"
        return self.build_options + " -cl-std=CL3.0" * newer

    def new_queue(self, *, profiling: bool = False) -> cl.CommandQueue:
        if not profiling:
            return cl.CommandQueue(self.context, self.handle)
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.context, self.handle, timed)


def open_device(wanted: str | None = None, check: Callable[[Device], None] | None = None) -> Device:
    """Open the best device that passes `check`, of those that `wanted` names.

    It names them by kind, number or part of a name.
    """
    refuse_fork()
    reasons = []
    with driver_errors("list its devices"):
        candidates = _candidates(_devices(), wanted)
    for handle in candidates:
        try:
            with driver_errors(f"open {handle.name.strip()}"):
                device = _open(handle)
            if check:
                check(device)
        except BackendError as error:
            reasons.append(str(error))
        else:
            return device
    raise BackendError("\n".join(reasons))


def _open(handle: cl.Device) -> Device:
    _refuse_unsound(handle)
    context = _context(handle)
    return Device(
        handle=handle,
        context=context,
        queue=cl.CommandQueue(context, handle),
        name=handle.name.strip(),
        driver=f"{handle.platform.name} {handle.platform.version} {handle.driver_version}",
        extensions=frozenset(handle.extensions.split()),
        limits=_limits(handle),
        alignment=handle.mem_base_addr_align // 8,
        largest_buffer=handle.max_mem_alloc_size,
        build_options=_build_options(handle),
    )


def _refuse_unsound(handle: cl.Device) -> None:
    if "llvmpipe" in handle.name:
        raise BackendError(
            "Mesa's llvmpipe ends a loop after 65,535 turns without a word, which gives wrong "
            "results. To run on the CPU, install PoCL: `apt install pocl-opencl-icd`."
        )
    # OpenCL 1.0 has no query for the language's version.
    old = _BEFORE_1_2.match(handle.version) or _BEFORE_1_2.match(handle.opencl_c_version)
    if old:
        raise BackendError(
            f"{handle.name.strip()} has {old[0]}, and the kernels need OpenCL 1.2. Look for a "
            "newer driver: in Mesa, that is rusticl and not Clover."
        )


_contexts: weakref.WeakValueDictionary[int, cl.Context] = weakref.WeakValueDictionary()


def _context(handle: cl.Device) -> cl.Context:
    """One for each device, for as long as any runtime uses it. Queues are each runtime's own.

    On NVIDIA, contexts of their own have left a thread and three fds behind for each runtime.
    """
    known = _contexts.get(handle.int_ptr)
    return known or _contexts.setdefault(handle.int_ptr, cl.Context([handle]))


def refuse_fork() -> None:
    if _driver_process() != os.getpid():
        raise forked()


def forked() -> BackendError:
    return BackendError(
        "OpenCL does not survive a fork, and the parent of this process had used it. "
        "Start workers with multiprocessing's 'spawn' method, or fork before using backend 'cl'."
    )


@contextmanager
def driver_errors(action: str) -> Iterator[None]:
    """Turn the driver's errors into Moorage's: "OpenCL failed to <action>"."""
    try:
        yield
    except cl.Error as error:
        short_of_memory = getattr(error.args[0], "code", None) and error.code in NO_MEMORY
        kind = OutOfMemoryError if short_of_memory else BackendError
        raise kind(f"OpenCL failed to {action}: {error}") from error


@functools.cache
def _driver_process() -> int:
    """The process that first woke the driver. A forked child inherits the answer."""
    return os.getpid()


def _devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    devices = [device for platform in platforms for device in _devices_of(platform)]
    if devices:
        return devices
    if platforms:
        names = ", ".join(platform.name for platform in platforms)
        raise BackendError(
            f"The OpenCL drivers here ({names}) offer no device. Check that this user may open "
            "the GPU; PoCL needs a cache folder that it can write (POCL_CACHE_DIR)."
        )
    raise BackendError(
        "No OpenCL driver is installed. Install your GPU's driver or, to run on the CPU, PoCL: "
        "`pip install 'pyopencl[pocl]'` or `apt install pocl-opencl-icd`."
    )


def _devices_of(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [d for d in platform.get_devices() if d.available and d.compiler_available]
    except cl.Error:  # one broken driver must not hide the others
        return []


def _candidates(devices: list[cl.Device], wanted: str | None) -> list[cl.Device]:
    """Best first."""
    matches = [d for number, d in enumerate(devices) if not wanted or _matches(number, d, wanted)]
    if not matches:
        listed = "; ".join(f"{n}: {d.name.strip()} ({_kind(d)})" for n, d in enumerate(devices))
        raise BackendError(
            f"No OpenCL device matches {wanted!r}. Set the option 'device' or MOORAGE_CL_DEVICE "
            f"to a number, a kind or part of a name. The devices are {listed}."
        )
    return sorted(matches, key=lambda device: list(_KINDS).index(_kind(device)))


def _matches(number: int, device: cl.Device, wanted: str) -> bool:
    wanted = wanted.strip().lower()
    if wanted in _KINDS:
        return wanted == _kind(device)
    if wanted.isdecimal() and len(wanted) < 3:  # longer numbers are parts of names
        return int(wanted) == number
    return wanted in f"{device.platform.name} {device.name}".lower()


def _kind(device: cl.Device) -> Kind:
    return next((kind for kind, bit in _KINDS.items() if device.type & bit), "accelerator")


def _limits(device: cl.Device) -> Limits:
    extensions = device.extensions.split()
    return Limits(
        kind=_kind(device),
        compute_units=device.max_compute_units,
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        vector_width=max(1, device.native_vector_width_float),
        doubles="cl_khr_fp64" in extensions,
        argument_bytes=device.max_parameter_size,
        halves="cl_khr_fp16" in extensions,
        dot=_dot(device, extensions),
        tensor_cores=_compute_capability(device, extensions) >= (8, 0),
    )


def _dot(device: cl.Device, extensions: list[str]) -> str:
    if _compute_capability(device, extensions) >= (6, 1):
        return "nvidia"
    recent = not device.version.startswith(("OpenCL 1.", "OpenCL 2."))
    if recent and "cl_khr_integer_dot_product" in extensions:
        return "khronos"
    return "arm" if "cl_arm_integer_dot_product_int8" in extensions else ""


def _compute_capability(device: cl.Device, extensions: list[str]) -> tuple[int, int]:
    """Which PTX a kernel may hold. Only NVIDIA's own driver is known to take any."""
    if "cl_nv_device_attribute_query" not in extensions or "NVIDIA" not in device.platform.vendor:
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def _build_options(device: cl.Device) -> str:
    # A quotient that is off in its last place moves a pixel in Resize, and a level in quantising.
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return "-w -cl-fp32-correctly-rounded-divide-sqrt" if exact else "-w"
