"""A program with its memory: the table of steps that the scheduler walks."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.compiler import Launch, Nest, generalise
from moorage_cpu._jit import scheduler
from moorage_cpu._jit.library import Kernel, Library
from moorage_cpu._jit.threads import Team
from moorage_cpu._kernels.nest import Loops
from moorage_cpu._kernels.work import Machine, Work

_SMALL_PROGRAM = 200_000
"""With fewer cycles than this to share, a program ends before a sleeping helper would wake."""
_HEAD = len(Work._fields)


class Executable:
    """Calling it runs the program."""

    def __init__(
        self,
        program: Program,
        memory: Mapping[str, Span],
        machine: Machine,
        library: Library,
        team: Team,
    ) -> None:
        launches, parameters = _generalised([step.data for step in program.steps])
        kernels, arguments = _kernels(launches, machine)
        works = [Work(*numbers[:_HEAD]) for numbers in arguments]
        self._team, self._steps = team, len(launches)
        self._shared = sum(work.cycles for work in works if work.width > 1) >= _SMALL_PROGRAM
        self._codes = library.load(kernels)

        addresses = {name: span.address for name, span in memory.items()}
        rows: list[tuple[int, ...]] = []
        words: list[int] = []
        for launch, code, work, numbers, bits in zip(
            launches, self._codes, works, arguments, parameters, strict=True
        ):
            words += reversed(bits)
            width, at = work.width if self._shared else 1, 8 * len(words)
            rows.append((code.address, work.items, width, at, at + 8 * len(launch.buffers)))
            places = zip(launch.buffers, launch.offsets, strict=True)
            words += [addresses[name] + offset for name, offset in places]
            words += numbers[_HEAD:]
        self._words = np.array(words, np.int64)
        self._table = np.array(rows, np.int64).reshape(-1, scheduler.STEP_WORDS)
        self._table[:, [scheduler.BUFFERS, scheduler.ARGUMENTS]] += self._words.ctypes.data
        self._address = self._table.ctypes.data

        self._status = program.data.status
        if self._status:
            self._fault = ctypes.c_int32.from_address(addresses[self._status.buffer])

    def __call__(self, times: int = 0) -> None:
        self._team.run(self._address, self._steps, self._shared, times)
        if self._status:
            self._status.check(self._fault.value)

    def profile(self) -> list[float]:
        """Run once, and return the seconds of each step."""
        nanoseconds = np.zeros(self._steps + 1, np.int64)
        self(nanoseconds.ctypes.data)
        return [int(span) / 1e9 for span in np.diff(nanoseconds)]


def _generalised(launches: Sequence[Launch]) -> tuple[list[Launch], list[tuple[int, ...]]]:
    """The launches with one kernel for many that differ in a number, and each one's parameters."""
    kernels = [launch.kernel for launch in launches]
    codes = [
        each if isinstance(each, Nest) else getattr(each, "epilogue", None) for each in kernels
    ]
    general = generalise(filter(None, codes))
    changed, parameters = list(launches), [cast("tuple[int, ...]", ())] * len(launches)
    for at, (kernel, code) in enumerate(zip(kernels, codes, strict=True)):
        if code in general:
            shared, parameters[at] = general[code]
            new = shared if code is kernel else replace(kernel, epilogue=shared)
            changed[at] = replace(launches[at], kernel=new)
    return changed, parameters


def _kernels(
    launches: Sequence[Launch], machine: Machine
) -> tuple[list[Kernel], list[tuple[int, ...]]]:
    """Each launch's kernel and arguments, with a nest given the form of a tuned launch."""
    loops: dict[Loops, Loops] = {}
    kernels, arguments = [], []
    for launch in launches:
        kernel, numbers = launch.kernel, launch.arguments
        if isinstance(kernel, Nest):
            fresh = Loops.of(kernel, numbers)
            kernel = loops.setdefault(fresh, fresh)
            numbers = kernel.arguments(numbers, machine)
        kernels.append(kernel)
        arguments.append(numbers)
    return kernels, arguments
