"""Compiled code on disk. Whatever is wrong with the folder or a file, it only counts as a miss.

Any user may read it, so that root can fill it for others. Code that cannot be kept is a warning.
"""

import grp
import hashlib
import os
import pwd
import stat
import warnings
from contextlib import suppress
from pathlib import Path

import platformdirs

from moorage._files import atomic_write

_FORMAT = b"moorage code 1\n"
_CHECKSUM_BYTES = 32
_LARGEST_FILE = 64 << 20
_MAX_FILES = 8192
_WRITES_BETWEEN_TRIMS = 256


class CodeCache:
    """Binaries by their source. Files appear whole, so processes share a folder without locks.

    `edition` is all that a binary depends on besides its source: the device and the driver, say.
    `folder` is the user's choice. None is the backend's folder in their cache, and "" keeps none.
    """

    def __init__(self, backend: str, edition: str, folder: str | None = None) -> None:
        self._folder, self._wanted = _locate(backend, folder), folder != ""
        self._edition = edition
        self._writes = 0
        self._warned = False

    def read(self, source: str) -> bytes | None:
        if self._folder is None:
            return None
        key = self._key(source)
        try:
            if not _is_trusted(self._folder.stat()):
                return None
            content = _read_trusted(_path(self._folder, key))
        except OSError:
            return None
        binary = content[len(_FORMAT) + _CHECKSUM_BYTES :]
        return binary if content == _with_checksum(key, binary) else None

    def writable(self) -> bool:
        """Whether `write` would keep anything, for a binary that is costly to get."""
        obstacle = _obstacle(self._folder) if self._folder else "this user has no home folder"
        if obstacle and self._wanted:
            self._warn(obstacle)
        return obstacle is None

    def write(self, source: str, binary: bytes) -> None:
        if not self.writable() or self._folder is None:
            return
        key = self._key(source)
        try:
            _path(self._folder, key).unlink(missing_ok=True)  # it may be a link, or a pipe
            with atomic_write(_path(self._folder, key)) as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(_with_checksum(key, binary))
        except OSError as error:
            self._warn(f"a file cannot be written ({_cause(error)})")
        if self._writes % _WRITES_BETWEEN_TRIMS == 0:
            with suppress(OSError):  # another process may be trimming too
                _trim(self._folder)
        self._writes += 1

    def _warn(self, obstacle: str) -> None:
        if not self._warned:
            self._warned = True
            place = f" in {str(self._folder)!r}" if self._folder else ""
            warnings.warn(
                f"Compiled kernels are not kept{place}, as {obstacle}. Each process will compile "
                "them again. Set MOORAGE_CACHE_DIR, or the backend's option cache_dir, to a folder "
                "that only this user can write.",
                stacklevel=1,
            )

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


def _obstacle(folder: Path) -> str | None:
    """Why code cannot be kept in the folder, which is made if it is missing."""
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return f"the folder cannot be made ({_cause(error)})"
    if not _is_trusted(status):
        return "another user could put code of their own there"
    for right, verb in ((os.X_OK, "read"), (os.W_OK, "write")):
        if not os.access(folder, right, effective_ids=True):
            return f"this user may not {verb} the folder"
    return None


def _cause(error: OSError) -> str:
    return getattr(error.__cause__, "strerror", None) or error.strerror or str(error)


def _is_trusted(status: os.stat_result) -> bool:
    """Whether nobody can write a file or folder but this user and root."""
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return False
    return not status.st_mode & stat.S_IWGRP or _is_personal(status.st_gid)


def _is_personal(gid: int) -> bool:
    """Many systems give each user a group of their own, and let it write all that they make."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    own = gid != 0 and (gid, group.gr_name) == (user.pw_gid, user.pw_name)
    return own and {*group.gr_mem} <= {user.pw_name}


def _path(folder: Path, key: bytes) -> Path:
    return folder / f"{key.hex()[:40]}.kernel"


def _with_checksum(key: bytes, binary: bytes) -> bytes:
    """The checksum covers the key, so that a sound file under the wrong name is a miss too."""
    return _FORMAT + hashlib.sha256(key + binary).digest() + binary


def _read_trusted(path: Path) -> bytes:
    """The content will be run, so no other user but root may have been able to write it."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        usable = _is_trusted(status) and stat.S_ISREG(status.st_mode)
        return file.read(_LARGEST_FILE) if usable else b""


def _trim(folder: Path) -> None:
    """If there are too many files, keep the newest, and only half as many as may be."""
    files = list(folder.glob("*.kernel"))
    if len(files) > _MAX_FILES:
        files.sort(key=lambda file: file.lstat().st_mtime)
        for file in files[: -_MAX_FILES // 2]:
            file.unlink(missing_ok=True)
