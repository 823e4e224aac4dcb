"""One check for each thing that a backend claims in its `Capabilities`."""

import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain

import numpy as np

from moorage.errors import MoorageError, ProtectedError
from moorage.memory import (
    Allocator,
    DmaHeapAllocator,
    HostRegion,
    MemorySource,
    Region,
    UdmabufAllocator,
)
from moorage.memory._block import HOST_ADDRESSABLE
from moorage.memory._handle import bytes_of
from moorage.memory._host import PageAllocator
from moorage.memory._ledger import Ledger, describe
from moorage.memory._sizes import format_size, round_up
from moorage.testing import _onnx_cases, _own_cases
from moorage.testing._case import Case
from moorage.testing._memory import allocators_of
from moorage.testing._rig import rig_of
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, during, expect

_LARGE_ROWS = 2003
"""With these, a tensor of the probe takes 1 MiB: far above what Python allocates itself."""
_PYTHON_OVERHEAD_BYTES = 256 << 10


def dtypes(trial: Trial) -> str:
    """The backend computes, rightly, on each element type that it claims."""
    trial.probe()  # skips a backend that has only operators of its own
    unchecked = []
    for dtype in sorted(trial.capabilities.dtypes):
        if next(_published_with(dtype), None) is None:
            unchecked.append(dtype)
            continue
        case = next(trial.taken(chain(_own_cases.of_dtype(dtype), _published_with(dtype))), None)
        if case is None:
            raise ConformanceError(f"`dtypes` claims {dtype}, but the backend takes no node of it.")
        with during(f"`dtypes` claims {dtype}, but in {case.name}"):
            trial.verify(case)
    return _summary(sorted(trial.capabilities.dtypes), unchecked, "the kit has no case of")


def _published_with(dtype: str) -> Iterator[Case]:
    for case in chain.from_iterable(_onnx_cases.by_operator().values()):
        if any(array.dtype.name == dtype for array in case.inputs.values()):
            yield case


def sources(trial: Trial) -> str:
    """A network runs in each source of memory that is claimed, and in place where it is shared."""
    claimed = trial.capabilities.sources - {MemorySource.DMA_BUF_PROTECTED}
    case, unchecked = trial.probe(), []
    for source in sorted(claimed, key=lambda source: source.name):
        allocator = _allocator_of(trial, source)
        if allocator is None:
            unchecked.append(source.name)
            continue
        with during(f"`sources` claims {source.name}, but with {describe(allocator)}"):
            trial.verify(case, allocators={trial.id: allocator})
        if source in trial.capabilities.shared_sources:
            with during(f"`shared_sources` claims {source.name}, but with {describe(allocator)}"):
                _check_shared(trial, case, allocator)
    return _summary(sorted(source.name for source in claimed), unchecked, "no allocator here gives")


def _allocator_of(trial: Trial, source: MemorySource) -> Allocator | None:
    for allocator in allocators_of(trial):
        if allocator.source is source:
            return allocator
    factories: tuple[Callable[[], Allocator], ...] = (
        PageAllocator,
        UdmabufAllocator,
        DmaHeapAllocator,
    )
    for make in factories:
        with suppress(MoorageError):  # the kernel may not offer it
            ledger = Ledger.of(make())
            if ledger.source is source:
                ledger.free(ledger.allocate(4096, 4096))
                return ledger.allocator
    return None


def _check_shared(trial: Trial, case: Case, allocator: Allocator) -> None:
    """What the block's owner writes reaches the next run, with no further call."""
    supply = trial.opened.supply_of(allocator)
    with ExitStack() as undo:
        owned, inputs = {}, {}
        for name, array in case.inputs.items():
            owned[name] = lease = supply.lease(round_up(array.nbytes, 4096), "a check")
            undo.callback(lease.release)
            inputs[name] = undo.enter_context(
                trial.runtime.import_tensor(
                    trial.id, lease.region.block, shape=array.shape, dtype=array.dtype, copy=False
                )
            )
        network = trial.load(case)
        undo.callback(network.unload)
        binding = network.bind(inputs, copy=False)
        for turn in (case, case.shuffled(1)):
            for name, array in turn.inputs.items():
                _owners_region(owned[name].region).write(0, bytes_of(np.ascontiguousarray(array)))
            binding.run()
            turn.verify({name: np.asarray(handle) for name, handle in binding.outputs.items()})


def _owners_region(region: Region) -> Region:
    """Where the host can, it writes behind the backend's back, as a camera would."""
    return HostRegion(region.block) if region.block.source in HOST_ADDRESSABLE else region


def protected_content(trial: Trial) -> str:
    """A network runs in protected memory, and nothing of it can be read."""
    source = MemorySource.DMA_BUF_PROTECTED
    if not trial.capabilities.protected_content:
        raise NotChecked("Not claimed.")
    expect(
        source in trial.capabilities.sources, f"It is claimed, but `sources` lacks {source.name}."
    )
    allocator = _allocator_of(trial, source)
    if allocator is None:
        raise NotChecked("It is claimed, but not checked: pass an allocator of protected memory.")
    trial.runtime.set_allocator(trial.id, allocator)
    case = trial.probe()
    allocate = trial.runtime.allocate_tensor
    inputs = {name: allocate(trial.id, x.shape, x.dtype) for name, x in case.inputs.items()}
    binding = trial.load(case).bind(inputs, copy=False)
    binding.run()
    for handle in binding.outputs.values():
        with suppress(ProtectedError):
            handle.map("r")
            raise ConformanceError("An output of a protected network could be mapped.")
    return f"{case.name} runs in {describe(allocator)}; its results cannot be seen"


def non_const_weights(trial: Trial) -> str:
    """Each operator that is taken with stored weights is taken with weights as inputs."""
    if not trial.capabilities.non_const_weights:
        raise NotChecked("Not claimed.")
    pairs = zip(
        _own_cases.weighted(constant=True), _own_cases.weighted(constant=False), strict=True
    )
    cases = [fed for stored, fed in pairs if trial.takes(stored)]
    if not cases:
        raise NotChecked("The backend takes no operator that has weights.")
    for case in cases:
        with during(f"`non_const_weights` is claimed, but in {case.name}"):
            network = trial.load(case)
            for turn in (case, case.shuffled(1)):
                turn.verify(network.run(turn.inputs))
    return ", ".join(case.model.graph.node[0].op_type for case in cases)


def managed_memory(trial: Trial) -> str:
    """A warm run makes no temporary array. Native code's own `malloc` cannot be seen from here."""
    if not trial.capabilities.managed_memory:
        raise NotChecked("Not claimed.")
    cases = list(trial.taken(_own_cases.chains(_LARGE_ROWS)))
    if not cases:
        raise NotChecked("The backend takes none of the kit's large models.")

    def check(case: Case) -> None:
        with rig_of(trial, case).bound() as bound:
            bound.reset()
            bound.run()
            taken = _peak_of(bound.run)
        expect(
            taken < _PYTHON_OVERHEAD_BYTES,
            f"A warm run of {case.name} takes {format_size(taken)} that no allocator sees. "
            "Write into the given buffers and declare scratch, or report managed_memory=False.",
        )

    trial.attempt(cases, check)
    return f"{len(trial.journal.outcomes)} networks take nothing from Python or NumPy in a warm run"


def _peak_of(run: Callable[[], None]) -> int:
    with ExitStack() as undo:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            undo.callback(tracemalloc.stop)
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        run()
        return tracemalloc.get_traced_memory()[1] - before


def _summary(claimed: list[str], unchecked: list[str], why: str) -> str:
    checked = ", ".join(name for name in claimed if name not in unchecked)
    note = f"not checked: {why} {', '.join(unchecked)}"
    if not checked:
        raise NotChecked(note)
    return f"{checked}; {note}" if unchecked else checked
