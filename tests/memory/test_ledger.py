import errno
import gc
import mmap
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moorage.errors import AllocatorError, InputError, OutOfMemoryError
from moorage.memory import Block, Guard, HostFactory, Limit, MemoryManager, Pool, Track
from moorage.memory._ledger import Ledger
from moorage.memory._sizes import format_size, parse_size
from moorage.memory._supply import Opener, Supply
from tests.support.backends import PageAllocator


def supply_of(allocator):
    opener = Opener("host", [HostFactory()])
    return Supply(Ledger.of(allocator), allocator, MemoryManager(allocator), opener, 64)


def pages(size):
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)


def closed(size):
    block = Block.from_buffer(pages(size))
    block.close()
    return block


class Faulty(PageAllocator):
    def __init__(self, make):
        super().__init__()
        self.make = make


STACKS = {
    "bare": lambda allocator: allocator,
    "stacked": lambda allocator: Track(Limit(Pool(Guard(allocator)), "1GiB")),
}
BAD_BLOCKS = {
    "too small": lambda size: Block.from_buffer(pages(size - 1)),
    "not aligned": lambda size: Block.from_buffer(pages(size + 8)[8:]),
    "read-only": lambda size: Block.from_buffer(memoryview(pages(size)).toreadonly()),
    "is DEVICE memory": lambda size: Block.from_device(object(), size),
}
NO_BLOCKS = {
    "returned None": lambda size: None,
    "not a Block": bytes,
    "dead block": closed,
    "ZeroDivisionError": lambda size: size / 0,
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("fault", BAD_BLOCKS)
def test_a_bad_block_is_named_and_given_back(fault, stack):
    faulty = Faulty(BAD_BLOCKS[fault])
    with pytest.raises(AllocatorError, match=f"Faulty.*{fault}"):
        supply_of(STACKS[stack](faulty)).lease(1000, "a test")
    assert not faulty.live


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("fault", NO_BLOCKS)
def test_an_allocator_that_gives_no_block_is_named(fault, stack):
    with pytest.raises(AllocatorError, match=f"Faulty.*{fault}"):
        supply_of(STACKS[stack](Faulty(NO_BLOCKS[fault]))).lease(1000, "a test")


@pytest.mark.parametrize("same_object", [True, False])
def test_memory_that_is_already_live_is_refused_and_not_freed(same_object):
    memory = pages(8192)
    first = Block.from_buffer(memory)
    blocks = [first if same_object else Block.from_buffer(memory[4096:]), first]
    faulty = Faulty(lambda size: blocks.pop())
    supply = supply_of(faulty)
    lease = supply.lease(64, "a test")
    with pytest.raises(AllocatorError, match=r"Faulty.*already live"):
        supply.lease(64, "a test")
    assert first in faulty.live
    lease.release()
    assert first not in faulty.live


def test_a_failure_in_free_is_named_and_the_block_is_not_freed_again():
    allocator, calls = PageAllocator(), []
    allocator.free = lambda block: calls.append(block) or 1 / 0
    lease = supply_of(allocator).lease(64, "a test")
    with pytest.raises(AllocatorError, match=r"PageAllocator failed to free.*ZeroDivisionError"):
        lease.release()
    lease.release()
    del lease
    assert len(calls) == 1


def test_a_failure_in_a_finalisers_free_is_logged(caplog):
    allocator = PageAllocator()
    allocator.free = lambda block: 1 / 0
    supply_of(allocator).lease(64, "a test")
    assert "PageAllocator failed to free" in caplog.text


@pytest.mark.parametrize("error", [MemoryError("all gone"), OSError(errno.ENOMEM, "all gone")])
def test_running_out_says_what_was_asked_by_whom_and_what_is_held(error):
    allocator = PageAllocator()
    supply = supply_of(Track(allocator))
    kept = supply.lease(4096, "weights")

    def refuse(size):
        raise error

    allocator.make = refuse
    with pytest.raises(OutOfMemoryError, match=r"2 MiB for an arena on 'host'.*4 KiB.*all gone"):
        supply.lease(2 << 20, "an arena")
    kept.release()


@pytest.mark.parametrize("thing", [PageAllocator, object(), None, "cpu"])
def test_what_is_no_allocator_is_refused(thing):
    with pytest.raises(AllocatorError, match=r"is a class|is no allocator"):
        Track(thing)


def test_a_broken_repr_does_not_hide_the_fault():
    class Mute(Faulty):
        def __repr__(self):
            raise RuntimeError

    with pytest.raises(AllocatorError, match="Mute returned None"):
        supply_of(Mute(lambda size: None)).lease(1, "a test")


def test_an_allocator_that_calls_itself_gets_an_error_and_no_deadlock():
    inner = PageAllocator()
    tracked = Track(inner)
    inner.make = lambda size: tracked.allocate(size, 1)
    with pytest.raises(AllocatorError, match="inside itself"):
        tracked.allocate(1, 1)


def test_threads_that_race_on_a_new_allocator_get_one_ledger():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        allocators = [PageAllocator() for _ in range(2000)]
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda _: [Ledger.of(a) for a in allocators], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert all(len(set(ledgers)) == 1 for ledgers in zip(*found, strict=True))


class Lonely(PageAllocator):
    """Fails if two calls are in it at once."""

    def __init__(self):
        super().__init__()
        self.inside = threading.Lock()

    def allocate(self, size, alignment):
        return self.alone(super().allocate, size, alignment)

    def free(self, block):
        self.alone(super().free, block)

    def alone(self, call, *arguments):
        assert self.inside.acquire(blocking=False)
        time.sleep(1e-4)
        result = call(*arguments)
        self.inside.release()
        return result


def test_calls_take_turns_however_they_reach_an_allocator():
    lonely = Lonely()
    tracked, supply = Track(lonely), supply_of(lonely)
    limited, stacked = Limit(lonely, "1MiB"), supply_of(tracked)
    ways = [
        lambda: tracked.free(tracked.allocate(64, 64)),
        lambda: limited.free(limited.allocate(64, 64)),
        lambda: supply.lease(64, "a test").release(),
        lambda: stacked.lease(64, "a finaliser's"),
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda way: [way() for _ in range(100)] and None, ways))
    assert not lonely.live
    assert tracked.stats.allocations == tracked.stats.frees == 200


@pytest.mark.parametrize("stack", STACKS)
def test_a_finaliser_does_not_wait_for_a_busy_allocator(stack):
    inner, entered, leave = PageAllocator(), threading.Event(), threading.Event()
    outer = inner if stack == "bare" else Track(Limit(inner, "1MiB"))
    lease, make = supply_of(outer).lease(64, "a test"), inner.make
    block = lease.region.block
    inner.make = lambda size: entered.set() or (leave.wait(20) and make(size))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(Track(inner).allocate, 64, 64)
        entered.wait()
        del lease
        assert block in inner.live
        leave.set()
    assert inner.live == {other.result()}


def test_garbage_collected_inside_an_allocator_is_freed_after_the_call():
    lonely = Lonely()
    supply, make = supply_of(Track(lonely)), lonely.make

    class Owner:
        def __del__(self):
            self.lease.release()

    gc.disable()
    try:
        owner = Owner()
        owner.lease, owner.cycle = supply.lease(64, "garbage"), owner
        del owner
        lonely.make = lambda size: [gc.collect(), make(size)][1]
        lease = supply.lease(64, "a test")
    finally:
        gc.enable()
    assert lonely.live == {lease.region.block}


@pytest.mark.parametrize(
    ("text", "size"), [("256MiB", 256 << 20), ("1.5 GB", 1_500_000_000), (7, 7), ("3k", 3000)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "lots", "1 PiB", None, True])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


def test_sizes_are_shown_without_idle_zeros():
    assert [format_size(n) for n in (0, 1536, 100 << 20)] == ["0 B", "1.5 KiB", "100 MiB"]
