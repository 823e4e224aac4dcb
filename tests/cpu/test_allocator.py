from pathlib import Path

import pytest

from moorage.errors import InputError, OutOfMemoryError
from moorage_cpu import HostAllocator
from tests.support.forks import in_child


def mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = ([int(end, 16) for end in line.split()[0].split("-")] for line in lines)
    return any(start <= address < end for start, end in ranges)


@pytest.mark.parametrize("huge_pages", [False, True])
@pytest.mark.parametrize("size", [0, 1, 4097, (2 << 20) + 1])
@pytest.mark.parametrize("alignment", [1, 64, 1 << 16])
def test_a_block_has_its_size_and_alignment(huge_pages, size, alignment):
    block = HostAllocator(huge_pages=huge_pages).allocate(size, alignment)
    block.view()[:] = 1
    assert block.size == size
    assert size == 0 or block.address % alignment == 0


def test_freeing_unmaps_a_block_once_no_array_shows_it():
    allocator = HostAllocator()
    block = allocator.allocate(64 << 20, 64)
    address, array = block.address, block.view()
    allocator.free(block)
    array[-1] = 1
    assert mapped(address)
    del array
    assert not mapped(address)


def test_a_child_writes_to_its_own_copy():
    array = HostAllocator().allocate(100, 64).view()
    in_child(lambda: array.fill(7))
    assert not array.any()


def test_a_size_beyond_the_address_space_is_out_of_memory():
    with pytest.raises(OutOfMemoryError):
        HostAllocator().allocate(1 << 70, 64)


@pytest.mark.parametrize(("size", "alignment"), [(-1, 64), (1, 0), (1, 48)])
def test_a_senseless_request_is_refused(size, alignment):
    with pytest.raises(InputError, match="power of two"):
        HostAllocator().allocate(size, alignment)
