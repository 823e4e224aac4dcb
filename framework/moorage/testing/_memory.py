"""Checks of a backend's allocators and handles, and of moving its networks between them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from moorage.errors import BackendError, StateError, UnsupportedError
from moorage.graph.values import Array
from moorage.memory import Allocator, Track
from moorage.memory._ledger import describe
from moorage.testing._allocator import check_regions, check_supply
from moorage.testing._operators import rig_of
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, during, expect


def allocators(trial: Trial) -> str:
    """The default allocator, the plugin's named ones and the caller's keep their contract."""
    names = []
    for allocator in allocators_of(trial):
        names.append(describe(allocator))
        with during(f"Allocator {names[-1]}"):
            check_supply(trial.opened.supply_of(allocator))
    return ", ".join(dict.fromkeys(names))


def allocators_of(trial: Trial) -> Iterator[Allocator]:
    yield default_allocator(trial)
    registry = trial.opened._registry
    for name in registry.plugins[trial.opened.plugin].allocators:
        with suppress(BackendError, UnsupportedError):  # this machine may lack what it needs
            allocator = registry.allocators()[name]()
            if allocator.source in trial.capabilities.sources:
                yield allocator
    yield from trial.subject.allocators


def default_allocator(trial: Trial) -> Allocator:
    return trial.opened.supply.ledger.allocator


def handles(trial: Trial) -> str:
    """Regions read, write, map and copy the right bytes, and a handle lives as it should."""
    for allocator in allocators_of(trial):
        supply = trial.opened.supply_of(allocator)
        if not supply.protected:
            with during(f"In a block of {describe(allocator)}"):
                check_regions(supply)
    _lifecycle(trial)
    case = trial.probe()
    with during(f"{case.name}, bound to the backend's own handles"):
        inputs = {name: trial.handle(array) for name, array in case.inputs.items()}
        binding = trial.load(case).bind(inputs, copy=False)
        binding.run()
        case.verify({name: np.asarray(handle) for name, handle in binding.outputs.items()})
    return "read, write, map, copy, bind, release"


def _lifecycle(trial: Trial) -> None:
    tracked = Track(default_allocator(trial))
    trial.runtime.set_allocator(trial.id, tracked)
    values = np.arange(35, dtype=np.float32).reshape(5, 7)
    handle = trial.handle(values)
    with handle.map("rw") as array:
        array += 1
    with handle.map("r") as array:
        expect(np.array_equal(array, values + 1), "A write through map('rw') was lost.")
        with suppress(StateError):
            handle.map("r")
            raise ConformanceError("A handle was mapped twice at once.")
    handle.release()
    array.sum()  # an array that outlives its map and its handle stays safe to touch
    del array
    expect(not tracked.stats.live_bytes, "A released handle did not give its block back.")


def swaps(trial: Trial) -> str:
    """A network moves to another allocator, and keeps nothing of its old memory."""
    case = trial.probe()
    if not _rebinds(trial):
        raise NotChecked("The backend declares that its networks cannot be moved.")
    old, new = Track(default_allocator(trial)), Track(default_allocator(trial))
    trial.runtime.set_allocator(trial.id, old)
    network = trial.load(case)
    case.verify(network.run(case.inputs))
    with during(f"{case.name}, after a swap"):
        trial.runtime.set_allocator(trial.id, new)
        other = case.shuffled(1)
        other.verify(network.run(other.inputs))
        expect(not old.stats.live_bytes, f"the old allocator still has {old.stats.live_bytes} B.")
    return case.name


def _rebinds(trial: Trial) -> bool:
    """Rehearse with the old memory spoilt but not freed, where a stale pointer cannot crash."""
    case = trial.probe()
    rig = rig_of(trial, case)
    if not rig.movable:
        return False
    with rig.bound() as first:
        rig.verify(first)
        with rig.bound() as second:
            first.spoil()
            with during(f"{case.name}, bound again in other memory, still relies on the first"):
                rig.verify(second)
            second.spoil()
            with during(f"{case.name} was disturbed by a second `bind` of its program"):
                rig.verify(first)
    return True


def imports(trial: Trial) -> str:
    """A caller's arrays give right results wherever they lie, and are left as they were."""
    case = trial.probe()
    network = trial.load(case)
    for shift in (0, 1):
        inputs = {name: _placed(array, shift) for name, array in case.inputs.items()}
        outputs = {name: _placed(np.zeros_like(x), shift) for name, x in case.expected.items()}
        binding = network.bind(inputs, outputs)
        for turn in (case, case.shuffled(1)):
            with during(f"{case.name}, bound to arrays that start {shift} elements into a page"):
                for name, array in turn.inputs.items():
                    inputs[name][...] = array
                binding.run()
                turn.verify(outputs)
                for name, array in turn.inputs.items():
                    expect(inputs[name].tobytes() == array.tobytes(), f"input {name!r} changed.")
    return "arrays aligned to a page, and only to their element"


def _placed(array: Array, shift: int) -> Array:
    room = np.zeros(array.nbytes + 2 * 4096, np.uint8)
    start = -room.ctypes.data % 4096 + shift * array.itemsize
    placed = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed
