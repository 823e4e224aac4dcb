"""A program with its memory: the table of steps that the scheduler walks."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.sizes import Evaluator, SymInt
from moorage_cpu._jit import board
from moorage_cpu._jit.library import Kernel, KernelLibrary
from moorage_cpu._jit.threads import ThreadPool

if TYPE_CHECKING:
    from moorage.plugins.compiler import Status


class Job(NamedTuple):
    """The `data` of a step."""

    kernel: Kernel | bytes
    """In a stored program, its object file."""
    buffers: tuple[str, ...]
    offsets: tuple[int, ...]
    items: int
    width: int
    """How many threads may take part."""
    arguments: tuple[int, ...]
    parameters: tuple[int, ...]
    """The bits of the numbers in which it differs from other jobs of the same kernel."""


class Summary(NamedTuple):
    """The `data` of a program."""

    status: Status | None
    shared: int
    """1 if any job is shared among threads."""
    scheduler: tuple[Kernel | bytes, ...]
    """The kernels that walk the table."""


class Executable:
    """A bound program.

    Calling it runs the program, for the shape that it was last `resized` to.

    One array holds the table, then each job's addresses and arguments, and last the two words
    that only Python reads.
    """

    def __init__(
        self,
        program: Program,
        memory: Mapping[str, Span],
        library: KernelLibrary,
        thread_pool: ThreadPool,
    ) -> None:
        jobs: list[Job] = _with_jump_distances([step.data for step in program.steps])
        self._thread_pool, self._steps, self._status = thread_pool, len(jobs), program.data.status
        thread_pool.set_scheduler(library.load(program.data.scheduler))
        self._codes = library.load([job.kernel for job in jobs])
        addresses = {name: span.address for name, span in memory.items()}

        table: list[int] = []
        rest: list[int] = []
        for job, code in zip(jobs, self._codes, strict=True):
            rest += reversed(job.parameters)
            at = 8 * (len(jobs) * board.STEP_WORDS + len(rest))
            table += (code.address, job.items, job.width, at, at + 8 * len(job.buffers))
            rest += (addresses[b] + skip for b, skip in zip(job.buffers, job.offsets, strict=True))
            rest += job.arguments
        fault = addresses[self._status.buffer] if self._status else 0
        words = [*table, *rest, program.data.shared, fault]

        places = [at for at, word in enumerate(words) if isinstance(word, SymInt)]
        self._places, self._sizes = np.array(places, np.intp), Evaluator(words[at] for at in places)
        self._words = np.array([0 if isinstance(w, SymInt) else w for w in words], np.int64)
        self._address = self._words.ctypes.data
        rows = self._words[: len(table)].reshape(-1, board.STEP_WORDS)
        rows[:, [board.BUFFERS, board.ARGUMENTS]] += self._address

    def resized(self, symbols: Sequence[int]) -> Self:
        """Write the numbers of another shape into the table."""
        self._words[self._places] = self._sizes.array(symbols)
        self._shared, fault = self._words[-2:].tolist()
        self._fault = ctypes.c_int32.from_address(fault)
        return self

    def __call__(self, times: int = 0) -> None:
        self._thread_pool.run(self._address, self._steps, self._shared, times)
        if self._status:
            self._status.check(self._fault.value)

    def profile(self) -> list[float]:
        """Run once, and return the seconds of each step."""
        nanoseconds = np.zeros(self._steps, np.int64)
        self(nanoseconds.ctypes.data)
        return [int(span) / 1e9 for span in nanoseconds]


def _with_jump_distances(jobs: list[Job]) -> list[Job]:
    """Tell each end of a loop how far away the other is, now that no more steps can be dropped."""
    starts = []
    for at, job in enumerate(jobs):
        if type(job.width) is int and job.width == board.OPENS:
            starts.append(at)
        elif type(job.width) is int and job.width == board.CLOSES:
            start = starts.pop()
            for end in (start, at):
                jobs[end] = jobs[end]._replace(arguments=(*jobs[end].arguments, at - start))
    return jobs
