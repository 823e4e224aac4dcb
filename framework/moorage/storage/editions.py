"""Telling whether the code that reads a file is the code that wrote it.

A compiled network is made of the framework's and the backends' own classes, and its kernels agree
with their Python on much that no version number promises. So an *edition* is a digest of source.
"""

import functools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator

from moorage._hashing import blake2b

_IGNORED_FOLDERS = frozenset({"__pycache__", "cli", "testing"})
"""Folders that have no say in a network."""


def edition(kinds: Iterable[type]) -> str:
    """Of the packages that define these backends and their bases, the framework among them."""
    names = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
    digests = map(_digest, sorted(names - sys.stdlib_module_names))
    return blake2b(b"".join(digests), digest_size=16).hexdigest()


@functools.cache
def _digest(package: str) -> bytes:
    module, digest = sys.modules.get(package), blake2b()
    lone = getattr(module, "__file__", None)
    for root in getattr(module, "__path__", None) or filter(None, [lone]):
        for path in _files(root):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123  # pathlib doubles the time
                digest.update(b"%08x" % zlib.crc32(file.read()))  # a fifth of the time
    return digest.digest()


def _files(path: str) -> Iterator[str]:
    """In an order that depends on their names alone, without what Python or an editor leaves."""
    try:
        with os.scandir(path) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except NotADirectoryError:  # a lone module, or a package in a zip archive
        yield from _enclosing_file(path)
        return
    for entry in entries:
        if entry.is_dir():
            if entry.name not in _IGNORED_FOLDERS:
                yield from _files(entry.path)
        elif entry.name.endswith((".py", ".pyc", ".cl", ".so")):
            yield entry.path


def _enclosing_file(path: str) -> Iterator[str]:
    while not os.path.exists(path):  # noqa: PTH110
        path = os.path.dirname(path)  # noqa: PTH120
    yield path
