"""Jobs with their memory, as kernels that are ready to launch; and a whole program of them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from moorage.errors import BackendError
from moorage.memory import Span
from moorage.plugins.compiler import Status
from moorage_cl._device import Device, Limits, driver_errors
from moorage_cl._dispatch import NARROW_INDICES, Dispatch, Job
from moorage_cl._driver import Argument, Kernel, Table, launch_all
from moorage_cl._library import Library
from moorage_cl._memory.buffers import Buffers
from moorage_cl._memory.regions import MAPPABLE, locate

_VECTOR_BYTES = 16


class Operand(NamedTuple):
    buffer: cl.Buffer
    offset: int
    size: int
    aligned: bool

    @classmethod
    def of(cls, span: Span) -> "Operand":
        buffer, offset = locate(span)
        in_host = span.region.zero_copy and span.region.block.source in MAPPABLE
        start = span.address if in_host else 0  # any other buffer starts on a wide boundary
        return cls(buffer, offset, span.size, start % _VECTOR_BYTES == offset % _VECTOR_BYTES == 0)


class Work(NamedTuple):
    job: Job
    operands: Sequence[Operand]


def bind_kernels(works: Sequence[Work], library: Library, limits: Limits) -> list[Kernel]:
    """New kernel objects, which nothing else shares."""
    dispatches = [work.job.dispatch(limits) for work in works]
    executables = library.build(
        [_source(*pair, limits) for pair in zip(dispatches, works, strict=True)]
    )
    kernels = []
    for work, dispatch, executable in zip(works, dispatches, executables, strict=True):
        arguments = _arguments(dispatch, work.operands, library.device, limits)
        kernel = Kernel(executable, arguments, dispatch.groups, dispatch.group_size)
        if not kernel.fits():
            (kernel,) = bind_kernels([work], library, _tighter(limits, dispatch))
        kernels.append(kernel)
    return kernels


def _arguments(
    dispatch: Dispatch, operands: Sequence[Operand], device: Device, limits: Limits
) -> list[Argument]:
    numbers = dispatch.numbers.values()
    if dispatch.needs_table(limits):
        table = Table(device, [*(operand.offset for operand in operands), *numbers])
        return [*(operand.buffer for operand in operands), table]
    return [*(part for each in operands for part in (each.buffer, each.offset)), *numbers]


def _source(dispatch: Dispatch, work: Work, limits: Limits) -> str:
    items = math.prod(dispatch.groups) * dispatch.group_size
    sizes = (operand.size for operand in work.operands)
    largest = max(items, *sizes, dispatch.reach)
    aligned = all(operand.aligned for operand in work.operands)
    wide, table = largest >= NARROW_INDICES, dispatch.needs_table(limits)
    return dispatch.source(aligned=aligned, wide=wide, table=table)


def _tighter(limits: Limits, refused: Dispatch) -> Limits:
    if refused.group_size == 1:
        raise BackendError("The OpenCL device cannot run a kernel even with one work-item a group.")
    return replace(limits, group_size=refused.group_size // 2)


class Queues:
    """Lends each run a queue of its own, so that runs overlap and wait only for themselves."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._all: list[cl.CommandQueue] = []
        self._idle: deque[cl.CommandQueue] = deque()

    def run(self, kernels: Sequence[Kernel]) -> None:
        with self._buffers.calling("run a network"):
            queue = self._borrow()
            try:
                launch_all(queue, kernels)
            finally:  # after an interrupt too: the caller may free the memory next
                queue.finish()
                self._idle.append(queue)

    def finish(self) -> None:
        with self._buffers.calling("finish its work"):
            for queue in tuple(self._all):
                queue.finish()

    def _borrow(self) -> cl.CommandQueue:
        try:
            return self._idle.pop()
        except IndexError:
            # A forked child that released a queue at its exit would wait for ever.
            queue = self._buffers.hold(self._buffers.device.new_queue())
            self._all.append(queue)
            return queue


class BoundProgram:
    def __init__(
        self, kernels: Sequence[Kernel], queues: Queues, status: tuple[Status, Span] | None
    ) -> None:
        self._kernels, self._queues, self._status = kernels, queues, status

    def __call__(self) -> None:
        self._queues.run(self._kernels)
        if self._status:
            status, span = self._status
            word = np.zeros(1, np.int32)
            span.region.read(span.offset, word.view(np.uint8))
            status.check(int(word[0]))


def time_kernels(kernels: Sequence[Kernel], device: Device) -> list[float]:
    """Run the kernels in order, and return the seconds of each by the device's clock."""
    with driver_errors("time kernels"):
        queue = device.new_queue(profiling=True)
        try:
            events = [kernel.timed(queue) for kernel in kernels]
        finally:
            queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]
