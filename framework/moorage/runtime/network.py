"""A loaded model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np

from moorage.errors import ProtectedError, UnsupportedError
from moorage.graph.values import Array, Tensor
from moorage.memory import TensorHandle
from moorage.runtime.arguments import checked_copy
from moorage.runtime.binding import Binding
from moorage.runtime.engine import Engine
from moorage.runtime.footing import Footing
from moorage.runtime.guard import guarded
from moorage.runtime.profile import Profile, Profiler
from moorage.runtime.queue import RunQueue
from moorage.runtime.report import BackendMemory, PlacedNode, Report
from moorage.runtime.signature import Signature
from moorage.runtime.slots import Slot
from moorage.runtime.transfers import Value
from moorage.runtime.wiring import Wirer, check_protection


@dataclass(frozen=True)
class Placement:
    nodes: tuple[PlacedNode, ...]
    fallbacks: tuple[PlacedNode, ...]
    users: Mapping[str, Sequence[Slot]]
    """The backends that touch each input and output."""


class Network:
    """Made by `Runtime.load`. Any number of threads may run it; `concurrency` of them at once."""

    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        placement: Placement,
        unload: Callable[[Network], None],
    ) -> None:
        self._engine, self._signature, self._placement = engine, signature, placement
        self._unload = unload
        self._latest: dict[str, Tensor] = {}
        """Each input as it was last accepted. Another array like it needs no check."""
        self._queue = RunQueue(engine.name, len(engine.household.workspaces.all))
        self._bindings: weakref.WeakKeyDictionary[Binding, None] = weakref.WeakKeyDictionary()

    @property
    def name(self) -> str:
        return self._engine.name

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
        return tuple(self._engine.slots)

    @property
    def protected(self) -> bool:
        return self._engine.protected

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run once. Each output is a fresh array, the caller's to keep."""
        return self._run(inputs, None)

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Queue a run, or wait for room to. Leave the inputs alone until the future is done."""
        given = dict(inputs) if isinstance(inputs, Mapping) else inputs
        return self._queue.submit(self.run, given)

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
        self._engine.loaded()
        wirer = Wirer(self._engine, self._signature, self._placement.users, checked_copy(copy))
        binding = Binding(self, wirer.wire(inputs, {} if outputs is None else outputs))
        self._bindings[binding] = None
        return binding

    def profile(self, inputs: Mapping[str, Any]) -> Profile:
        """Run twice, and time each fused step of the second run."""
        self.run(inputs)
        profiler = Profiler()
        self._run(inputs, profiler)
        return Profile(tuple(profiler.steps))

    def report(self) -> Report:
        footing = self._engine.loaded()
        stages, unplanned = self._engine.last
        layouts = [footing.layout(stage) for stage in stages]
        crossings = [crossing for layout in layouts for crossing in layout.crossings]
        bindings = filter(None, (binding() for binding in self._bindings.keyrefs()))
        crossings += dict.fromkeys(copy for binding in bindings for copy in binding._wiring.copies)
        return Report(
            self.name,
            self.protected,
            self._placement.nodes,
            self._placement.fallbacks,
            dict(self._memory(footing)),
            tuple(arena for layout in layouts for arena in layout.describe()),
            tuple(crossings),
            tuple(unplanned),
        )

    def release_memory(self) -> None:
        """Give the working memory back, once runs in flight have ended. The next run takes it."""
        self._engine.loaded()
        with self._engine.household.workspaces.exclusively() as workspaces:
            for workspace in workspaces:
                workspace.empty()

    def unload(self) -> None:
        """Wait for submitted runs, and free the network's memory. A second call does nothing."""
        if self._engine.footing is not None:
            self._unload(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.unload()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A network cannot be pickled or copied. Load the model again.")

    def __repr__(self) -> str:
        state = "unloaded" if self._engine.footing is None else f"on {', '.join(self.backends)}"
        return f"<Network {self.name!r}, {list(self.inputs)} to {list(self.outputs)}, {state}>"

    def _run(self, inputs: Mapping[str, Any], profiler: Profiler | None) -> dict[str, Array]:
        engine, signature = self._engine, self._signature
        engine.loaded()
        if engine.protected:
            raise ProtectedError(
                f"Network {self.name!r} is protected, so no result can come back as an array. "
                "Use bind(), and pass the outputs on with export_fd()."
            )
        signature.check_names(inputs)
        sized: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        handles = []
        for name in signature.inputs:
            value, tensor = inputs[name], self._latest.get(name)
            if tensor is None or not _is_like(value, tensor):
                if isinstance(value, TensorHandle):
                    handles.append(value)
                tensor, value = self._input(name, value)
                self._latest[name] = tensor
            sized[name], values[name] = tensor, value
        if handles:
            return guarded(handles, self._compute, sized, values, profiler)
        return self._compute(sized, values, profiler)

    def _compute(
        self, sized: Mapping[str, Tensor], values: dict[str, Any], profiler: Profiler | None
    ) -> dict[str, Array]:
        engine = self._engine
        stage = engine.run(engine.first(sized, values), values, engine.plain, profiler)
        return {name: values[stage.origin(name)] for name in self._signature.outputs}

    def _input(self, name: str, given: Any) -> tuple[Tensor, Value]:
        if isinstance(given, TensorHandle):
            check_protection(self._engine, name, given, output=False)
            tensor = self._signature.sized(name, given)
            return tensor, given._held("run with").span(0, tensor.nbytes)
        array = self._signature.array(name, given)
        tensor = self._signature.sized(name, array)
        return tensor, array if array.dtype.isnative else array.astype(tensor.dtype)

    def _memory(self, footing: Footing) -> Iterator[tuple[str, BackendMemory]]:
        workspaces = self._engine.household.workspaces.all
        arenas = [item for workspace in workspaces for item in list(workspace.arenas.items())]
        for backend, supply in footing.supplies.items():
            memory = BackendMemory(
                supply.ledger.name,
                supply.source.name,
                sum(lease.region.block.size for lease in footing.weights[backend].leases),
                sum(lease.region.block.size for key, lease in arenas if key.backend == backend),
                self._engine.slots[backend].capabilities.managed_memory,
            )
            yield backend, memory


def _is_like(value: object, tensor: Tensor) -> bool:
    return type(value) is np.ndarray and value.shape == tensor.shape and value.dtype == tensor.dtype
