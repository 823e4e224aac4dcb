"""The programs that one backend has built, in memory and on disk."""

from __future__ import annotations

import copy
import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeAlias

from moorage.errors import BackendError
from moorage.plugins import count_compiled, progress
from moorage.plugins.compiler import CodeCache
from moorage_cl._bundles import bundles, entry_name, joined
from moorage_cl._device import Device
from moorage_cl._driver import Entry, Executable, builds_in_parallel

_MAX_PROGRAMS = 512
_THREADS = 4

Binaries: TypeAlias = Mapping[str, tuple[str, bytes]]
"""By the digest of a kernel's source: its name, and the whole program that has it."""


class KernelLibrary:
    """One device's compiled kernels.

    It keeps the kernels last used. One that a bound kernel needs lives as long as that does.
    """

    def __init__(self, device: Device, folder: str | None) -> None:
        self.device = device
        identity = f"{device.name}\0{device.driver}\0{device.build_options}"
        self._cache = CodeCache("cl", identity, folder)
        self._programs: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.Lock()
        self._shipped: Binaries = {}
        self._record: dict[str, Entry] | None = None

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
        if self._record is not None:
            self._record.update(built)
        return [built[source] for source in sources]

    def with_binaries(self, binaries: Binaries) -> KernelLibrary:
        """This library, for a stored program: it looks among that program's binaries first."""
        view = copy.copy(self)
        view._shipped = binaries
        return view

    def recording(self) -> KernelLibrary:
        """This library, but that it notes each kernel that it is asked for, for `binaries`."""
        view = copy.copy(self)
        view._record = {}
        return view

    def binaries(self) -> Binaries:
        binary, entries = functools.cache(Executable.binary), (self._record or {}).items()
        return {_digest(source): (each.name, binary(each.executable)) for source, each in entries}

    def clear(self) -> None:
        """This takes no lock: a forked child may have inherited it held."""
        self._programs = OrderedDict()

    def _remember(self, built: dict[str, Entry]) -> None:
        with self._lock:
            programs = self._programs
            for source, entry in built.items():
                programs[source] = entry
                programs.move_to_end(source)
            while len(programs) > _MAX_PROGRAMS:
                programs.popitem(last=False)

    def _stored(self, source: str, loaded: dict[bytes, Executable]) -> Entry | None:
        """`loaded` has the programs that have been read so far."""
        name, binary = self._shipped.get(_digest(source)) or self._cached(source)
        if binary and binary not in loaded:
            with suppress(BackendError):
                loaded[binary] = Executable(self.device, binary, self.device.build_options)
        return Entry(loaded[binary], name) if binary in loaded else None

    def _cached(self, source: str) -> tuple[str, bytes]:
        """A file has the kernel's name, and its whole program."""
        name, _, binary = (self._cache.read(source) or b"").partition(b"\n")
        return name.decode(), binary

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
        source = joined(sources)
        return Executable(self.device, source, self.device.options_for(source))

    def _store(self, sources: Sequence[str], executable: Executable) -> None:
        if self._cache.writable():
            with suppress(BackendError):
                binary = executable.binary()
                for position, source in enumerate(sources):
                    self._cache.write(source, f"{entry_name(position)}\n".encode() + binary)


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:32]
