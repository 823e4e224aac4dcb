"""Compiled files for tests, and a reader and writer of them that follows only the manual."""

import hashlib
import json
import struct
import zlib

ONE_BUILD = {"cpu": {"threads": 2}}


def compiled(runtime, model, file, backend="cpu", **arguments):
    """The network, by way of a file."""
    runtime.compile(model, file, backends=[backend], **{"options": ONE_BUILD, **arguments})
    return runtime.load_compiled(file, strict=True)


def taken_apart(content):
    """All before the index, and the index."""
    (size,) = struct.unpack("<Q", content[-40:-32])
    head, index = content[: -40 - size], content[-40 - size : -40]
    assert content[-32:] == hashlib.blake2b(head[:16] + index, digest_size=32).digest()
    return head, json.loads(index)


def index_of(file):
    return taken_apart(file.read_bytes())[1]


def rewrite(file, change=lambda index: None, version=1):
    head, index = taken_apart(file.read_bytes())
    change(index)
    head, text = head[:12] + struct.pack("<I", version) + head[16:], json.dumps(index).encode()
    seal = hashlib.blake2b(head[:16] + text, digest_size=32).digest()
    file.write_bytes(head + text + struct.pack("<Q", len(text)) + seal)


def of_another_release(index):
    for build in index["builds"]:
        build["edition"] = "0" * 32


def checksum(section):
    pieces = (section[at : at + 2**20] for at in range(0, len(section), 2**20))
    return zlib.crc32(b"".join(struct.pack("<I", _folded(piece)) for piece in pieces))


def _folded(piece):
    whole = len(piece) - len(piece) % 4096
    rows = list(struct.iter_unpack("<512Q", piece[:whole]))
    sums = [sum(line) % 2**64 for line in (*rows, *zip(*rows, strict=True))]
    return zlib.crc32(struct.pack(f"<{len(sums)}Q", *sums) + piece[whole:])
