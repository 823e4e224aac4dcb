"""A loaded model, as users hold it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np

from moorage._arguments import checked_copy
from moorage._interrupts import uninterrupted
from moorage.compilation.signature import with_labels
from moorage.errors import MoorageError, OutOfMemoryError, ProtectedError, UnsupportedError
from moorage.graph.values import Array, Tensor
from moorage.memory import TensorHandle
from moorage.memory._in_use import guarded
from moorage.memory._transfers import Value
from moorage.runtime.binding import Binding, Connector, check_protection
from moorage.runtime.executor import Executor
from moorage.runtime.memory import NetworkMemory
from moorage.runtime.profile import Profile, Profiler
from moorage.runtime.report import BackendMemory, Report, arena_plans
from moorage.runtime.tasks import RunState
from moorage.symbolic import evaluated


class Network:
    """Made by `Runtime.load`. Any number of threads may run it; `concurrency` of them at once."""

    def __init__(self, executor: Executor, unload: Callable[[Network], None]) -> None:
        self._executor, self._signature = executor, executor.compiled.signature
        self._unload = unload
        self._latest: dict[str, Tensor] = {}
        """Each input as it was last accepted. Another array like it needs no check."""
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
    def backends(self) -> tuple[str, ...]:
        """The ids of the backends that it uses."""
        return tuple(self._executor.backends)

    @property
    def protected(self) -> bool:
        return self._executor.protected

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run once. Each output is a fresh array, the caller's to keep."""
        return self._run(inputs, None)

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Queue a run, or wait for room to. Leave the inputs alone until the future is done."""
        given = dict(inputs) if isinstance(inputs, Mapping) else inputs
        return self._executor.queue.submit(self.run, given)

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
        self._executor.loaded()
        connector = Connector(self._executor, checked_copy(copy))
        binding = connector.connect(self, inputs, {} if outputs is None else outputs)
        self._bindings[binding] = None
        return binding

    def profile(self, inputs: Mapping[str, Any]) -> Profile:
        """Run twice, and time each fused step of the second run."""
        self.run(inputs)
        profiler = Profiler()
        self._run(inputs, profiler)
        return Profile(tuple(profiler.steps))

    def report(self) -> Report:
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

    def _run(self, inputs: Mapping[str, Any], profiler: Profiler | None) -> dict[str, Array]:
        executor, signature = self._executor, self._signature
        executor.loaded()
        if executor.protected:
            raise ProtectedError(
                f"Network {self.name!r} is protected, so no result can come back as an array. "
                "Use bind(), and pass the outputs on with export_fd()."
            )
        inputs = signature.completed(signature.spread(inputs))
        sized: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        handles = []
        try:
            for name in signature.inputs:
                value, tensor = inputs[name], self._latest.get(name)
                if tensor is None or not _is_like(value, tensor):
                    if isinstance(value, TensorHandle):
                        handles.append(value)
                    tensor, value = self._input(name, value)
                    self._latest[name] = tensor
                sized[name], values[name] = tensor, value
            arguments = RunState(sized, values), executor.unbound, profiler
            last = (
                guarded(handles, executor.run, *arguments) if handles else executor.run(*arguments)
            )
        except MemoryError as error:
            if isinstance(error, MoorageError):
                raise
            raise OutOfMemoryError(
                f"The host has no room for the arrays of a run of {self.name!r}. {error}".rstrip()
            ) from None
        results = {name: values[last.origin(name)] for name in signature.outputs}
        for output in signature.labelled:
            results[output.name] = with_labels(output, results[output.name])
        return results

    def _input(self, name: str, given: Any) -> tuple[Tensor, Value]:
        if isinstance(given, TensorHandle):
            check_protection(self._executor, name, given, output=False)
            tensor = self._signature.sized(name, given)
            return tensor, given._held("run with").span(0, tensor.nbytes)
        array = self._signature.array(name, given)
        tensor = self._signature.sized(name, array)
        return tensor, array if array.dtype.isnative else array.astype(tensor.dtype)

    def _memory(self, memory: NetworkMemory) -> Iterator[tuple[str, BackendMemory]]:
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
            )
            yield backend, held


def _is_like(value: object, tensor: Tensor) -> bool:
    return type(value) is np.ndarray and value.shape == tensor.shape and value.dtype == tensor.dtype
