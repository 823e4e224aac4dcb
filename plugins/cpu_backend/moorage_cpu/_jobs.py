"""The last part of `specialise`: every step becomes a call of one kernel, with its work cut up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moorage.plugins import Program
from moorage.plugins.compiler import Again, Epilogue, Launch, Nest, Repeat, generalise
from moorage.plugins.sizes import minimum, where
from moorage_cpu._executable import Job, Summary
from moorage_cpu._jit import scheduler
from moorage_cpu._jit.library import KernelLibrary
from moorage_cpu._kernels.jumps import jump
from moorage_cpu._kernels.nest import Loops
from moorage_cpu._kernels.work import Processor

_SMALL_PROGRAM = 200_000
"""With fewer cycles than this to share, a program ends before a sleeping helper would wake."""
_MANY_TURNS = 64


def with_jobs(program: Program, processor: Processor) -> Program:
    given = [step.data for step in program.steps]
    launches = [each if isinstance(each, Launch) else jump(each) for each in given]
    codes = [_code(launch) for launch in launches]
    general = generalise(filter(None, codes))
    loops: dict[Loops, Loops] = {}  # equal ones share what they have worked out
    jobs, costs = [], []
    for launch, code, turns in zip(launches, codes, _turns(given), strict=True):
        kernel, arguments = launch.kernel, launch.arguments
        shared, parameters = general.get(code, (code, ())) if code else (None, ())
        if isinstance(shared, Nest):
            fresh = Loops.of(shared, arguments)
            kernel = loops.setdefault(fresh, fresh)
            arguments = kernel.arguments(arguments, processor)
        elif shared is not code:
            kernel = replace(kernel, epilogue=shared)
        items, width, cycles, *own = arguments
        costs.append(where(width > 1, cycles * turns, 0))
        jobs.append(
            Job(kernel, launch.buffers, launch.offsets, items, width, tuple(own), parameters)
        )
    together = where(sum(costs) >= _SMALL_PROGRAM, 1, 0)
    steps = (
        replace(
            step,
            data=job._replace(
                width=where(together if isinstance(step.data, Launch) else True, job.width, 1)
            ),
        )
        for step, job in zip(program.steps, jobs, strict=True)
    )
    summary = Summary(program.data.status, together, scheduler.KERNELS)
    return replace(program, steps=tuple(steps), data=summary)


def with_code(program: Program, library: KernelLibrary) -> Program:
    """The same program, with an object file in the place of each kernel."""
    images = library.images([step.data.kernel for step in program.steps])
    steps = (
        replace(step, data=step.data._replace(kernel=image))
        for step, image in zip(program.steps, images, strict=True)
    )
    summary = program.data._replace(scheduler=tuple(library.images(program.data.scheduler)))
    return replace(program, steps=tuple(steps), data=summary)


def _turns(steps: Sequence[Launch | Repeat | Again]) -> Iterator[int]:
    """How often each step runs, as far as that matters to the cost."""
    counts = [1]
    for step in steps:
        if isinstance(step, Repeat):
            counts.append(minimum(counts[-1] * minimum(step.count, _MANY_TURNS), _MANY_TURNS))
        elif isinstance(step, Again):
            counts.pop()
        yield counts[-1]


def _code(launch: Launch) -> Nest | Epilogue | None:
    kernel = launch.kernel
    return kernel if isinstance(kernel, Nest) else getattr(kernel, "epilogue", None)
