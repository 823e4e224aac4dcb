"""Checks of a backend's allocators and handles, and of moving its networks between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import numpy as np

from moorage.errors import BackendError, StateError, UnsupportedError
from moorage.graph.values import Array
from moorage.memory import Allocator, Track
from moorage.memory._adaptors import Adaptor, Loan
from moorage.memory._ledger import describe
from moorage.runtime.network import Network
from moorage.testing._allocator import check_regions, check_supply
from moorage.testing._case import Case
from moorage.testing._rig import poison, rig_of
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
    cases = trial.own_cases()
    graphs = filter(None, map(trial.graph, cases))
    options = dict(trial.opened.options)
    if not any(trial.opened.backend.prepare(graph, options).movable for graph in graphs):
        raise NotChecked("The backend declares that its networks cannot be moved.")

    def check(case: Case) -> None:
        with suppress(NotChecked):
            _check_rebinding(trial, case)
        swapped(trial, lambda: trial.load(case), lambda net: case.verify(net.run(case.inputs)))

    return trial.sweep(cases, check)


def _check_rebinding(trial: Trial, case: Case) -> None:
    """One program is bound twice, and each binding must do without the other's memory."""
    rig = rig_of(trial, case)
    if not rig.movable:
        return
    with rig.bound() as first:
        rig.verify(first)
        with rig.bound() as second:
            first.spoil()
            with during(
                "Bound again in other memory, as after a swap, it still relies on the first"
            ):
                rig.verify(second)
            second.spoil()
            with during("It was disturbed by a second `bind` of its program"):
                rig.verify(first)


class _Quarantine(Adaptor):
    """Keeps the blocks that are freed, so that a stale pointer finds NaN there, and no crash."""

    def __init__(self, upstream: Allocator) -> None:
        super().__init__(upstream)
        self.freed: list[Loan] = []

    def _give_back(self, loan: Loan) -> None:
        self.freed.append(loan)

    def release(self) -> None:
        while self.freed:
            super()._give_back(self.freed.pop())


def swapped(trial: Trial, load: Callable[[], Network], verify: Callable[[Network], None]) -> None:
    """Verify a network, and again after a swap that leaves NaN in all its old memory."""
    default = default_allocator(trial)
    old = Track(quarantine := _Quarantine(default))
    with ExitStack() as undo:
        undo.callback(quarantine.release)
        trial.runtime.set_allocator(trial.id, old)
        undo.callback(trial.runtime.set_allocator, trial.id, default)
        verify(network := undo.enter_context(load()))
        if not network._executor.compiled.weights[trial.id].movable:
            return
        with during("After a swap"):
            trial.runtime.set_allocator(trial.id, default)
            left = old.stats.live_bytes
            expect(not left, f"the old allocator still has {left} B.")
            for loan in quarantine.freed:
                region = trial.opened.opener.open(loan.block, imported=False)
                region.write(0, poison(loan.size))
                region.close()
            verify(network)


def imports(trial: Trial) -> str:
    """A caller's arrays give right results wherever they lie, and are left as they were."""

    def check(case: Case) -> None:
        with trial.load(case) as network:
            for shift in (0, 1):
                with during(f"Bound to arrays that start {shift} elements into a page"):
                    _check_imported(network, case, shift)

    return trial.sweep(trial.own_cases(), check)


def _check_imported(network: Network, case: Case, shift: int) -> None:
    inputs = {name: _placed(array, shift) for name, array in case.inputs.items()}
    outputs = {name: _placed(np.zeros_like(x), shift) for name, x in case.expected.items()}
    binding = network.bind(inputs, outputs)
    for turn in (case, case.shuffled(1)):
        for name, array in turn.inputs.items():
            inputs[name][...] = array
        binding.run()
        turn.verify(outputs)
        for name, array in turn.inputs.items():
            expect(inputs[name].tobytes() == array.tobytes(), f"input {name!r} changed.")


def _placed(array: Array, shift: int) -> Array:
    room = np.zeros(array.nbytes + 2 * 4096, np.uint8)
    start = -room.ctypes.data % 4096 + shift * array.itemsize
    placed = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed
