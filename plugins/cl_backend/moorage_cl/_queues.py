"""The command queues on which programs run."""

from collections.abc import Sequence

import pyopencl as cl

from moorage_cl._device import Device, driver_errors
from moorage_cl._driver import Kernel, launch_all
from moorage_cl._memory.buffers import Buffers


class Queues:
    """Lends each run a queue of its own, so that runs overlap and wait only for themselves."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._all: list[cl.CommandQueue] = []
        self._borrowers: dict[int, object] = {}

    def run(self, kernels: Sequence[Kernel]) -> None:
        borrower = object()
        with self._buffers.calling("run a network"):
            try:
                launch_all(self._lend(borrower), kernels)
                self._take_back(borrower)
            except BaseException:  # an interrupt, at any line: the caller may free the memory next
                self._take_back(borrower)
                raise

    def prepare(self) -> None:
        """Spare the first run the making of a queue."""
        if not self._all:
            with self._buffers.calling("make a queue"):
                self._add()

    def finish(self) -> None:
        with self._buffers.calling("finish its work"):
            for queue in tuple(self._all):
                queue.finish()

    def _add(self) -> None:
        # A forked child that released a queue at its exit would wait for ever.
        self._all.append(self._buffers.hold(self._buffers.device.new_queue()))

    def _lend(self, borrower: object) -> cl.CommandQueue:
        number = 0
        while True:
            if number == len(self._all):
                self._add()
            if self._borrowers.setdefault(number, borrower) is borrower:
                return self._all[number]
            number += 1

    def _take_back(self, borrower: object) -> None:
        """Wait for its kernels. It does no harm to call this twice."""
        for number, other in self._borrowers.copy().items():
            if other is borrower:
                self._all[number].finish()
                del self._borrowers[number]


def time_kernels(kernels: Sequence[Kernel], device: Device) -> list[float]:
    """Run the kernels in order, and return the seconds of each by the device's clock."""
    with driver_errors("time kernels"):
        queue = device.new_queue(profiling=True)
        try:
            events = [kernel.timed(queue) for kernel in kernels]
        finally:
            queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]
