"""Seeing through addresses: two mappings of one file are the same memory."""

import os
from pathlib import Path

import numpy as np

from moorage.memory._block import Block, Extent

_MAPS = Path("/proc/self/maps")


def true_extent(block: Block) -> Extent:
    """The block's extent, as a range of a file if it lies in a shared mapping of one."""
    extent = block._extent()
    if extent.space != "host" or _is_on_the_heap(block.owner) or not _MAPS.exists():
        return extent
    with _MAPS.open("rb") as mappings:  # in order of address
        for line in mappings:
            addresses, access, offset, device, inode, *name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if extent.start >= end:
                continue
            if extent.start < start or not access.endswith(b"s") or inode == b"0":
                break
            if name and name[0].startswith(b"anon_inode:"):  # all of them have the same inode
                break
            file = os.makedev(*(int(number, 16) for number in device.split(b":"))), int(inode)
            shift = int(offset, 16) - start
            return Extent(file, extent.start + shift, extent.end + shift)
    return extent


def _is_on_the_heap(owner: object) -> bool:
    """The usual case, which spares reading the process's mappings."""
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, np.ndarray):
        return owner.flags.owndata
    return isinstance(owner, bytes | bytearray)
