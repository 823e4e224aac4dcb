"""Compiled code on disk. Whatever is wrong with the folder or a file, it only counts as a miss."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

import platformdirs

from moorage._files import atomic_write

_FORMAT = b"moorage code 1\n"
_CHECKSUM_BYTES = 32
_LARGEST_FILE = 64 << 20
_MOST_FILES = 8192
_WRITES_BETWEEN_TRIMS = 256


class CodeCache:
    """Binaries by their source. Files appear whole, so processes share a folder without locks.

    `edition` is all that a binary depends on besides its source: the device and the driver, say.
    `folder` is the user's choice. None is the backend's folder in their cache, and "" keeps none.
    """

    def __init__(self, backend: str, edition: str, folder: str | None = None) -> None:
        self._folder = _locate(backend, folder)
        self._edition = edition
        self._writes = 0

    def read(self, source: str) -> bytes | None:
        if self._folder is None:
            return None
        key = self._key(source)
        try:
            content = _read_trusted(_path(self._folder, key))
        except OSError:
            return None
        binary = content[len(_FORMAT) + _CHECKSUM_BYTES :]
        return binary if content == _sealed(key, binary) else None

    def writable(self) -> bool:
        """Whether `write` would keep anything, for a binary that is costly to get."""
        if self._folder is None:
            return False
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(self._folder, os.W_OK | os.X_OK)

    def write(self, source: str, binary: bytes) -> None:
        if self._folder is None or not self.writable():
            return
        key = self._key(source)
        with suppress(OSError):
            _path(self._folder, key).unlink(missing_ok=True)  # it may be a link, or a pipe
            with atomic_write(_path(self._folder, key)) as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(_sealed(key, binary))
            if self._writes % _WRITES_BETWEEN_TRIMS == 0:
                _trim(self._folder)
        self._writes += 1

    def _key(self, source: str) -> bytes:
        return hashlib.sha256(f"{self._edition}\0{source}".encode()).digest()


def _locate(backend: str, chosen: str | None) -> Path | None:
    with suppress(OSError, RuntimeError):  # a user may have no home
        if chosen is None:
            shared = os.environ.get("MOORAGE_CACHE_DIR") or platformdirs.user_cache_path("moorage")
            return Path(shared, backend).expanduser().absolute()
        if chosen:
            return Path(chosen).expanduser().absolute()
    return None


def _path(folder: Path, key: bytes) -> Path:
    return folder / f"{key.hex()[:40]}.kernel"


def _sealed(key: bytes, binary: bytes) -> bytes:
    """The checksum covers the key, so that a sound file under the wrong name is a miss too."""
    return _FORMAT + hashlib.sha256(key + binary).digest() + binary


def _read_trusted(path: Path) -> bytes:
    """The content will be run, so no other user but root may have been able to write it."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        facts = os.fstat(file.fileno())
        private = facts.st_uid in (0, os.geteuid()) and not facts.st_mode & 0o022
        return file.read(_LARGEST_FILE) if private and stat.S_ISREG(facts.st_mode) else b""


def _trim(folder: Path) -> None:
    """If there are too many files, keep the newest, and only half as many as may be."""
    files = list(folder.glob("*.kernel"))
    if len(files) > _MOST_FILES:
        files.sort(key=lambda file: file.lstat().st_mtime)
        for file in files[: -_MOST_FILES // 2]:
            file.unlink(missing_ok=True)
