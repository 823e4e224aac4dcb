"""Memory that lasts from one run of a network to the next, as users hold it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NoReturn, Protocol, Self, TypeVar, overload

import numpy as np

from moorage._arguments import checked_copy, mapping_of
from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.compilation.compiled import StateKind, StateTensor, Variant
from moorage.errors import InputError, ProtectedError, UnsupportedError, unknown
from moorage.graph.values import Array, Tensor
from moorage.memory import Allocator
from moorage.memory._supply import Supply
from moorage.memory._tensors import as_array
from moorage.runtime.arenas import Workspace, release_all
from moorage.runtime.arrays import ArrayRuns
from moorage.runtime.binding import Binding
from moorage.runtime.connector import Connector
from moorage.runtime.executor import Executor
from moorage.runtime.ports import Ports
from moorage.runtime.profile import Profile, Profiler
from moorage.runtime.queue import on_worker
from moorage.runtime.state_blocks import Shapes, packed_blocks
from moorage.runtime.state_memory import StateMemory
from moorage.runtime.tasks import RunContext

_Result = TypeVar("_Result")
MAX_CAPACITY = 1 << 40


class Owner(Protocol):
    """A network, as its states see it. One that nothing holds is collected, so they hold it."""

    _executor: Executor
    _arrays: ArrayRuns
    _supply: Callable[[str, Allocator | str], Supply]

    def _track(self, binding: Binding) -> Binding: ...


class State:
    """The memory of one conversation or stream. `Network.state` makes it.

    Calls take effect in the order in which they were made. One that fails changes nothing.
    """

    def __init__(self, network: Owner, memory: StateMemory, initial: Mapping[str, Array]) -> None:
        self._network, self._executor, self._memory = network, network._executor, memory
        self._initial = initial
        self._fresh = True
        """Whether it is as it was made, so that a run may still choose the size of its batch."""
        self._after_fork()
        watch_forks(self)

    @property
    def length(self) -> int:
        """How far it is filled along the axis on which it grows; 0 if nothing grows."""
        self._wait()
        self._memory.require()
        return self._memory.length

    @property
    def capacity(self) -> int:
        return self._memory.capacity

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """As `Network.run`. The state's tensors are neither passed nor returned."""
        self._wait()
        return self._network._arrays.run(inputs, self._advance, None, outputs)

    def submit(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> Future[dict[str, Array]]:
        """Queue a run, after those that were submitted to this state before."""
        given = dict(inputs) if isinstance(inputs, Mapping) else inputs
        wanted = None if outputs is None else self._executor.signature.chosen(outputs)
        return self._submit(self.run, given, wanted)

    def profile(self, inputs: Mapping[str, Any]) -> Profile:
        """Run once, which advances the state, and time each fused step."""
        self._wait()
        self._network._arrays.run(inputs, self._advance, profiler := Profiler())
        return Profile(tuple(profiler.steps))

    @uninterrupted
    def bind(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        copy: bool | None = None,
    ) -> Binding:
        """As `Network.bind`. Each run of the binding advances this state."""
        self._wait()
        connector = Connector(self._executor, checked_copy(copy), _BoundState(self))
        binding = connector.connect(self, inputs, {} if outputs is None else outputs)
        return self._network._track(binding)

    @overload
    def read(self) -> dict[str, Array]: ...
    @overload
    def read(self, name: str) -> Array: ...
    def read(self, name: str | None = None) -> Array | dict[str, Array]:
        """A copy of one tensor, or of all by name, as the model's next run would be given it."""
        memory = self._memory
        if name is None:
            return self._in_turn(lambda: {each: memory.read(each) for each in memory.tensors})
        if not isinstance(name, str) or name not in memory.tensors:
            raise unknown("state tensor", name, memory.tensors)
        return self._in_turn(partial(memory.read, name))

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        self._in_turn(partial(self._truncate, _checked_length("length", length)))

    def reset(self) -> None:
        """Make it as it was at first: empty, zeros, or what `initial` gave."""
        self._in_turn(lambda: self._start({}, self._memory.require().supplies))

    @uninterrupted
    def copy(self) -> State:
        """Another state with the same contents, from the same allocator."""
        return self._in_turn(self._copy)

    @uninterrupted
    def release(self) -> None:
        """Wait for submitted runs, and free its memory. A second call does nothing."""
        if not self._memory.released:
            self._in_turn(lambda: release_all(self._memory.detach()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A state cannot be pickled. Use its copy(), or give what read() returns as `initial`."
        )

    def __repr__(self) -> str:
        memory = self._memory
        filled = f"length {memory.length} of {memory.capacity}" if memory.capacity else "fixed"
        return f"<State of {self._executor.name!r}, {'released' if memory.released else filled}>"

    # Taking turns.

    @uninterrupted
    def _submit(self, work: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """The queue starts its work in order, so whatever a worker waits for here has begun."""
        self._memory.require()
        earlier = self._pending.copy()

        def after_those() -> _Result:
            wait(earlier)
            return work(*arguments)

        future = self._executor.queue.submit(after_those)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _wait(self) -> None:
        if self._pending and not on_worker():
            wait(self._pending.copy())

    def _in_turn(self, work: Callable[[], _Result]) -> _Result:
        self._wait()
        return self._executor.group.lend(self._memory.locked, lambda _: work())

    def _after_fork(self) -> None:
        self._pending: set[Future[Any]] = set()

    # What follows has a workspace and the state's lock.

    def _advance(self, run: RunContext, ports: Ports, profiler: Profiler | None) -> Variant:
        return self._executor.group.lend(self._memory.locked, self._run_in, run, ports, profiler)

    def _run_in(
        self, workspace: Workspace, run: RunContext, ports: Ports, profiler: Profiler | None
    ) -> Variant:
        variant = self._executor.advance(workspace, self._memory_for(run), run, ports, profiler)
        self._fresh = False
        return variant

    def _memory_for(self, run: RunContext) -> StateMemory:
        """Until its first run, the open sizes that a state shares with the inputs follow those."""
        if self._fresh:
            declared = self._executor.compiled.signature.inputs
            sizes = {
                dim: size
                for name, tensor in run.inputs.items()
                for dim, size in zip(declared[name].shape or (), tensor.dims, strict=False)
                if isinstance(dim, str)
            }
            if self._first_shapes(sizes) != self._memory.contents.shapes:
                self._start(sizes, self._memory.require().supplies)
        return self._memory

    def _start(self, sizes: Mapping[str, int], supplies: Mapping[str, Supply]) -> None:
        self._memory.fill(self._first_shapes(sizes), self._initial, supplies)
        self._fresh = True

    def _first_shapes(self, sizes: Mapping[str, int]) -> Shapes:
        """An open size that nothing gives stays as it is, and is 1 to begin with."""
        shapes, now = {}, self._memory.contents.shapes
        for name, tensor in self._memory.tensors.items():
            if name in self._initial:
                shapes[name] = tensor.to_stored(self._initial[name]).shape
                continue
            dims = tensor.stored_shape
            pairs = zip(dims, now.get(name) or (1,) * len(dims), strict=False)
            shape = [d if isinstance(d, int) else sizes.get(d or "", old) for d, old in pairs]
            if tensor.axis is not None:
                shape[tensor.stored_axis] = 0
            shapes[name] = tuple(shape)
        return shapes

    def _truncate(self, length: int) -> None:
        memory = self._memory
        memory.require()
        if length > memory.length:
            raise InputError(f"A state of length {memory.length} cannot be cut to {length}.")
        fixed = [t.name for t in memory.tensors.values() if t.kind is StateKind.FIXED]
        if fixed and (length < memory.length or not memory.capacity):
            raise UnsupportedError(
                f"{fixed[0]!r} does not grow, so it cannot be taken back to an earlier length. "
                "Use reset(), or keep a copy() to go back to."
            )
        if length < memory.length:
            memory.truncate(length)
            self._fresh = False

    def _copy(self) -> State:
        twin = self._memory.copy()
        self._executor.states[twin] = None
        state = State(self._network, twin, self._initial)
        state._fresh = self._fresh
        return state


class _BoundState:
    """A state, as a binding uses it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.submit, self.wait = state._submit, state._wait

    def enter(self, run: RunContext) -> None:
        state = self._state
        state._in_turn(lambda: state._memory_for(run).enter(run, state._executor.unbound))

    def run_in(self, workspace: Workspace, run: RunContext, ports: Ports) -> None:
        self._state._memory.locked(workspace, self._state._run_in, run, ports, None)


@uninterrupted
def new_state(
    network: Owner,
    capacity: int | None,
    allocator: Allocator | str | None,
    initial: Mapping[str, Any] | None,
) -> State:
    """The arguments are those of `Network.state`."""
    executor = network._executor
    compiled, tensors = executor.compiled, executor.compiled.arrangement.state
    executor.loaded()
    if not tensors:
        raise InputError(
            f"Network {executor.name!r} has no state. Name its tensors when you load it, as in "
            "state={'present.*': 'past_key_values.*'}."
        )
    room = _checked_capacity(executor, capacity)
    values = _checked_initial(executor, mapping_of("initial", initial), room)
    homes = dict.fromkeys(map(compiled.home, tensors))
    own = {} if allocator is None else {k: _supply(network, k, allocator) for k in homes}
    pack, ranges = partial(packed_blocks, compiled, executor.name), compiled.signature.ranges
    memory = StateMemory(tensors, pack, executor.name, ranges, room, own=bool(own))
    state = State(network, memory, values)

    def settle(workspace: Workspace) -> None:
        state._start({}, own or {k: executor.loaded().supplies[k] for k in homes})
        executor.add_state(workspace, state._memory)

    try:
        executor.group.lend(settle)
    except BaseException:
        release_all(state._memory.detach())
        raise
    return state


def _supply(network: Owner, backend: str, allocator: Allocator | str) -> Supply:
    executor, supply = network._executor, network._supply(backend, allocator)
    if supply.protected != executor.protected:
        raise ProtectedError(
            f"A state is protected if, and only if, its network is. {supply.ledger.name} and "
            f"network {executor.name!r} differ in that."
        )
    return supply


def _checked_length(argument: str, given: Any) -> int:
    try:
        if not isinstance(given, bool) and 0 <= (count := operator.index(given)) <= MAX_CAPACITY:
            return count
    except TypeError:
        pass
    raise InputError(f"`{argument}` is a whole number from 0 to 2**40, not {given!r:.60}.")


def _checked_capacity(executor: Executor, given: int | None) -> int:
    """By default, it is the longest past that the load allowed."""
    compiled = executor.compiled
    growing = [tensor for tensor in compiled.arrangement.state if tensor.kind.grows]
    count = None if given is None else _checked_length("capacity", given)
    if not growing:
        return 0
    if count == 0:
        raise InputError("`capacity` must be at least 1.")
    allowed = [compiled.signature.ranges[t.name][t.stored_axis] for t in growing]
    if count is None and not all(allowed):
        raise InputError(
            f"{growing[0].name!r} grows, so its state needs a capacity: state(capacity=2048), say."
        )
    return count or min(sizes[-1] for sizes in allowed if sizes)


def _checked_initial(
    executor: Executor, given: Mapping[str, Any], capacity: int
) -> dict[str, Array]:
    """Copies, which `reset` goes back to."""
    tensors = {tensor.name: tensor for tensor in executor.compiled.arrangement.state}
    values = {}
    for name, value in given.items():
        if name not in tensors:
            raise unknown("state tensor", name, tensors)
        tensor = tensors[name]
        array = as_array(value, f"State {name!r}", tensor.dtype)
        _check_fits(tensor, Tensor(name, array.dtype, array.shape), capacity)
        values[name] = np.array(array, tensor.dtype)
    return values


def _check_fits(tensor: StateTensor, given: Tensor, capacity: int) -> None:
    pairs = zip(tensor.shape, given.dims, strict=False)
    clash = any(type(dim) is int and dim != size for dim, size in pairs)
    alike = given.dtype is not None and given.dtype.newbyteorder("=") == tensor.dtype
    if clash or len(tensor.shape) != len(given.dims) or not alike:
        raise InputError(
            f"State {tensor.name!r} is {tensor.dtype}{list(tensor.shape)}, "
            f"but `initial` has {given.dtype}{list(given.dims)}."
        )
    if tensor.kind.grows and (length := given.dims[tensor.axis or 0]) > capacity:
        raise InputError(
            f"`initial` gives {tensor.name!r} a length of {length}, past the capacity, {capacity}."
        )
