"""What turns programs into kernels that are ready to launch, on one open device."""

from collections.abc import Mapping
from pathlib import Path

from moorage.memory import Span
from moorage.plugins import Prepared, Program
from moorage_cl._device import refuse_fork
from moorage_cl._library import KernelLibrary
from moorage_cl._memory.buffers import Buffers
from moorage_cl._program import BoundProgram
from moorage_cl._queues import Queues
from moorage_cl._storing import Stored, stored
from moorage_cl._tuner import Tuner


class KernelLinker:
    """Joins programs to their memory. It holds what they share: code, queues and tuned tiles."""

    def __init__(self, buffers: Buffers, cache: str | None) -> None:
        self.library = KernelLibrary(buffers.device, cache)
        self.queues = Queues(buffers)
        self._tuners: dict[str | None, Tuner] = {}

    def bind(self, program: Program, memory: Mapping[str, Span]) -> BoundProgram:
        refuse_fork()
        if isinstance(data := program.data, Stored):
            library = self.library.with_binaries(data.binaries)
            tuner = Tuner(library, None, data.choices)
            return BoundProgram(program, memory, library, self.queues, tuner, "none")
        tuner, level = self._tuner(data.options["tuning_file"]), data.options["tuning"]
        return BoundProgram(program, memory, self.library, self.queues, tuner, level)

    def store(self, prepared: Prepared, program: Program) -> Program:
        refuse_fork()
        tuner = self._tuner(program.data.options["tuning_file"])
        return stored(prepared, program, self.library, tuner)

    def release(self) -> None:
        """Let go of all that no bound program needs."""
        self.library.clear()
        self._tuners.clear()

    def _tuner(self, file: str | None) -> Tuner:
        known = self._tuners.get(file)
        path = Path(file).expanduser().absolute() if file else None
        return known or self._tuners.setdefault(file, Tuner(self.library, path))
