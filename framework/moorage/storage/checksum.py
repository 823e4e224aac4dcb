"""A checksum that keeps up with memory, so that a load can check every weight that it reads.

zlib's CRC-32 of ResNet-50's weights takes longer than reading them. So each piece of 1 MiB is
first folded: as a matrix of 64-bit words, 512 to a row, it is summed by rows and by columns, and
the CRC is of those sums. Damage goes unseen only if it cancels in each row and each column that it
touches, which takes four words at least.
"""

import struct
import zlib
from collections.abc import Sequence

from moorage.memory._region import Bytes

PIECE_BYTES = 1 << 20
"""Pieces are checked apart, so that threads can share a section, each within its core's cache."""
_ROW_BYTES = 4096


def of_piece(piece: Bytes) -> int:
    whole = piece.size - piece.size % _ROW_BYTES
    words = piece[:whole].view("<u8").reshape(-1, _ROW_BYTES // 8)
    sums = [words.sum(axis).astype("<u8").tobytes() for axis in (1, 0)] if whole else []
    return zlib.crc32(b"".join([*sums, piece[whole:].tobytes()]))


def joined(pieces: Sequence[int]) -> int:
    """The checksum of a section, from those of its pieces."""
    return zlib.crc32(struct.pack(f"<{len(pieces)}I", *pieces))


def pieces(size: int) -> list[slice]:
    return [slice(at, min(at + PIECE_BYTES, size)) for at in range(0, size, PIECE_BYTES)]
