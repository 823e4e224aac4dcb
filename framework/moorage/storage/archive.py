"""The container of a compiled file: a header, sections, an index in JSON, and a trailer.

The index says where each section lies, and holds its checksum. The trailer holds the index's.
"""

from __future__ import annotations

import json
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from moorage._hashing import blake2b
from moorage._interrupts import allow_interrupt
from moorage.errors import ModelError
from moorage.formats.sources import File, Source
from moorage.graph.values import Array
from moorage.storage import checksum
from moorage.storage.paging import Pager

MAGIC = b"\x89MOORAGE\r\n\x1a\n"
FORMAT = 1
_HEADER = struct.Struct("<12sI")
_TRAILER = struct.Struct("<Q32s")
_LARGEST_INDEX = 64 << 20
_CHECKED_WHOLE = 16 << 20
"""A file up to this size is checked at once. Of a larger one, only what is read is."""
_MAX_READERS = 4
_NEIGHBOURS = 4
_BYTES_FOR_A_READER = 8 << 20


class Section(NamedTuple):
    """Some bytes of the file. The index holds it as a list."""

    offset: int
    size: int
    checksum: int


class Writer:
    """Appends sections to a file. It never seeks, so the file may be a pipe."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._sections = file, list[Section]()
        self._known: dict[bytes, int] = {}
        self._header = _HEADER.pack(MAGIC, FORMAT)
        self._offset = file.write(self._header)

    def add(self, content: bytes | Array) -> int:
        """The number of a section that holds these bytes. Equal contents share one."""
        data = np.frombuffer(content, np.uint8)
        if (key := blake2b(data.data).digest()) not in self._known:
            self._known[key] = self._append(data[piece] for piece in checksum.pieces(data.size))
        return self._known[key]

    def copy(self, source: Source) -> int:
        """The same for a whole file, which is never in memory at once."""
        pieces = checksum.pieces(source.size)
        return self._append(source.array(each.start, each.stop - each.start) for each in pieces)

    def finish(self, contents: Mapping[str, Any]) -> None:
        index = json.dumps({**contents, "sections": self._sections}, allow_nan=False).encode()
        self._file.write(index + _TRAILER.pack(len(index), _index_digest(self._header, index)))

    def _append(self, pieces: Iterable[Array]) -> int:
        start, sums = self._offset, []
        for piece in pieces:
            self._offset += self._file.write(piece.data)
            sums.append(checksum.of_piece(piece))
        self._sections.append(Section(start, self._offset - start, checksum.joined(sums)))
        return len(self._sections) - 1


class Archive:
    """An open compiled file. Whatever it returns has been checked."""

    def __init__(self, path: Path) -> None:
        self._file = File(path)
        self.name = self._file.name
        self.index: Mapping[str, Any] = self._read_index()
        self._sections = [Section(*each) for each in self.index["sections"]]
        if self._file.size <= _CHECKED_WHOLE:
            for number in range(len(self._sections)):
                self.check(number)

    def read(self, number: int) -> bytes:
        return b"".join(piece.data for _, piece in self.stream(number))

    def read_into(self, targets: Iterable[tuple[int, Array]]) -> None:
        """Fill each array with its section. Threads share the work, if there is much."""
        wanted = [(self._sections[number], target) for number, target in targets]
        pieces = [
            (section.offset + piece.start, target[piece])
            for section, target in wanted
            for piece in checksum.pieces(section.size)
        ]

        def read(offset: int, target: Array) -> int:
            pager.populate(target)
            return self._read_piece(offset, target)

        with Pager() as pager:
            sums = iter(_read_in_threads(read, pieces, sum(each.size for each, _ in wanted)))
        for section, _ in wanted:
            self._compare(section, [next(sums) for _ in checksum.pieces(section.size)])

    def stream(self, number: int) -> Iterator[tuple[int, Array]]:
        """A section's pieces, with their offsets in it. Trust them only once the last has come."""
        section, sums = self._sections[number], []
        for piece in checksum.pieces(section.size):
            content = np.empty(piece.stop - piece.start, np.uint8)
            sums.append(self._read_piece(section.offset + piece.start, content))
            yield piece.start, content
        self._compare(section, sums)

    def check(self, number: int) -> None:
        for _ in self.stream(number):
            allow_interrupt()

    def source(self, number: int, name: str) -> Source:
        """A section as a file of its own, to be read at random."""
        self.check(number)
        return _SectionFile(self._file, self._sections[number], name)

    def _read_piece(self, offset: int, target: Array) -> int:
        self._file.read_into(offset, target)
        return checksum.of_piece(target)

    def _compare(self, section: Section, sums: Sequence[int]) -> None:
        if checksum.joined(sums) != section.checksum:
            end = section.offset + section.size
            raise self._damaged(f"is damaged between bytes {section.offset} and {end}")

    def _read_index(self) -> Any:
        file = self._file
        header = file.read(0, _HEADER.size)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise ModelError(
                f"{self.name} is not a compiled network, or is damaged. `runtime.compile` makes "
                "one, and `runtime.load` reads a model."
            )
        end = file.size - _TRAILER.size
        if end < _HEADER.size:
            raise self._damaged("is cut short")
        size, digest = _TRAILER.unpack(file.array(end, _TRAILER.size).data)
        if size > min(end - _HEADER.size, _LARGEST_INDEX):
            raise self._damaged("is cut short or damaged")
        if _index_digest(header, index := file.array(end - size, size).tobytes()) != digest:
            raise self._damaged("is cut short or damaged")
        if (version := _HEADER.unpack(header)[1]) > FORMAT:
            raise ModelError(
                f"{self.name} has format {version}, and this release reads formats up to "
                f"{FORMAT}. Upgrade Moorage, or compile the model with this release."
            )
        return json.loads(index)

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.name} {how}. Copy it again, or compile the model again.")


class _SectionFile:
    """One section, as a `Source`."""

    def __init__(self, file: File, section: Section, name: str) -> None:
        self._file, self._start = file, section.offset
        self.name, self.size = name, section.size

    def read(self, offset: int, length: int) -> bytes:
        return self._file.read(self._start + offset, max(min(length, self.size - offset), 0))

    def array(self, offset: int, length: int) -> Array:
        return self._file.array(self._start + offset, length)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


def _index_digest(header: bytes, index: bytes) -> bytes:
    return blake2b(header + index, digest_size=32).digest()


def _read_in_threads(
    read: Callable[[int, Array], int], pieces: Sequence[tuple[int, Array]], size: int
) -> list[int]:
    """`read` of each piece. No thread outlives this call, as the memory may be freed after it."""
    count = min(len(os.sched_getaffinity(0)), _MAX_READERS, size // _BYTES_FOR_A_READER + 1)
    sums, failures = [0] * len(pieces), list[BaseException]()
    # Neighbours go to one thread, or two would each clear the same huge page.
    starts = iter(range(0, len(pieces), _NEIGHBOURS))

    def work() -> None:
        try:
            for start in starts:
                for at in range(start, min(start + _NEIGHBOURS, len(pieces))):
                    sums[at] = read(*pieces[at])
                allow_interrupt()
                if failures:
                    return
        except BaseException as error:
            failures.append(error)

    threads = []
    with suppress(RuntimeError):  # the system has no thread to give
        for _ in range(count - 1):
            (thread := threading.Thread(target=work, name="moorage-read")).start()
            threads.append(thread)
    work()
    while threads:
        try:
            threads[-1].join()
            threads.pop()
        except BaseException as error:  # a second Ctrl-C
            failures.append(error)
    if failures:
        raise failures[0]
    return sums
