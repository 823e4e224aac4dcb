"""Compiled kernels on disk. Whatever is wrong with the cache, the worst result is a compilation.

A file is a checksum and a driver's binary. The checksum also covers the key, so a file that was
renamed or made for another device is as useless as one that is damaged. Files appear whole, by
renaming, so processes share the folder without locks.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from moorage.plugins import atomic_write

_FORMAT = b"moorage-cl-kernel 1\n"
_CHECKSUM_BYTES = 32
_LARGEST_FILE = 64 << 20
_MOST_FILES = 4096


def default_folder() -> Path:
    import platformdirs

    return (
        Path(os.environ.get("MOORAGE_CACHE_DIR") or platformdirs.user_cache_path("moorage")) / "cl"
    )


class KernelCache:
    def __init__(self, folder: Path, identity: str) -> None:
        """`identity` is all that a binary depends on besides its source."""
        self._folder = folder
        self._identity = identity

    def read(self, source: str) -> bytes | None:
        key = self._key(source)
        try:
            content = _read_trusted(self._path(key))
        except OSError:
            return None
        binary = content[len(_FORMAT) + _CHECKSUM_BYTES :]
        return binary if content == _sealed(key, binary) else None

    def writable(self) -> bool:
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(self._folder, os.W_OK | os.X_OK)

    def write(self, source: str, binary: bytes) -> None:
        key = self._key(source)
        with suppress(OSError):
            self._path(key).unlink(missing_ok=True)  # it may be a link or a pipe
            with atomic_write(self._path(key)) as file:
                file.write(_sealed(key, binary))

    def trim(self) -> None:
        """If there are too many files, delete the older half."""
        with suppress(OSError):
            files = list(self._folder.glob("*.kernel"))
            if len(files) > _MOST_FILES:
                files.sort(key=lambda file: file.lstat().st_mtime)
                for file in files[: len(files) // 2]:
                    file.unlink(missing_ok=True)

    def _key(self, source: str) -> bytes:
        return hashlib.sha256(f"{self._identity}\0{source}".encode()).digest()

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()[:32]}.kernel"


def _sealed(key: bytes, binary: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key + binary).digest() + binary


def _read_trusted(path: Path) -> bytes:
    """A binary is code, so only this user's files and root's count."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        facts = os.fstat(file.fileno())
        trusted = stat.S_ISREG(facts.st_mode) and facts.st_uid in (os.geteuid(), 0)
        return file.read() if trusted and facts.st_size <= _LARGEST_FILE else b""
