"""The object that users start from."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from numpy.typing import DTypeLike

from moorage.errors import InputError, UnsupportedError
from moorage.memory import Allocator, TensorHandle
from moorage.planning import Strategy
from moorage.plugins._registry import PluginInfo
from moorage.runtime import tensors
from moorage.runtime.arguments import checked_copy, checked_flag, mapping_of
from moorage.runtime.choices import candidates, matches
from moorage.runtime.fleet import Fleet
from moorage.runtime.hosting import hosting
from moorage.runtime.network import Network
from moorage.runtime.placement import Placer
from moorage.runtime.report import PlacedNode
from moorage.runtime.roster import Allocators, Options, Roster
from moorage.runtime.routes import Arrangement
from moorage.runtime.signature import Shapes, Signature, fixed, parse_shapes
from moorage.runtime.slots import BackendInfo, Backends, Slot

if TYPE_CHECKING:
    import onnx

    from moorage.graph.frames import Frame

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


class Runtime:
    """Plugins, their backends and allocators, and the networks loaded on them.

    `plugins` allows only these installed plugins. `allocators` and `options` go by backend id.
    Runtimes are independent of each other, and each is safe to share between threads.
    """

    def __init__(
        self,
        *,
        plugins: Sequence[str] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
    ) -> None:
        self._roster = Roster(plugins, allocators, options)
        self._fleet = Fleet(self._roster)

    @property
    def plugins(self) -> Mapping[str, PluginInfo]:
        """Every plugin that was found or registered, by name, whatever its state."""
        return self._roster.registry.plugins

    @property
    def backends(self) -> Mapping[str, BackendInfo]:
        """The available backends, by id. Each opens its device when it is first looked at."""
        return Backends(lambda: self._roster.slots, self._slot)

    def describe_backends(self) -> list[BackendInfo]:
        """Every backend, with the reason where it is unavailable."""
        return [slot.info() for slot in self._roster.slots.values()]

    def find(self, **wanted: Any) -> list[BackendInfo]:
        """The available backends with these capabilities, the best first."""
        found = [slot.info() for slot in self._roster.slots.values() if slot.available]
        found.sort(key=lambda info: -info.capabilities.priority)
        return matches(found, wanted)

    def survey(self, model: Model, *, backends: Sequence[str] | None = None) -> list[PlacedNode]:
        """Which backend would take each node, if any, and why each of the others cannot."""
        from moorage.graph.load import load

        graph = load(model)
        slots = candidates(self._roster, backends)
        return list(Placer(slots, hosting(graph)).surveyed(graph))

    def load(
        self,
        model: Model,
        *,
        backends: Sequence[str] | None = None,
        shapes: Shapes | None = None,
        frames: Mapping[str, Frame] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        planner: str | Strategy = "auto",
        strict: bool = False,
        name: str | None = None,
    ) -> Network:
        """Load a model from a path, from bytes or from a `ModelProto`, and reserve its memory."""
        from moorage.graph.load import load

        self._roster.open_slots()
        ranges = parse_shapes({} if shapes is None else shapes)
        graph = load(model, fixed(ranges))
        if frames := mapping_of("frames", frames):
            from moorage.graph.frames import with_frames

            graph = with_frames(graph, frames)
        return self._fleet.load(
            graph,
            _name_of(model, name),
            signature=Signature.of(graph, ranges, frames or ()),
            arrangement=Arrangement(planners={"": planner}),
            backends=backends,
            allocators=allocators,
            options=options,
            concurrency=concurrency,
            share_memory_with=share_memory_with,
            strict=checked_flag("strict", strict),
        )

    def set_allocator(self, backend: str, allocator: Allocator | None) -> None:
        """Move a backend and its networks to another allocator; None restores the default.

        If any step fails, nothing has changed. Handles, and networks that were loaded with
        `allocators=`, stay where they are.
        """
        self._fleet.swap(backend, allocator)

    def allocate_tensor(self, backend: str, shape: Sequence[int], dtype: DTypeLike) -> TensorHandle:
        """A tensor from the backend's allocator. It holds junk until it is written."""
        return tensors.allocate(self._slot(backend).supply, shape, dtype)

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
        supply = self._slot(backend).supply
        size = tensors.tensor_type(shape, dtype)[2]
        return tensors.Requirements(supply.padded(size), supply.alignment)

    def register(
        self,
        plugin: object,
        name: str | None = None,
        *,
        allocators: Allocators | None = None,
        options: Options | None = None,
    ) -> str:
        """Add a module or an object with hooks, and return its name."""
        with self._fleet.changing("register a plugin"):
            return self._roster.add(plugin, name, allocators, options)

    def discover(self) -> list[str]:
        """Load installed plugins that are not loaded, and return their names.

        Those that were uninstalled leave, unless a network still uses them.
        """
        with self._fleet.changing("discover plugins"):
            for name in self._roster.registry.uninstalled():
                if not self._fleet.users(name):
                    self._roster.remove(name)
            return self._roster.discover()

    def deregister(self, name: str, *, force: bool = False) -> None:
        """Remove a plugin and all that it brought. `force` first unloads the networks on it."""
        self._fleet.deregister(name, force=checked_flag("force", force))

    def close(self) -> None:
        """Unload every network and close every backend. Handles last until they are released."""
        if not self._roster.closed:
            self._fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A runtime cannot be pickled or copied. Make one in each process.")

    def __repr__(self) -> str:
        state = f"backends {list(self._roster.slots)}, {len(self._fleet.networks)} networks"
        return f"<Runtime, {'closed' if self._roster.closed else state}>"

    def _slot(self, backend: str) -> Slot:
        return self._roster.slot(backend)


def _name_of(model: Model, name: object) -> str:
    if not isinstance(name, str | None):
        raise InputError(f"`name` is a string, not {name!r:.60}.")
    return name or (
        Path(os.fsdecode(model)).name if isinstance(model, str | os.PathLike) else "model"
    )
