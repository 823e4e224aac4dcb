import ctypes
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.errors import AllocatorError, InputError, OutOfMemoryError
from moorage.memory import Guard, Limit, MemfdAllocator, MemorySource, Pool, Stats, Track
from moorage.memory._ledger import Ledger
from tests.support.backends import PageAllocator, VaultAllocator
from tests.support.fds import behind_the_back
from tests.support.forks import in_child

ADAPTORS = [Pool, Track, Guard, lambda upstream: Limit(upstream, "1MiB")]


def test_a_stack_shows_how_it_was_made():
    assert repr(Track(Limit(Pool(MemfdAllocator()), "256MiB"))) == (
        "Track(Limit(Pool(MemfdAllocator()), 256 MiB))"
    )


def test_adaptors_stack_on_memory_that_the_host_cannot_address():
    vault = VaultAllocator("device")
    pool = Pool(vault)
    stack = Track(Limit(pool, 100))
    assert stack.source is MemorySource.DEVICE
    stack.free(first := stack.allocate(100, 64))
    assert stack.allocate(100, 64) is first
    with pytest.raises(AllocatorError, match=r"Guard needs.*DEVICE"):
        Guard(vault)


@pytest.mark.parametrize("adaptor", ADAPTORS)
def test_a_second_free_and_a_foreign_block_are_refused(adaptor):
    allocator = adaptor(PageAllocator())
    allocator.free(block := allocator.allocate(64, 64))
    for wrong in (block, PageAllocator().allocate(64, 64), None):
        with pytest.raises(AllocatorError, match="not a live block"):
            allocator.free(wrong)


@pytest.mark.parametrize(("size", "alignment"), [(-1, 1), (1.5, 1), (1, 0), (1, 3), (1, None)])
def test_a_senseless_request_is_refused(size, alignment):
    with pytest.raises(InputError):
        Track(PageAllocator()).allocate(size, alignment)


def test_track_counts_and_says_what_each_block_is_for():
    tracked = Track(PageAllocator())
    ledger = Ledger.of(Limit(tracked, "1MiB"))
    ledger.allocate(100, 1, "the weights")
    ledger.free(ledger.allocate(1000, 1, "an arena"))
    tracked.allocate(10, 1)
    assert tracked.stats == Stats(live_bytes=110, peak_bytes=1100, allocations=3, frees=1)
    assert tracked.live == [("the weights", 100), ("a caller", 10)]


def test_a_limit_can_be_reached_but_not_passed():
    limited = Limit(PageAllocator(), "1KiB")
    block = limited.allocate(1024, 1)
    with pytest.raises(OutOfMemoryError, match="1 B on top of 1 KiB would pass the limit of 1 KiB"):
        limited.allocate(1, 1)
    limited.free(block)
    assert limited.allocate(1024, 1).size == 1024


def test_a_limit_counts_what_the_allocator_really_gave():
    tracked = Track(MemfdAllocator())
    with pytest.raises(OutOfMemoryError, match="4 KiB on top of 0 B"):
        Limit(tracked, 1000).allocate(10, 1)
    assert tracked.stats.live_bytes == 0


def test_a_pool_reuses_the_best_fit_and_wastes_no_large_block():
    pool = Pool(PageAllocator())
    blocks = [pool.allocate(size, 1) for size in (120_000, 101_000, 1_000_000)]
    for block in blocks:
        pool.free(block)
    assert pool.allocate(100_000, 64) is blocks[1]
    assert pool.allocate(100_000, 64) is blocks[0]
    assert pool.allocate(100_000, 64) not in blocks


def test_a_pool_reuses_no_block_that_is_less_aligned_than_asked():
    pool = Pool(Guard(PageAllocator()))
    pool.free(block := pool.allocate(4096, 64))
    assert block.address % 4096
    assert pool.allocate(4096, 4096).address % 4096 == 0


def test_a_pool_gives_memory_back_when_trimmed_or_collected():
    pages = PageAllocator()
    pool = Pool(pages)
    kept = pool.allocate(10, 1)
    pool.free(pool.allocate(5000, 1))
    assert (pool.idle_bytes, pool.trim(), pool.idle_bytes, pages.live) == (5000, 5000, 0, {kept})
    pool.free(kept)
    del pool
    assert not pages.live


def test_a_pool_trims_itself_before_it_gives_up():
    pool = Pool(Limit(PageAllocator(), 100_000))
    pool.free(pool.allocate(60_000, 1))
    assert pool.allocate(90_000, 1).size == 90_000
    with pytest.raises(OutOfMemoryError):
        pool.allocate(60_000, 1)


def test_a_forked_child_gets_none_of_its_parents_blocks_and_frees_none():
    tracked = Track(MemfdAllocator())
    pool = Pool(Limit(tracked, 8192))
    out, idle = pool.allocate(4096, 1), pool.allocate(4096, 1)
    out.view()[:] = idle.view()[:] = 7
    pool.free(idle)

    def child():
        pool.free(out)
        for _ in range(2):
            pool.allocate(4096, 1).view()[:] = 9
        assert pool.trim() == 0
        assert tracked.stats == Stats(live_bytes=8192, peak_bytes=8192, allocations=2, frees=0)

    in_child(child)
    assert set(out.view()) == set(idle.view()) == {7}


def test_a_guard_poisons_new_memory_with_nans():
    block = Guard(PageAllocator()).allocate(64, 64)
    assert np.isnan(block.view().view(np.float32)).all()


def test_a_guard_poisons_freed_memory():
    pool = Pool(PageAllocator())
    guard = Guard(pool)
    block = guard.allocate(64, 64)
    stale = block.view()
    stale[:] = 0
    guard.free(block)
    assert set(stale) == {0xFF}


@pytest.mark.parametrize("upstream", [PageAllocator, MemfdAllocator])
@pytest.mark.parametrize(("at", "where"), [(-1, "before the start"), (100, "past the end")])
def test_a_guard_finds_one_stray_byte_and_still_frees(upstream, at, where):
    tracked = Track(upstream())
    guard = Guard(tracked)
    block = guard.allocate(100, 64)
    block.view()[:] = 1
    guard.check()
    ctypes.memset(block.address + at, 0, 1)
    for notice in (guard.check, lambda: guard.free(block)):
        with pytest.raises(AllocatorError, match=f"1 bytes written {where} of the block of 100"):
            notice()
    assert tracked.stats.live_bytes == 0


def test_a_guarded_block_can_still_be_passed_on(handle_on):
    handle = handle_on(Guard(MemfdAllocator()).allocate(4, 64))
    with handle.map("w") as array:
        array[:] = [1, 2, 3, 4]
    fd = handle.export_fd()
    assert list(behind_the_back(fd, (4,), np.uint8, handle.fd_offset)) == [1, 2, 3, 4]
    os.close(fd)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(ADAPTORS), max_size=4),
    st.lists(st.tuples(st.integers(1, 20_000), st.integers(0, 12), st.booleans()), max_size=25),
)
def test_any_stack_gives_aligned_separate_blocks_and_loses_none(adaptors, requests):
    layers = [pages := PageAllocator()]
    for adaptor in adaptors:
        layers.append(adaptor(layers[-1]))
    live = {}
    for mark, (size, power, free_oldest) in enumerate(requests):
        block = layers[-1].allocate(size, 1 << power)
        assert block.size >= size
        assert block.address % (1 << power) == 0
        block.view()[:] = live[block] = mark
        assert all((block.view() == mark).all() for block, mark in live.items())
        if free_oldest:
            layers[-1].free(oldest := next(iter(live)))
            del live[oldest]
    for block in live:
        layers[-1].free(block)
    for layer in reversed(layers):
        if isinstance(layer, Pool):
            layer.trim()
    assert not pages.live
