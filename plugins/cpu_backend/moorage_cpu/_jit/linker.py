"""Puts an ELF object file into executable memory.

LLVM could do this, but loading it costs 40 MB. The objects are our own, and need few relocations.
Their numbers and formulas are those of the x86-64 psABI and of "ELF for the Arm 64-bit
Architecture".
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from moorage.errors import BackendError

ENTRY = "kernel"
"""The name of every generated function."""

_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_LOADED = 0x2
_JUMPS = {
    62: bytes.fromhex("ff2502000000cccc"),  # x86-64: jmp *2(%rip)
    183: struct.pack("<II", 0x58000050, 0xD61F0200),  # aarch64: ldr x16, .+8; br x16
}
"""By machine: eight bytes that jump to the address which follows them."""
_X86_RELATIVE = (2, 4)
_ARM_PAGE = 275
_ARM_BRANCHES = (282, 283)
_ARM_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
_RELATIVE_WORD = (*_X86_RELATIVE, 261)
_LIBRARIES = (None, "libm.so.6", "libgcc_s.so.1")


class _Section(NamedTuple):
    """A section header of an ELF64 file."""

    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Code:
    """A loaded kernel. Its memory goes when this object does."""

    def __init__(self, image: bytes) -> None:
        linked = _Linked(image)
        self._memory = mmap.mmap(-1, len(linked.bytes), flags=mmap.MAP_PRIVATE)
        self._memory.write(linked.bytes)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        _make_executable(start, len(linked.bytes))
        self.address = start + linked.entry


class _Linked:
    """The sections of an object, laid out to run from the start of any page."""

    def __init__(self, image: bytes) -> None:
        self.bytes = bytearray()
        self.entry = 0
        self._image = image
        (table,), (count,) = (
            struct.unpack_from("<Q", image, 40),
            struct.unpack_from("<H", image, 60),
        )
        headers = struct.iter_unpack("<IIQQQQIIQQ", image[table : table + 64 * count])
        self._sections = [_Section(*header) for header in headers]
        self._starts = {
            index: self._append(self._content(section), section.alignment)
            for index, section in enumerate(self._sections)
            if section.flags & _LOADED
        }
        symbols = list(self._symbols())
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._starts:
                for at, kind, symbol, addend in struct.iter_unpack("<QIIq", self._content(section)):
                    self._relocate(kind, self._starts[section.info] + at, symbols[symbol] + addend)

    def _content(self, section: _Section) -> bytes:
        return self._image[section.offset : section.offset + section.size]

    def _append(self, content: bytes, alignment: int) -> int:
        self.bytes += bytes(-len(self.bytes) % max(alignment, 1))
        self.bytes += content
        return len(self.bytes) - len(content)

    def _symbols(self) -> Iterator[int]:
        """Where each symbol lies. One from a library gets a jump, as it may be out of reach."""
        table = next(section for section in self._sections if section.kind == _SYMBOL_TABLE)
        names = self._content(self._sections[table.link])
        jump = _JUMPS[struct.unpack_from("<H", self._image, 18)[0]]
        for at, _, _, section, value, _ in struct.iter_unpack("<IBBHQQ", self._content(table)):
            name = names[at : names.index(0, at)].decode()
            if name and not section:
                yield self._append(jump + struct.pack("<Q", _library_function(name)), 16)
                continue
            if name == ENTRY:
                self.entry = self._starts[section] + value
            yield self._starts.get(section, 0) + value

    def _relocate(self, kind: int, place: int, target: int) -> None:
        if kind in _RELATIVE_WORD:
            bits = (target - place) & 0xFFFFFFFF
        elif kind in _ARM_BRANCHES:
            bits = (target - place) >> 2 & 0x3FFFFFF
        elif kind == _ARM_PAGE:
            pages = (target >> 12) - (place >> 12)
            bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in _ARM_OFFSET_SHIFTS:
            bits = (target & 0xFFF) >> _ARM_OFFSET_SHIFTS[kind] << 10
        else:
            raise BackendError(
                f"Backend 'cpu' cannot load its code: llvmlite used relocation type {kind}. "
                "Install a version of llvmlite that Moorage asks for."
            )
        (word,) = struct.unpack_from("<I", self.bytes, place)
        struct.pack_into("<I", self.bytes, place, word | bits)


def _library_function(name: str) -> int:
    for library in _LIBRARIES:
        try:
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    raise BackendError(f"Backend 'cpu' needs the function {name}, which libm and libgcc_s lack.")


def check_executable() -> None:
    """Raise `BackendError` if this process may not run code that it has loaded itself."""
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    _make_executable(ctypes.addressof(ctypes.c_char.from_buffer(page)), mmap.PAGESIZE)


def _make_executable(start: int, size: int) -> None:
    """On aarch64, Linux also brings the instruction cache up to date with these pages."""
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise BackendError(
            "Backend 'cpu' generates code, and this process may not make memory executable "
            f"({os.strerror(ctypes.get_errno())}). Allow that, or use backend 'reference'."
        )
