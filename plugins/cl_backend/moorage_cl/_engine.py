"""What turns programs into running kernels on one open device."""

from collections.abc import Mapping
from pathlib import Path

from moorage.memory import Span
from moorage.plugins import Program
from moorage.plugins.compiler import Launch, Nest
from moorage_cl._binding import BoundProgram, Operand, Queues, Work, bind_kernels, time_kernels
from moorage_cl._device import refuse_fork
from moorage_cl._driver import Kernel
from moorage_cl._generalising import generalised
from moorage_cl._library import Library
from moorage_cl._memory.buffers import Buffers
from moorage_cl._nests import NestJob
from moorage_cl._tuner import Tuner


class Engine:
    def __init__(self, buffers: Buffers, cache: str | None) -> None:
        device = buffers.device
        self.library = Library(device, cache)
        self.queues = Queues(buffers)
        self._device = device
        self._tuners: dict[str | None, Tuner] = {}

    def bind(self, program: Program, memory: Mapping[str, Span]) -> BoundProgram:
        status = program.data.status
        checked = (status, memory[status.buffer]) if status else None
        return BoundProgram(self._kernels(program, memory), self.queues, checked)

    def profile(self, program: Program, memory: Mapping[str, Span]) -> list[float]:
        return time_kernels(self._kernels(program, memory), self._device)

    def release(self) -> None:
        """Let go of all that no bound program needs."""
        self.library.clear()
        self._tuners.clear()

    def _kernels(self, program: Program, memory: Mapping[str, Span]) -> list[Kernel]:
        refuse_fork()
        options = program.data.options
        works = [_work(step.data, memory) for step in program.steps]
        works = self._tuner(options["tuning_file"]).tuned(works, options["tuning"])
        jobs = generalised([work.job for work in works])
        works = [work._replace(job=job) for work, job in zip(works, jobs, strict=True)]
        return bind_kernels(works, self.library, self._device.limits)

    def _tuner(self, file: str | None) -> Tuner:
        known = self._tuners.get(file)
        path = Path(file).expanduser().absolute() if file else None
        return known or self._tuners.setdefault(file, Tuner(self.library, path))


def _work(launch: Launch, memory: Mapping[str, Span]) -> Work:
    job = launch.kernel
    operands = [Operand.of(span) for span in launch.spans(memory)]
    return Work(NestJob(job, launch.arguments) if isinstance(job, Nest) else job, operands)
