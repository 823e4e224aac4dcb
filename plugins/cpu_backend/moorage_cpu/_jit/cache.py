"""Object code on disk. Whatever is wrong with the folder or a file, it only counts as a miss."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from moorage.plugins import atomic_write

_MAGIC = b"moorage cpu code 1\n"
_CHECKSUM_BYTES = 32
_LARGEST_FILE = 16 << 20
_MOST_FILES = 8192


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writes = 0

    def read(self, key: str) -> bytes | None:
        try:
            content = _read_trusted(self._path(key))
        except OSError:
            return None
        image = content[len(_MAGIC) + _CHECKSUM_BYTES :]
        return image if content == _sealed(key, image) else None

    def write(self, key: str, image: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path(key).unlink(missing_ok=True)  # It may be a link, or a pipe.
            with atomic_write(self._path(key)) as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(_sealed(key, image))
            if self._writes % 256 == 0:
                self._prune()
            self._writes += 1

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.kernel"

    def _prune(self) -> None:
        files = list(self._folder.glob("*.kernel"))
        if len(files) > _MOST_FILES:
            files.sort(key=lambda file: file.stat().st_mtime)
            for file in files[: -_MOST_FILES // 2]:
                file.unlink(missing_ok=True)


def _sealed(key: str, image: bytes) -> bytes:
    """The checksum covers the key, so that a sound file under the wrong name is a miss too."""
    checksum = hashlib.blake2b(key.encode() + image, digest_size=_CHECKSUM_BYTES)
    return _MAGIC + checksum.digest() + image


def _read_trusted(path: Path) -> bytes:
    """The file's content will be run, so no other user but root may have been able to write it."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        facts = os.fstat(file.fileno())
        private = facts.st_uid in (0, os.geteuid()) and not facts.st_mode & 0o022
        return file.read(_LARGEST_FILE) if private and stat.S_ISREG(facts.st_mode) else b""
