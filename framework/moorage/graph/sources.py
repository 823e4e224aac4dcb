"""Where a model's bytes are: its file or buffer, and the side files that hold its weights."""

from __future__ import annotations

import os
import stat
import weakref
from pathlib import Path
from typing import Protocol

import numpy as np

from moorage.errors import FileError, ModelError
from moorage.graph.values import Array

THIS_FILE = "."
"""The side-file location given to a weight that was left in the model's own file."""


class MissingFileError(FileError, FileNotFoundError):
    """A model, or one of its side files, does not exist."""


class Source(Protocol):
    name: str
    size: int

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes."""

    def array(self, offset: int, length: int) -> Array:
        """Exactly `length` bytes, as an aligned array of uint8."""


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


class File:
    """A file that stays open while a weight refers to it.

    It is read and never mapped: a mapped file that shrinks kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.name = repr(str(path))
        self._fd = self._open(path)
        weakref.finalize(self, os.close, self._fd)
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise FileError(f"Cannot read {self.name}: it is {kind}.")
        self.size = status.st_size

    def _open(self, path: Path) -> int:
        try:
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe must not wait.
        except FileNotFoundError:
            raise MissingFileError(f"Cannot read {self.name}: there is no such file.") from None
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> FileError:
        return FileError(f"Cannot read {self.name}: {getattr(error, 'strerror', error)}.")

    def read(self, offset: int, length: int) -> bytes:
        try:
            return os.pread(self._fd, length, offset)
        except OSError as error:
            raise self._unreadable(error) from None

    def array(self, offset: int, length: int) -> Array:
        array = np.empty(length, np.uint8)
        done = 0
        while done < length:
            try:
                count = os.preadv(self._fd, [array.data[done:]], offset + done)
            except OSError as error:
                raise self._unreadable(error) from None
            if not count:
                raise FileError(f"{self.name} shrank while it was being loaded. Load it again.")
            done += count
        return array


class SideFiles:
    """Opens the files that a model names, each once, and only inside the model's folder."""

    def __init__(self, model: Source | None = None, path: Path | None = None) -> None:
        self._path = path
        self._open: dict[str, Source] = {THIS_FILE: model} if model else {}

    def __getitem__(self, location: str) -> Source:
        if location not in self._open:
            self._open[location] = File(self._resolve(location))
        return self._open[location]

    def _resolve(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(
                f"The model keeps weights in the side file {location!r}. Load it by its path."
            )
        relative = Path(location)
        if "\0" not in location and not relative.is_absolute() and ".." not in relative.parts:
            target = _real(self._path.parent / relative)
            if target.is_relative_to(_real(self._path.parent)) or _same_store(self._path, target):
                return target
        raise ModelError(
            f"The side file {location!r} is outside the model's folder. "
            "Put the weights beside the model."
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _same_store(model: Path, target: Path) -> bool:
    """Whether both are links into one Hugging Face cache, which keeps contents in `blobs`."""
    store = _real(model).parent
    snapshots = store.parent / "snapshots"
    in_cache = store.name == "blobs" and _real(model.parent).is_relative_to(snapshots)
    return in_cache and target.parent == store
