"""A program with its memory: the table of steps that the scheduler walks."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.sizes import Evaluator, SymInt
from moorage_cpu._jit import scheduler
from moorage_cpu._jit.library import Library
from moorage_cpu._jit.threads import Team
from moorage_cpu._jobs import Job
from moorage_cpu._kernels.work import Work

_SMALL_PROGRAM = 200_000
"""With fewer cycles than this to share, a program ends before a sleeping helper would wake."""
_HEAD = len(Work._fields)


class _Words:
    """An array of int64 in the making. Each is a number, plus any symbolic sizes."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.places: list[int] = []
        self.sizes: list[SymInt] = []

    def add(self, *terms: int) -> None:
        """One more word, which is the sum of these."""
        number = 0
        for term in terms:
            if isinstance(term, SymInt):
                self.places.append(len(self.numbers))
                self.sizes.append(term)
            else:
                number += term
        self.numbers.append(number)

    def extend(self, words: Sequence[int]) -> None:
        for word in words:
            self.add(word)


class Executable:
    """Calling it runs the program, for the shape that it was last `resized` to."""

    def __init__(
        self, program: Program, memory: Mapping[str, Span], library: Library, team: Team
    ) -> None:
        jobs: list[Job] = [step.data for step in program.steps]
        self._team, self._steps, self._shared = team, len(jobs), False
        self._codes = library.load([job.kernel for job in jobs])

        words, rows, works = _Words(), [], []
        bases = {name: span.region.block.address for name, span in memory.items()}
        for job, code in zip(jobs, self._codes, strict=True):
            works.append(len(words.numbers))
            words.extend((*job.arguments[:_HEAD], *reversed(job.parameters)))
            at = 8 * len(words.numbers)
            rows.append((code.address, 0, 0, at, at + 8 * len(job.buffers)))
            for name, offset in zip(job.buffers, job.offsets, strict=True):
                words.add(bases[name], memory[name].offset, offset)
            words.extend(job.arguments[_HEAD:])
        self._status = program.data.status
        if self._status:
            words.add(bases[self._status.buffer], memory[self._status.buffer].offset)

        self._numbers = np.array(words.numbers, np.int64)
        self._places, self._sizes = np.array(words.places, np.intp), Evaluator(words.sizes)
        self._works = np.array(works, np.intp) + np.arange(_HEAD)[:, np.newaxis]
        self._words = self._numbers.copy()
        self._table = np.array(rows, np.int64).reshape(-1, scheduler.STEP_WORDS)
        self._table[:, [scheduler.BUFFERS, scheduler.ARGUMENTS]] += self._words.ctypes.data
        self._address = self._table.ctypes.data

    def resized(self, symbols: Sequence[int]) -> Self:
        """Write the numbers of another shape into the table."""
        self._words[:] = self._numbers
        np.add.at(self._words, self._places, self._sizes.array(symbols))
        items, widths, cycles = self._words[self._works]
        self._shared = bool(cycles[widths > 1].sum(dtype=float) >= _SMALL_PROGRAM)
        self._table[:, scheduler.ITEMS] = items
        self._table[:, scheduler.WIDTH] = widths if self._shared else 1
        if self._status:
            self._fault = ctypes.c_int32.from_address(int(self._words[-1]))
        return self

    def __call__(self, times: int = 0) -> None:
        self._team.run(self._address, self._steps, self._shared, times)
        if self._status:
            self._status.check(self._fault.value)

    def profile(self) -> list[float]:
        """Run once, and return the seconds of each step."""
        nanoseconds = np.zeros(self._steps + 1, np.int64)
        self(nanoseconds.ctypes.data)
        return [int(span) / 1e9 for span in np.diff(nanoseconds)]
