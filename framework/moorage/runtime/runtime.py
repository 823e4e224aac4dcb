"""The object that users start from."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from numpy.typing import DTypeLike

from moorage._arguments import checked_concurrency, checked_copy, checked_flag
from moorage._interrupts import uninterrupted
from moorage.compilation.compiled import PlacedNode
from moorage.compilation.signature import Dims, Shapes
from moorage.errors import InputError, UnsupportedError
from moorage.memory import Allocator, TensorHandle, _tensors
from moorage.plugins._registry import PluginInfo
from moorage.runtime.backends import Allocators, Backends, Options, matches
from moorage.runtime.compilers import compilers
from moorage.runtime.lifecycle import Networks
from moorage.runtime.network import Network
from moorage.runtime.open_backend import AvailableBackends, BackendInfo
from moorage.runtime.recipe import Recipe

if TYPE_CHECKING:
    import onnx

    from moorage.compilation.templates import Note, Template
    from moorage.formats.composites import Extensions
    from moorage.formats.foreign import Formats
    from moorage.graph.frames import Frame
    from moorage.planning import Strategy
    from moorage.runtime.family import Family

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_READING = "Only a compiled file loads without reading a model"


class Runtime:
    """Plugins, their backends and allocators, and the networks loaded on them.

    `plugins` allows only these installed plugins, and `blocked_plugins` all but these.
    `allocators` and `options` go by backend id. An allocator may be given by its name.
    Runtimes are independent of each other, and each is safe to share between threads.
    """

    @uninterrupted
    def __init__(
        self,
        *,
        plugins: Sequence[str] | None = None,
        blocked_plugins: Sequence[str] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
    ) -> None:
        self._backends = Backends(plugins, blocked_plugins, allocators, options)
        self._networks = Networks(self._backends)

    @property
    def plugins(self) -> Mapping[str, PluginInfo]:
        """Every plugin that was found or registered, by name, whatever its state."""
        return self._backends.registry.plugins

    @property
    def backends(self) -> Mapping[str, BackendInfo]:
        """The available backends, by id. Each opens its device when it is first looked at."""
        return AvailableBackends(lambda: self._backends.by_id, self._backends.__getitem__)

    def describe_backends(self) -> list[BackendInfo]:
        """Every backend, with the reason where it is unavailable."""
        return [opened.info() for opened in self._backends.by_id.values()]

    def find(self, **wanted: Any) -> list[BackendInfo]:
        """The available backends with these capabilities, the best first."""
        found = [opened.info() for opened in self._backends.by_id.values() if opened.available]
        found.sort(key=lambda info: -info.capabilities.priority)
        return matches(found, wanted)

    def survey(self, model: Model, *, backends: Sequence[str] | None = None) -> list[PlacedNode]:
        """Which backend would take each node, if any, and why each of the others cannot."""
        with compilers(_READING):
            from moorage.runtime import reading

        return reading.survey(model, self._backends, backends)

    def load(
        self,
        model: Model,
        *,
        backends: Sequence[str] | None = None,
        shapes: Shapes | None = None,
        dims: Dims | None = None,
        frames: Mapping[str, Frame] | None = None,
        state: Mapping[str, str] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        planner: str | Strategy = "auto",
        strict: bool = False,
        name: str | None = None,
        overridable: bool | Sequence[str] = False,
    ) -> Network:
        """Load a model from a path, from bytes or from a `ModelProto`, and reserve its memory.

        `shapes` gives sizes or ranges for the axes of some inputs. `dims` gives them by the names
        that the file has for its open sizes, for all inputs. If that bounds every size, the load
        compiles and reserves all that a run can need.

        `state` maps outputs to the inputs that they become in the next run, and a `*` stands for
        the same text on both sides. Such a network runs through `Network.state`.

        An input that has a default value is a constant, unless `overridable` names it or is True.
        """
        with compilers(_READING):
            from moorage.runtime import reading

        recipe = Recipe(
            backends=backends,
            shapes=shapes,
            dims=dims,
            frames=frames,
            state=state,
            options=options,
            planner=planner,
            overridable=overridable,
        )
        graph, request = reading.read(
            model,
            recipe,
            self._backends,
            name=_name_of(model, name),
            allocators=allocators,
            concurrency=concurrency,
            share_memory_with=share_memory_with,
            strict=checked_flag("strict", strict),
        )
        return self._networks.load(graph, request)

    def make_allocator(self, name: str) -> Allocator:
        """A new allocator, named as on the command line: "host+limit:64MiB+track"."""
        return self._backends.allocator(name)

    def compile(
        self,
        model: Model,
        path: str | os.PathLike[str],
        *,
        backends: Sequence[str] | None = None,
        shapes: Shapes | None = None,
        dims: Dims | None = None,
        frames: Mapping[str, Frame] | None = None,
        allocators: Allocators | None = None,
        options: Options | None = None,
        concurrency: int | None = None,
        planner: str | Strategy = "auto",
        strict: bool = False,
        name: str | None = None,
        overridable: bool | Sequence[str] = False,
        state: Mapping[str, str] | None = None,
    ) -> None:
        """Write what `load` would make of a model to one file, for `load_compiled`.

        `options` may also say what to compile for, as in `{"cpu": {"target": ["avx2", "neon"]}}`.
        The file then has a build for each. `name` and `concurrency` become its defaults, and
        `allocators` only tell which kinds of memory to plan for.
        """
        with compilers("A model cannot be compiled here"):
            from moorage.runtime import storing

        recipe = Recipe(
            backends=backends,
            shapes=shapes,
            dims=dims,
            frames=frames,
            options=options,
            planner=planner,
            overridable=overridable,
            state=state,
        )
        defaults = {"name": _checked_name(name), "concurrency": checked_concurrency(concurrency)}
        storing.write(
            model,
            _path_of(path),
            recipe,
            self._backends,
            allocators=allocators,
            strict=checked_flag("strict", strict),
            defaults={key: value for key, value in defaults.items() if value},
        )

    def load_compiled(
        self,
        path: str | os.PathLike[str],
        *,
        allocators: Allocators | None = None,
        concurrency: int | None = None,
        share_memory_with: Network | None = None,
        strict: bool = False,
        name: str | None = None,
    ) -> Network:
        """Load what `compile` wrote. It holds machine code: trust it as you would a program.

        If no build in it suits this machine and this release, its model is compiled again, with a
        `RecompileWarning`. `strict` makes that an error.
        """
        from moorage.runtime import stored

        return stored.load(
            _path_of(path),
            self._backends,
            self._networks,
            name=_checked_name(name),
            allocators=allocators,
            concurrency=concurrency,
            share_memory_with=share_memory_with,
            strict=checked_flag("strict", strict),
        )

    def set_allocator(self, backend: str, allocator: Allocator | str | None) -> None:
        """Move a backend and its networks to another allocator; None restores the default.

        If any step fails, nothing has changed. Handles, and networks that were loaded with
        `allocators=`, stay where they are.
        """
        self._networks.swap(backend, allocator)

    @uninterrupted
    def allocate_tensor(self, backend: str, shape: Sequence[int], dtype: DTypeLike) -> TensorHandle:
        """A tensor from the backend's allocator. It holds junk until it is written."""
        return _tensors.allocate(self._backends[backend].supply, shape, dtype)

    @uninterrupted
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
        opened = self._backends[backend].require()
        handle = _tensors.adopt(
            opened.importer, source, shape, dtype, checked_copy(copy), "The tensor"
        )
        if not copy:
            return handle
        with handle:
            return _tensors.snapshot(opened.supply, handle)

    def tensor_requirements(
        self, backend: str, shape: Sequence[int], dtype: DTypeLike
    ) -> _tensors.Requirements:
        """The padded `size` and the `alignment` that suit such a tensor on this backend."""
        supply = self._backends[backend].supply
        size = _tensors.tensor_type(shape, dtype)[2]
        return _tensors.Requirements(supply.padded(size), supply.alignment)

    @uninterrupted
    def register(
        self,
        plugin: object,
        name: str | None = None,
        *,
        allocators: Allocators | None = None,
        options: Options | None = None,
    ) -> str:
        """Add a module or an object with hooks, and return its name."""
        with self._networks.changing("register a plugin"):
            return self._backends.add(plugin, name, allocators, options)

    @uninterrupted
    def discover(self, names: Sequence[str] | None = None) -> list[str]:
        """Load installed plugins that are not loaded, and return their names.

        Those that were uninstalled leave, unless a network still uses them. With `names`, no
        other plugin comes or goes.
        """
        with self._networks.changing("discover plugins"):
            only = self._backends.registry.chosen(names)
            for name in self._backends.registry.uninstalled():
                if (only is None or name in only) and not self._networks.users(name):
                    self._networks.remove(name)
            return self._backends.discover(only)

    def deregister(self, name: str, *, force: bool = False) -> None:
        """Remove a plugin and all that it brought. `force` first unloads the networks on it."""
        self._networks.deregister(name, force=checked_flag("force", force))

    def close(self) -> None:
        """Unload every network and close every backend. Handles last until they are released."""
        if not self._backends.closed:
            self._networks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A runtime cannot be pickled or copied. Make one in each process.")

    def __repr__(self) -> str:
        state = f"backends {list(self._backends.by_id)}, {len(self._networks.loaded)} networks"
        return f"<Runtime, {'closed' if self._backends.closed else state}>"

    def _extensions(self, backends: Sequence[str] | None) -> Extensions:
        from moorage.runtime import reading

        return reading.extensions(self._backends, backends)

    def _family(
        self,
        template: Template[Note],
        backends: Sequence[str] | None,
        planners: Mapping[str, str | Strategy],
        options: Options | None,
    ) -> Family[Note]:
        """Load a model whose graph depends on its inputs' shapes."""
        from moorage.runtime.family import Family

        return Family(template, self._backends, self._networks, backends, planners, options)

    def _formats(self) -> Formats:
        from moorage.runtime import reading

        return reading.formats(self._backends)


def _name_of(model: Model, name: object) -> str:
    return _checked_name(name) or (
        Path(os.fsdecode(model)).name if isinstance(model, str | os.PathLike) else "model"
    )


def _checked_name(name: object) -> str | None:
    if not isinstance(name, str | None):
        raise InputError(f"`name` is a string, not {name!r:.60}.")
    return name or None


def _path_of(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"A compiled file is given by its path, not as {path!r:.60}.")
    return Path(os.fsdecode(path))
