"""The programs that one backend has built, in memory and on disk."""

import hashlib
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
_BUNDLE = 8
"""The most kernels in a program. More would load much that another model does not need."""
_PARALLEL_BUNDLE = 3
"""NVIDIA's compiler has two stages, and each takes one program at a time: small ones overlap."""
_POINTER = b"in the bundle "
"""On disk, a kernel that was built with others has this, their program's key and its own name."""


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
        loaded: dict[str, Executable | None] = {}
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

    def _stored(self, source: str, loaded: dict[str, Executable | None]) -> Entry | None:
        """`loaded` has the bundles that were read so far."""
        record, name = self._cache.read(source), entry_name(0)
        if record and record.startswith(_POINTER):
            key, name = record.removeprefix(_POINTER).decode().split()
            if key not in loaded:
                loaded[key] = self._from_binary(self._cache.read(key))
            executable = loaded[key]
        else:
            executable = self._from_binary(record)
        return Entry(executable, name) if executable else None

    def _from_binary(self, binary: bytes | None) -> Executable | None:
        with suppress(BackendError):
            return Executable(self.device, binary, self.device.build_options) if binary else None
        return None

    def _compile_all(self, sources: list[str]) -> Iterator[tuple[str, Entry]]:
        if not sources:
            return
        task, done, parallel = "Compiling OpenCL kernels", 0, builds_in_parallel(self.device)
        batches = bundles(sources, _PARALLEL_BUNDLE if parallel else _BUNDLE)
        progress(task, done, len(sources))
        pool = ThreadPoolExecutor(_THREADS, "moorage-cl-build")
        each = pool.map if parallel and len(batches) > 1 else map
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
        if not self._cache.writable():
            return
        with suppress(BackendError):
            if len(sources) == 1:
                self._cache.write(sources[0], executable.binary())
                return
            key = hashlib.sha256("\0".join(sources).encode()).hexdigest()
            self._cache.write(key, executable.binary())
            for position, source in enumerate(sources):
                self._cache.write(source, _POINTER + f"{key} {entry_name(position)}".encode())
