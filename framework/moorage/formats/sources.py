"""Where a model's bytes are: its file or buffer, and the side files that hold its weights."""

from __future__ import annotations

import os
import re
import stat
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from moorage.errors import FileError, ModelError
from moorage.graph.values import Array

THIS_FILE = "."
"""The side-file location given to a weight that was left in the model's own file."""

_MAX_HELD_FILES = 128
"""A model may have a file for each weight, and a process often has only 1,024 descriptors."""


class MissingFileError(FileError, FileNotFoundError):
    """A model, or one of its side files, does not exist."""


class Source(Protocol):
    """Bytes that can be read at any offset: a file, a buffer, or a section of a compiled file."""

    name: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes. Trust them only after `check_unchanged`."""

    def array(self, offset: int, length: int) -> Array:
        """Exactly `length` bytes, as an aligned array of uint8."""

    def check_unchanged(self) -> None:
        """Raise a `FileError` if what has been read so far may be of two versions."""


class Bytes:
    """A model that is already in memory."""

    name = "The model"

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size = len(content)

    def read(self, offset: int, length: int) -> bytes:
        return self._content[offset : offset + length]

    def array(self, offset: int, length: int) -> Array:
        return np.frombuffer(self._content, np.uint8, length, offset).copy()

    def check_unchanged(self) -> None:
        pass


class File:
    """A file whose bytes are read late, and only while they are those that it was opened with.

    It is read and never mapped: a mapped file that shrinks kills the process. If `held`, it stays
    open while a weight refers to it, and so may be renamed, replaced or deleted meanwhile.
    """

    def __init__(self, path: Path, *, held: bool = True) -> None:
        self.name = repr(str(path))
        self._path = path
        self._fd: int | None = None
        if held:
            self._fd = self._open()
            weakref.finalize(self, os.close, self._fd)
        with self._descriptor() as fd:
            self._status = os.fstat(fd)
            self._path = path.absolute()
        if not stat.S_ISREG(self._status.st_mode):
            kind = "a folder" if stat.S_ISDIR(self._status.st_mode) else "not a regular file"
            raise FileError(f"Cannot read {self.name}: it is {kind}.")
        self.size = self._status.st_size
        self._was_moved = False
        _wait_for_clock_tick(self._status.st_ctime_ns)

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not wait.
        except FileNotFoundError:
            raise MissingFileError(f"Cannot read {self.name}: there is no such file.") from None
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        fd = self._open() if self._fd is None else self._fd
        try:
            yield fd
        except FileError:
            raise
        except OSError as error:
            raise self._unreadable(error) from None
        finally:
            if self._fd is None:
                os.close(fd)

    def _unreadable(self, error: Exception) -> FileError:
        return FileError(f"Cannot read {self.name}: {getattr(error, 'strerror', error)}.")

    def _changed(self, how: str = "changed") -> FileError:
        return FileError(f"{self.name} {how} while it was being loaded. Load it again.")

    def read(self, offset: int, length: int) -> bytes:
        with self._descriptor() as fd:
            return os.pread(fd, length, offset)

    def array(self, offset: int, length: int) -> Array:
        self.read_into(offset, array := np.empty(length, np.uint8))
        return array

    def read_into(self, offset: int, target: Array) -> None:
        """Fill an array of uint8."""
        done = 0
        with self._descriptor() as fd:
            while done < target.size:
                count = os.preadv(fd, [target.data[done:]], offset + done)
                if not count:
                    raise self._changed("shrank")
                done += count
            self._check(os.fstat(fd))  # Afterwards: a write stamps the file before it copies.

    def check_unchanged(self) -> None:
        with self._descriptor() as fd:
            self._check(os.fstat(fd))

    def check_in_place(self) -> None:
        """Refuse a file that has changed, or whose path now leads to another."""
        self.check_unchanged()
        if self._moved(self._status):
            raise self._changed("was replaced")

    def _check(self, now: os.stat_result) -> None:
        before = self._status
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise self._changed()
        if now.st_ctime_ns == before.st_ctime_ns and os.path.samestat(now, before):
            return
        # `cp -p` sets the time of modification back. Nobody can set the time of change, but a new
        # name, link or owner moves that too, and those do no harm to a file that is held open.
        moved = self._moved(now)
        if self._fd is None or (_metadata(now), moved) == (_metadata(before), self._was_moved):
            raise self._changed()
        self._status, self._was_moved = now, moved

    def _moved(self, status: os.stat_result) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), status)
        except OSError:
            return True


def _metadata(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _wait_for_clock_tick(changed_ns: int) -> None:
    """Wait until a write would get a later stamp than this one. Only a fresh file waits.

    Linux may stamp files by a clock that ticks every 10 ms, and FAT keeps only even seconds.
    """
    tick = 0.01 if changed_ns % 10**9 else 2.0
    age = (time.time_ns() - changed_ns) / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)


class SideFiles:
    """Opens the files that a model names, each once, and only inside the model's folder."""

    def __init__(self, model: Source | None = None, path: Path | None = None) -> None:
        self._path = path
        self._open: dict[str, Source] = {THIS_FILE: model} if model else {}

    @classmethod
    def of(cls, sources: Mapping[str, Source]) -> SideFiles:
        """Files that are open already, by the locations that the model gives them."""
        files = cls()
        files._open.update(sources)
        return files

    @property
    def sources(self) -> Mapping[str, Source]:
        """Those that have been opened, by location."""
        return self._open

    @property
    def filename(self) -> str:
        return self._path.name if self._path else ""

    def __getitem__(self, location: str) -> Source:
        if location not in self._open:
            held = len(self._open) < _MAX_HELD_FILES
            self._open[location] = File(self._resolve(location), held=held)
        return self._open[location]

    def check_together(self) -> None:
        """Refuse files that were opened on either side of an update. Call it once all are open."""
        if len(self._open) > 1:
            for source in self._open.values():
                if isinstance(source, File):
                    source.check_in_place()

    def _resolve(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(
                f"The model keeps weights in the side file {location!r}. Load it by its path."
            )
        relative = Path(location)
        if "\0" not in location and not relative.is_absolute() and ".." not in relative.parts:
            folder, target = _real(self._path.parent), _real(self._path.parent / relative)
            if target.is_relative_to(folder) or _is_cached_blob(target, folder):
                return target
        raise ModelError(
            f"The side file {location!r} is outside the model's folder. "
            "Put the weights beside the model."
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_cached_blob(target: Path, folder: Path) -> bool:
    """Whether `folder` is in a Hugging Face cache, and `target` is where that keeps contents.

    A file in `<cache>/<repository>/snapshots/<revision>` is a link into `<repository>/blobs`. That
    may be a link in turn, to `<cache>/blobs/<2 digits>/<hash>`, which repositories share.
    """
    hashed = re.fullmatch("[0-9a-f]{64}", target.name)
    return any(
        target.parent == repository / "blobs"
        or (hashed and target.parent == repository.parent / "blobs" / target.name[:2])
        for repository in (above.parent for above in folder.parents if above.name == "snapshots")
    )
