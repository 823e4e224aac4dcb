"""The contract of an allocator, and of the regions that a backend opens on its blocks."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from moorage.memory import Allocator, HostFactory, MemoryManager, Region
from moorage.memory._block import HOST_ADDRESSABLE
from moorage.memory._lease import Lease
from moorage.memory._ledger import Ledger, describe
from moorage.memory._region import Bytes
from moorage.memory._supply import Opener, Supply
from moorage.testing._leaks import open_descriptors
from moorage.testing._verdict import during, expect

_SIZES = (1, 100, 4096, 4097, 70_001, 1 << 20)
_CYCLES = 50


def check_allocator(allocator: Allocator) -> None:
    """Raise `ConformanceError` unless the allocator keeps its contract.

    The contents of memory that the host cannot address are checked only through a backend: pass
    such an allocator to `check_backend` too.
    """
    with during(f"Allocator {describe(allocator)}"):
        ledger = Ledger.of(allocator)
        for alignment in (1, 64, 4096):
            if ledger.source in HOST_ADDRESSABLE:
                opener = Opener("host", [HostFactory()])
                check_supply(Supply(ledger, allocator, MemoryManager(allocator), opener, alignment))
            else:
                _check_unseen(ledger, alignment)


def check_supply(supply: Supply) -> None:
    """The ledger checks each block; what is left is to see that they hold data, and go back."""
    if not supply.protected:
        _check_contents(supply)
    _check_descriptors(lambda: supply.lease(4096, "a check").release())


def _check_unseen(ledger: Ledger, alignment: int) -> None:
    with ExitStack() as undo:
        for size in _SIZES:
            undo.callback(ledger.free, ledger.allocate(size, alignment))
    _check_descriptors(lambda: ledger.free(ledger.allocate(4096, alignment)))


def _check_contents(supply: Supply) -> None:
    held: list[tuple[Lease, Bytes]] = []
    with ExitStack() as undo:
        for turn in range(3):
            for size in _SIZES:
                lease = supply.lease(size, "a check", arena=turn == 1)
                undo.callback(lease.release)
                held.append((lease, noise(size, seed=len(held) + 100 * turn)))
                lease.region.write(0, held[-1][1])
            _expect_intact(held, "other blocks were allocated and written")
            for lease, _ in held[::2]:
                lease.release()
            held = held[1::2]
            _expect_intact(held, "other blocks were freed")


def _expect_intact(held: Sequence[tuple[Lease, Bytes]], since: str) -> None:
    for lease, data in held:
        intact = np.array_equal(contents(lease.region, 0, data.size), data)
        expect(intact, f"a live block of {data.size} bytes lost its contents when {since}.")


def _check_descriptors(cycle: Callable[[], None]) -> None:
    cycle()
    before = open_descriptors()
    for _ in range(_CYCLES):
        cycle()
    if open_descriptors() - before:
        gc.collect()
    gained = len(open_descriptors() - before)
    expect(
        gained < _CYCLES // 2,
        f"{_CYCLES} blocks were allocated and freed, and {gained} file descriptors stayed open. "
        "`Block.from_fd` duplicates its fd: close your own.",
    )


def check_regions(supply: Supply) -> None:
    """Each way into a region reaches exactly the bytes that it names."""
    size = 10_000
    with ExitStack() as undo:
        leases = [supply.lease(size, "a check") for _ in range(2)]
        for lease in leases:
            undo.callback(lease.release)
        region, other = (lease.region for lease in leases)
        ways: dict[str, Callable[[int, Bytes], None]] = {
            "write": region.write,
            "map and unmap": partial(_store_mapped, region),
            "copy_to": partial(_store_copied, other, region),
        }
        model = noise(size, seed=0)
        region.write(0, model.copy())
        for seed, (way, store) in enumerate(ways.items(), 1):
            for offset, length in ((0, 64), (3, 1), (4093, 4101), (size - 7, 7)):
                with during(f"{type(region).__name__}.{way} of {length} bytes at offset {offset}"):
                    model[offset : offset + length] = data = noise(length, seed)
                    store(offset, data)
                    _expect_holds(region, model, offset, length)


def _store_mapped(region: Region, offset: int, data: Bytes) -> None:
    mapped = region.map(offset, data.size, "w")
    mapped[:] = data
    region.unmap(offset, mapped, "w")


def _store_copied(source: Region, target: Region, offset: int, data: Bytes) -> None:
    source.write(5, data)
    source.copy_to(5, target, offset, data.size)


def _expect_holds(region: Region, model: Bytes, offset: int, length: int) -> None:
    wrong = np.flatnonzero(contents(region, 0, model.size) != model)
    expect(not wrong.size, f"{wrong.size} bytes are wrong afterwards, from offset {wrong[:1]}.")
    part = model[offset : offset + length]
    expect(np.array_equal(contents(region, offset, length), part), "`read` gives other bytes.")
    mapped = region.map(offset, length, "r")
    seen = mapped.copy()
    region.unmap(offset, mapped, "r")
    expect(np.array_equal(seen, part), "`map` shows other bytes than `read` gives.")


def contents(region: Region, offset: int, size: int) -> Bytes:
    data = np.zeros(size, np.uint8)
    if size:
        region.read(offset, data)
    return data


def noise(size: int, seed: int) -> Bytes:
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)
