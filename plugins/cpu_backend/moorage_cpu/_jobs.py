"""The last part of `specialise`: every step becomes a call of one kernel, with its work cut up."""

from dataclasses import replace
from typing import NamedTuple

from moorage.plugins import Program
from moorage.plugins.compiler import Epilogue, Launch, Nest, Status, generalise
from moorage.plugins.sizes import where
from moorage_cpu._jit.library import Kernel
from moorage_cpu._kernels.nest import Loops
from moorage_cpu._kernels.work import Machine

_SMALL_PROGRAM = 200_000
"""With fewer cycles than this to share, a program ends before a sleeping helper would wake."""


class Job(NamedTuple):
    """The `data` of a step."""

    kernel: Kernel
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


def with_jobs(program: Program, machine: Machine) -> Program:
    launches: list[Launch] = [step.data for step in program.steps]
    codes = [_code(launch) for launch in launches]
    general = generalise(filter(None, codes))
    loops: dict[Loops, Loops] = {}  # equal ones share what they have worked out
    jobs, costs = [], []
    for launch, code in zip(launches, codes, strict=True):
        kernel, arguments = launch.kernel, launch.arguments
        shared, parameters = general.get(code, (code, ())) if code else (None, ())
        if isinstance(shared, Nest):
            fresh = Loops.of(shared, arguments)
            kernel = loops.setdefault(fresh, fresh)
            arguments = kernel.arguments(arguments, machine)
        elif shared is not code:
            kernel = replace(kernel, epilogue=shared)
        items, width, cycles, *own = arguments
        costs.append(where(width > 1, cycles, 0))
        jobs.append(
            Job(kernel, launch.buffers, launch.offsets, items, width, tuple(own), parameters)
        )
    together = where(sum(costs) >= _SMALL_PROGRAM, 1, 0)
    steps = (
        replace(step, data=job._replace(width=where(together, job.width, 1)))
        for step, job in zip(program.steps, jobs, strict=True)
    )
    return replace(program, steps=tuple(steps), data=Summary(program.data.status, together))


def _code(launch: Launch) -> Nest | Epilogue | None:
    kernel = launch.kernel
    return kernel if isinstance(kernel, Nest) else getattr(kernel, "epilogue", None)
