"""A loaded model, as users hold it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from moorage._arguments import checked_copy
from moorage._interrupts import uninterrupted
from moorage.errors import StateError, UnsupportedError
from moorage.graph.values import Array, Tensor
from moorage.memory import Allocator
from moorage.memory._supply import Supply
from moorage.runtime.arrays import ArrayRuns
from moorage.runtime.binding import Binding
from moorage.runtime.connector import Connector
from moorage.runtime.executor import Executor
from moorage.runtime.memory import NetworkMemory
from moorage.symbolic import evaluated

if TYPE_CHECKING:  # a first result needs none of these
    from moorage.runtime.profile import Profile
    from moorage.runtime.report import BackendMemory, Report
    from moorage.runtime.state import State
    from moorage.runtime.state_memory import StateMemory


class Network:
    """A loaded model.

    Made by `Runtime.load`. Any number of threads may run it; `concurrency` of them at once.
    """

    def __init__(
        self,
        executor: Executor,
        unload: Callable[[Network], None],
        supply: Callable[[str, Allocator | str], Supply],
    ) -> None:
        self._executor, self._signature = executor, executor.signature
        self._unload, self._supply, self._arrays = unload, supply, ArrayRuns(executor)
        self._bindings: weakref.WeakKeyDictionary[Binding, None] = weakref.WeakKeyDictionary()

    @property
    def name(self) -> str:
        return self._executor.name

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """Each has a `name`, a `dtype` and a `shape`, in which a string or None is left open."""
        return MappingProxyType(self._signature.inputs)

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return MappingProxyType(self._signature.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The file's own properties, such as a recogniser's alphabet."""
        return dict(self._signature.metadata)

    @property
    def backends(self) -> tuple[str, ...]:
        """The ids of the backends that it uses."""
        return tuple(self._executor.backends)

    @property
    def protected(self) -> bool:
        return self._executor.protected

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run once. Each output is a fresh array, the caller's to keep.

        With `outputs`, only those come back. The others are computed, but never copied out.
        """
        return self._arrays.run(inputs, self._stateless().run, None, outputs)

    def submit(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> Future[dict[str, Array]]:
        """Queue a run, or wait for room to. Leave the inputs alone until the future is done."""
        given = dict(inputs) if isinstance(inputs, Mapping) else inputs
        wanted = None if outputs is None else self._signature.chosen(outputs)
        return self._stateless().queue.submit(self.run, given, wanted)

    @uninterrupted
    def bind(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        copy: bool | None = None,
    ) -> Binding:
        """Fix the memory of the inputs and outputs. Outputs that are left out are made.

        With `copy=None` a tensor that cannot be used in place is copied in each run, and shows in
        the report. `False` makes that an error, and `True` copies them all.
        """
        self._stateless().loaded()
        connector = Connector(self._executor, checked_copy(copy))
        return self._track(connector.connect(self, inputs, {} if outputs is None else outputs))

    def state(
        self,
        capacity: int | None = None,
        *,
        allocator: Allocator | str | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> State:
        """Memory for the tensors that the load's `state` named, for one conversation or stream.

        A tensor of fixed size starts as zeros. One that grows starts empty, and has room for
        `capacity` along that axis. `initial` gives other values to start from, by input. With an
        `allocator` of its own, a state stays where it is through a swap.
        """
        from moorage.runtime.state import new_state

        return new_state(self, capacity, allocator, initial)

    def profile(self, inputs: Mapping[str, Any]) -> Profile:
        """Run twice, and time each fused step of the second run."""
        from moorage.runtime.profile import Profile, Profiler

        self.run(inputs)
        profiler = Profiler()
        self._arrays.run(inputs, self._executor.run, profiler)
        return Profile(tuple(profiler.steps))

    def report(self) -> Report:
        from moorage.runtime.report import Report, arena_plans, reported_steps

        executor, compiled = self._executor, self._executor.compiled
        memory, last = executor.loaded(), executor.last
        layouts = [(memory.layout(variant), symbols) for variant, symbols in last.matches]
        crossings = [c for layout, symbols in layouts for c in evaluated(layout.crossings, symbols)]
        bindings = filter(None, (binding() for binding in self._bindings.keyrefs()))
        crossings += dict.fromkeys(copy for binding in bindings for copy in binding._copies)
        return Report(
            self.name,
            self.protected,
            compiled.placement,
            compiled.fallbacks,
            dict(self._memory(memory)),
            tuple(plan for each in layouts for plan in arena_plans(*each)),
            tuple(crossings),
            tuple(last.unplanned),
            last.specialised,
            last.compiled,
            executor.delayed_runs,
            states=len(self._states()),
            steps=tuple(step for layout, _ in layouts for step in reported_steps(layout)),
        )

    @uninterrupted
    def release_memory(self) -> None:
        """Give the working memory back, once runs in flight have ended. The next run takes it."""
        self._executor.loaded()
        with self._executor.group.exclusively() as workspaces:
            for workspace in workspaces:
                workspace.empty()

    def unload(self) -> None:
        """Wait for submitted runs, and free the network's memory. A second call does nothing."""
        if self._executor.memory is not None:
            self._unload(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.unload()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A network cannot be pickled or copied. Load the model again.")

    def __repr__(self) -> str:
        state = "unloaded" if self._executor.memory is None else f"on {', '.join(self.backends)}"
        return f"<Network {self.name!r}, {list(self.inputs)} to {list(self.outputs)}, {state}>"

    def _stateless(self) -> Executor:
        if self._executor.compiled.arrangement.state:
            self._executor.loaded()
            raise StateError(
                f"Network {self.name!r} was loaded with `state`, so it runs through one: "
                "network.state(...).run(inputs)."
            )
        return self._executor

    def _track(self, binding: Binding) -> Binding:
        self._bindings[binding] = None
        return binding

    def _states(self) -> list[StateMemory]:
        states = (state() for state in self._executor.states.keyrefs())
        return [state for state in states if state and not state.released]

    def _memory(self, memory: NetworkMemory) -> Iterator[tuple[str, BackendMemory]]:
        from moorage.runtime.report import BackendMemory

        workspaces = self._executor.group.workspaces
        arenas = [item for workspace in workspaces for item in list(workspace.arenas.items())]
        for backend, supply in memory.supplies.items():
            held = BackendMemory(
                supply.ledger.name,
                supply.source.name,
                sum(lease.region.block.size for lease in memory.weights[backend].leases),
                sum(lease.region.block.size for key, lease in arenas if key.backend == backend),
                memory.backends[backend].capabilities.managed_memory,
                type(supply.manager).__name__,
                sum(state.nbytes(backend) for state in self._states()),
            )
            yield backend, held
