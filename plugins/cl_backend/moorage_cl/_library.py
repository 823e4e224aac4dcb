"""The programs that one backend has built, in memory and on disk."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from moorage.errors import BackendError
from moorage.plugins import progress
from moorage.plugins.compiler import CodeCache
from moorage_cl._device import Device
from moorage_cl._driver import Executable

_MOST_PROGRAMS = 512


class Library:
    """It keeps the programs last used. One that a bound kernel needs lives as long as that does."""

    def __init__(self, device: Device, folder: str | None) -> None:
        self.device = device
        identity = f"{device.name}\0{device.driver}\0{device.build_options}"
        self._cache = CodeCache("cl", identity, folder)
        self._programs: OrderedDict[str, Executable] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._programs)

    def build(self, sources: Sequence[str]) -> list[Executable]:
        with self._lock:
            found = {source: self._programs.get(source) for source in sources}
        ready = {source: known or self._stored(source) for source, known in found.items()}
        built = {source: executable for source, executable in ready.items() if executable}
        built.update(self._compile_all([source for source in ready if source not in built]))
        self._remember(built)
        return [built[source] for source in sources]

    def clear(self) -> None:
        """This takes no lock: a forked child may have inherited it held."""
        self._programs = OrderedDict()

    def _remember(self, built: dict[str, Executable]) -> None:
        with self._lock:
            programs = self._programs
            for source, executable in built.items():
                programs[source] = executable
                programs.move_to_end(source)
            while len(programs) > _MOST_PROGRAMS:
                programs.popitem(last=False)

    def _stored(self, source: str) -> Executable | None:
        if binary := self._cache.read(source):
            with suppress(BackendError):
                return Executable(self.device, binary, self.device.build_options)
        return None

    def _compile_all(self, sources: list[str]) -> Iterator[tuple[str, Executable]]:
        if not sources:
            return
        task = "Compiling OpenCL kernels"
        progress(task, 0, len(sources))
        for done, source in enumerate(sources, 1):
            yield source, self._compile(source)
            progress(task, done, len(sources))

    def _compile(self, source: str) -> Executable:
        executable = Executable(self.device, source, self.device.build_options)
        if self._cache.writable():
            with suppress(BackendError):
                self._cache.write(source, executable.binary())
        return executable
