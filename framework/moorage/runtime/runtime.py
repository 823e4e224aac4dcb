"""The object that users start from."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from numpy.typing import DTypeLike

from moorage._fork import watch_forks
from moorage.errors import InputError, StateError, unknown
from moorage.graph.values import Subgraph, Tensor
from moorage.memory import Allocator, TensorHandle
from moorage.memory._ledger import refuse_inside_allocator
from moorage.planning import Strategy
from moorage.plugins._registry import PluginInfo, Registry
from moorage.runtime import changes, loading, tensors
from moorage.runtime.choices import candidates, household_for, mapping_of, matches
from moorage.runtime.engine import Engine
from moorage.runtime.hosting import hosting
from moorage.runtime.network import Network, checked_copy
from moorage.runtime.placement import Placer
from moorage.runtime.queue import on_worker
from moorage.runtime.report import PlacedNode
from moorage.runtime.routes import Arrangement
from moorage.runtime.signature import Shapes, Signature, fixed, parse_shapes
from moorage.runtime.slots import BackendInfo, Backends, Slot

if TYPE_CHECKING:
    import onnx

    from moorage.graph.frames import Frame

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
Options: TypeAlias = Mapping[str, Mapping[str, Any]]


class _Announced(NamedTuple):
    """What the lifecycle hooks see of a network before it is loaded."""

    name: str
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    backends: tuple[str, ...] = ()


class Runtime:
    """Plugins, their backends and allocators, and the networks loaded on them.

    `plugins` allows only these installed plugins. `allocators` and `options` go by backend id.
    Runtimes are independent of each other, and each is safe to share between threads.
    """

    _changer: int | None
    """The thread that is making a change."""

    def __init__(
        self,
        *,
        plugins: Sequence[str] | None = None,
        allocators: Mapping[str, Allocator] | None = None,
        options: Options | None = None,
    ) -> None:
        self._registry = Registry(plugins)
        self._slots: Mapping[str, Slot] = {}
        self._networks: weakref.WeakKeyDictionary[Network, None] = weakref.WeakKeyDictionary()
        self._residents: weakref.WeakSet[changes.Resident] = weakref.WeakSet()
        self._closed = False
        self._after_fork()
        watch_forks(self)
        self._registry.discover()
        self._admit(allocators, options)

    @property
    def plugins(self) -> Mapping[str, PluginInfo]:
        """Every plugin that was found or registered, by name, whatever its state."""
        return self._registry.plugins

    @property
    def backends(self) -> Mapping[str, BackendInfo]:
        """The available backends, by id. Each opens its device when it is first looked at."""
        return Backends(lambda: self._slots, self._slot)

    def describe_backends(self) -> list[BackendInfo]:
        """Every backend, with the reason where it is unavailable."""
        return [slot.info() for slot in self._slots.values()]

    def find(self, **wanted: Any) -> list[BackendInfo]:
        """The available backends with these capabilities, the best first."""
        found = [slot.info() for slot in self._slots.values() if slot.available]
        found.sort(key=lambda info: -info.capabilities.priority)
        return matches(found, wanted)

    def survey(self, model: Model, *, backends: Sequence[str] | None = None) -> list[PlacedNode]:
        """Which backend would take each node, if any, and why each of the others cannot."""
        from moorage.graph.load import load

        graph = load(model)
        slots = candidates(self._open_slots(), self._slot, backends, None)
        return list(Placer(slots, hosting(graph)).surveyed(graph))

    def load(
        self,
        model: Model,
        *,
        backends: Sequence[str] | None = None,
        shapes: Shapes | None = None,
        frames: Mapping[str, Frame] | None = None,
        allocators: Mapping[str, Allocator] | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        planner: str | Strategy = "auto",
        strict: bool = False,
        name: str | None = None,
    ) -> Network:
        """Load a model from a path, from bytes or from a `ModelProto`, and reserve its memory."""
        from moorage.graph.load import load

        self._open_slots()
        ranges = parse_shapes({} if shapes is None else shapes)
        graph = load(model, fixed(ranges))
        if frames := mapping_of("frames", frames):
            from moorage.graph.frames import with_frames

            graph = with_frames(graph, frames)
        default = Path(model).name if isinstance(model, str | os.PathLike) else "model"
        return self._load_graph(
            graph,
            name or default,
            signature=Signature.of(graph, ranges, frames or ()),
            arrangement=Arrangement(planners={"": planner}),
            backends=backends,
            allocators=allocators,
            options=options,
            concurrency=concurrency,
            share_memory_with=share_memory_with,
            strict=strict,
        )

    def set_allocator(self, backend: str, allocator: Allocator | None) -> None:
        """Move a backend and its networks to another allocator; None restores the default.

        If any step fails, nothing has changed. Handles, and networks that were loaded with
        `allocators=`, stay where they are.
        """
        with self._changing("swap an allocator"):
            slot = self._slot(backend).require()
            engines = [network._engine for network in self._loaded()]
            changes.swap(slot, slot.supply_of(allocator), engines, list(self._residents))

    def allocate_tensor(self, backend: str, shape: Sequence[int], dtype: DTypeLike) -> TensorHandle:
        """A tensor from the backend's allocator. It holds junk until it is written."""
        return tensors.allocate(self._slot(backend).require().supply, shape, dtype)

    def import_tensor(
        self,
        backend: str,
        source: Any,
        *,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        copy: bool | None = False,
    ) -> TensorHandle:
        """A tensor over a `Block`, an array, a buffer or a DLPack object, which it keeps alive.

        With `copy=None`, memory that the backend cannot use in place is copied in each run.
        `copy=True` copies it once, now, into the backend's allocator.
        """
        slot = self._slot(backend).require()
        handle = tensors.adopt(slot, source, shape, dtype, checked_copy(copy), "The tensor")
        if not copy:
            return handle
        with handle:
            return tensors.snapshot(slot.supply, handle)

    def tensor_requirements(
        self, backend: str, shape: Sequence[int], dtype: DTypeLike
    ) -> tensors.Requirements:
        """The padded `size` and the `alignment` that suit such a tensor on this backend."""
        supply = self._slot(backend).require().supply
        size = tensors.tensor_type(shape, dtype)[2]
        return tensors.Requirements(supply.padded(size), supply.alignment)

    def register(
        self,
        plugin: object,
        name: str | None = None,
        *,
        allocators: Mapping[str, Allocator] | None = None,
        options: Options | None = None,
    ) -> str:
        """Add a module or an object with hooks, and return its name."""
        with self._changing("register a plugin"), ExitStack() as undo:
            name = self._registry.register(plugin, name)
            undo.callback(self._registry.deregister, name)
            self._admit(allocators, options)
            undo.pop_all()
            return name

    def discover(self) -> list[str]:
        """Load installed plugins that are not loaded, and return their names.

        Those that were uninstalled leave, unless a network still uses them.
        """
        with self._changing("discover plugins"):
            for name in self._registry.uninstalled():
                if not self._users(name):
                    self._remove(name)
            names = self._registry.discover()
            self._admit(None, None)
            return names

    def deregister(self, name: str, *, force: bool = False) -> None:
        """Remove a plugin and all that it brought. `force` first unloads the networks on it."""
        with self._changing("deregister a plugin"):
            if name not in self.plugins:
                raise unknown("plugin", name, self.plugins)
            users = self._users(name)
            if users and not force:
                raise StateError(
                    f"Plugin {name!r} is in use by {', '.join(repr(n.name) for n in users)}. "
                    "Unload them first, or pass force=True."
                )
            for network in users:  # so that a refusal comes before the first unload
                changes.synchronise(network._engine)
            for network in users:
                self._unload_now(network)
            self._remove(name)

    def close(self) -> None:
        """Unload every network and close every backend. Handles last until they are released."""
        if self._closed:
            return
        with self._changing("close the runtime", when_closed=True), ExitStack() as rest:
            rest.callback(self._close_if_empty)
            for network in self._loaded():
                rest.callback(self._unload_now, network)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"backends {list(self._slots)}, {len(self._loaded())} networks"
        return f"<Runtime, {'closed' if self._closed else state}>"

    def _load_graph(
        self,
        graph: Subgraph,
        name: str,
        *,
        arrangement: Arrangement,
        signature: Signature | None = None,
        backends: Sequence[str] | None = None,
        allocators: Mapping[str, Allocator] | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        strict: bool = False,
    ) -> Network:
        signature = signature or Signature.of(graph, {}, ())
        planners = {pool: self._planner(choice) for pool, choice in arrangement.planners.items()}
        with self._changing("load a network"):
            host = None if share_memory_with is None else self._engine_of(share_memory_with)
            household = household_for(self._slot, host, allocators, concurrency)
            slots = candidates(self._slots, self._slot, backends, household.own)
            given = {self._slot(k).id: v for k, v in mapping_of("options", options).items()}
            settings = {k: s.load_options(given.get(k, {})) for k, s in self._slots.items()}
            arrangement = replace(arrangement, planners=planners)
            request = loading.Request(
                name, signature, slots, settings, household, arrangement, strict
            )
            self._registry.notify(
                "before_load", _Announced(name, signature.inputs, signature.outputs)
            )
            network = loading.load(graph, request, self._unload)
            self._networks[network] = None
            with ExitStack() as undo:
                undo.callback(self._take_out, network)
                self._registry.notify("after_load", network)
                undo.pop_all()
            return network

    def _named_allocator(self, name: str) -> Allocator:
        """A new allocator of a kind that a plugin offers."""
        for plugin in self.plugins.values():
            if name in plugin.allocators:
                for backend in plugin.backends:
                    self._slot(backend).info()  # opens it, as its allocators may need its device
                return self._registry.allocators()[name]()
        raise unknown("allocator", name, self._registry.allocators())

    def _planner(self, choice: str | Strategy) -> Strategy:
        if callable(choice):
            return choice
        planners = self._registry.planners()
        if not isinstance(choice, str) or choice not in planners:
            raise unknown("planner", choice, planners)
        return planners[choice]

    def _engine_of(self, network: Network) -> Engine:
        if not isinstance(network, Network):
            raise InputError(f"`share_memory_with` takes a network, not {network!r:.60}.")
        network._engine.loaded()
        if network not in self._networks:
            raise InputError(f"Network {network.name!r} belongs to another runtime.")
        return network._engine

    def _admit(self, allocators: Mapping[str, Allocator] | None, options: Options | None) -> None:
        """Give a slot to each backend that has none yet, or to none of them."""
        new = {k: backend for k, backend in self._registry.backends.items() if k not in self._slots}
        allocators, options = mapping_of("allocators", allocators), mapping_of("options", options)
        for backend in (*allocators, *options):
            if backend not in new:
                raise unknown("backend", backend, new)
        slots = {k: Slot(backend, self._registry, options.get(k, {})) for k, backend in new.items()}
        with ExitStack() as undo:
            for backend, allocator in allocators.items():
                undo.callback(slots[backend].close)
                slots[backend].supply = slots[backend].require().supply_of(allocator)
            undo.pop_all()
        self._slots = {k: slots.get(k) or self._slots[k] for k in self._registry.backends}

    def _remove(self, plugin: str) -> None:
        leaving = [slot for slot in self._slots.values() if slot.plugin == plugin]
        self._slots = {k: slot for k, slot in self._slots.items() if slot not in leaving}
        for slot in leaving:
            slot.close()
        self._registry.deregister(plugin)

    def _close_if_empty(self) -> None:
        if not self._loaded():  # else a device refused an unload, and close can be tried again
            self._closed = True
            for plugin in self.plugins:
                self._remove(plugin)

    def _unload(self, network: Network) -> None:
        with self._changing("unload a network", when_closed=True):
            if network in self._networks:
                self._unload_now(network)

    def _unload_now(self, network: Network) -> None:
        with ExitStack() as undo:
            undo.callback(network._queue.reopen)
            network._queue.close()
            self._registry.notify("before_unload", network)
            try:
                self._take_out(network)
            finally:
                if network._engine.footing is None:
                    undo.pop_all()

    def _take_out(self, network: Network) -> None:
        try:
            changes.move_out(network._engine)
        finally:
            if network._engine.footing is None:  # even if an allocator failed to free
                del self._networks[network]
                self._registry.notify("after_unload", network)

    def _loaded(self) -> list[Network]:
        return list(filter(None, (network() for network in self._networks.keyrefs())))

    def _users(self, plugin: str) -> list[Network]:
        backends = set(self.plugins[plugin].backends)
        return [network for network in self._loaded() if backends.intersection(network.backends)]

    def _open_slots(self) -> Mapping[str, Slot]:
        if self._closed:
            raise StateError("This runtime is closed. Make a new one.")
        return self._slots

    def _slot(self, backend: str) -> Slot:
        slots = self._open_slots()
        if isinstance(backend, str) and backend in slots:
            return slots[backend]
        absent = (info for info in self.plugins.values() if info.state != "loaded")
        hints = (f" Plugin {info.name!r} is {info.state}: {info.reason}" for info in absent)
        raise InputError(f"{unknown('backend', backend, slots)}{''.join(hints)}")

    @contextmanager
    def _changing(self, action: str, *, when_closed: bool = False) -> Iterator[None]:
        """One change at a time, and none from a thread that a change might be waiting for."""
        refuse_inside_allocator(action)
        if on_worker() or self._changer == threading.get_ident():
            raise StateError(f"Cannot {action} from a callback or a hook. Use another thread.")
        for network in self._loaded():
            network._engine.household.workspaces.refuse_reentry()
        with self._lock:
            try:
                self._changer = threading.get_ident()
                if not when_closed:
                    self._open_slots()
                changes.sweep(network._engine for network in self._loaded())
                yield
            finally:
                self._changer = None

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._changer = None
