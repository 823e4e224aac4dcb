"""The programs that one backend has built, in memory and on disk."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from moorage.errors import BackendError
from moorage.plugins import count_compiled, progress
from moorage.plugins.compiler import CodeCache
from moorage_cl._bundles import bundles, entry_name, joined
from moorage_cl._device import Device
from moorage_cl._driver import Entry, Executable, builds_in_parallel

_MOST_PROGRAMS = 512
_THREADS = 4


class Library:
    """It keeps the kernels last used. One that a bound kernel needs lives as long as that does."""

    def __init__(self, device: Device, folder: str | None) -> None:
        self.device = device
        identity = f"{device.name}\0{device.driver}\0{device.build_options}"
        self._cache = CodeCache("cl", identity, folder)
        self._programs: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._programs)

    def build(self, sources: Sequence[str]) -> list[Entry]:
        with self._lock:
            found = {source: self._programs.get(source) for source in sources}
        loaded: dict[bytes, Executable] = {}
        ready = {source: known or self._stored(source, loaded) for source, known in found.items()}
        built = {source: entry for source, entry in ready.items() if entry}
        built.update(self._compile_all([source for source in ready if source not in built]))
        self._remember(built)
        return [built[source] for source in sources]

    def clear(self) -> None:
        """This takes no lock: a forked child may have inherited it held."""
        self._programs = OrderedDict()

    def _remember(self, built: dict[str, Entry]) -> None:
        with self._lock:
            programs = self._programs
            for source, entry in built.items():
                programs[source] = entry
                programs.move_to_end(source)
            while len(programs) > _MOST_PROGRAMS:
                programs.popitem(last=False)

    def _stored(self, source: str, loaded: dict[bytes, Executable]) -> Entry | None:
        """A file has the kernel's name, and its whole program. `loaded` has those read so far."""
        name, _, binary = (self._cache.read(source) or b"").partition(b"\n")
        if binary and binary not in loaded:
            with suppress(BackendError):
                loaded[binary] = Executable(self.device, binary, self.device.build_options)
        return Entry(loaded[binary], name.decode()) if binary in loaded else None

    def _compile_all(self, sources: list[str]) -> Iterator[tuple[str, Entry]]:
        if not sources:
            return
        task, done, batches = "Compiling OpenCL kernels", 0, bundles(sources)
        progress(task, done, len(sources))
        pool = ThreadPoolExecutor(_THREADS, "moorage-cl-build")
        each = pool.map if len(batches) > 1 and builds_in_parallel(self.device) else map
        try:
            for batch, executable in zip(batches, each(self._compile, batches), strict=True):
                self._store(batch, executable)
                count_compiled(len(batch))
                progress(task, done := done + len(batch), len(sources))
                yield from ((s, Entry(executable, entry_name(at))) for at, s in enumerate(batch))
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, sources: Sequence[str]) -> Executable:
        return Executable(self.device, joined(sources), self.device.build_options)

    def _store(self, sources: Sequence[str], executable: Executable) -> None:
        if self._cache.writable():
            with suppress(BackendError):
                binary = executable.binary()
                for position, source in enumerate(sources):
                    self._cache.write(source, f"{entry_name(position)}\n".encode() + binary)
