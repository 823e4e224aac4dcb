"""The last part of `specialise`: every step becomes a call of one kernel, with its work cut up."""

from dataclasses import replace
from typing import NamedTuple

from moorage.plugins import Program
from moorage.plugins.compiler import Epilogue, Launch, Nest, generalise
from moorage_cpu._jit.library import Kernel
from moorage_cpu._kernels.nest import Loops
from moorage_cpu._kernels.work import Machine


class Job(NamedTuple):
    """The `data` of a step."""

    kernel: Kernel
    buffers: tuple[str, ...]
    offsets: tuple[int, ...]
    arguments: tuple[int, ...]
    """A `Work`, and then the kernel's own."""
    parameters: tuple[int, ...]
    """The bits of the numbers in which it differs from other jobs of the same kernel."""


def with_jobs(program: Program, machine: Machine) -> Program:
    launches: list[Launch] = [step.data for step in program.steps]
    codes = [_code(launch) for launch in launches]
    general = generalise(filter(None, codes))
    loops: dict[Loops, Loops] = {}  # equal ones share what they have worked out
    steps = []
    for step, launch, code in zip(program.steps, launches, codes, strict=True):
        kernel, arguments = launch.kernel, launch.arguments
        shared, parameters = general.get(code, (code, ())) if code else (None, ())
        if isinstance(shared, Nest):
            fresh = Loops.of(shared, arguments)
            kernel = loops.setdefault(fresh, fresh)
            arguments = kernel.arguments(arguments, machine)
        elif shared is not code:
            kernel = replace(kernel, epilogue=shared)
        job = Job(kernel, launch.buffers, launch.offsets, arguments, parameters)
        steps.append(replace(step, data=job))
    return replace(program, steps=tuple(steps))


def _code(launch: Launch) -> Nest | Epilogue | None:
    kernel = launch.kernel
    return kernel if isinstance(kernel, Nest) else getattr(kernel, "epilogue", None)
