"""Writing a compiled file: its builds, their weights, and the model that they came from."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from moorage._files import atomic_write
from moorage._progress import progress, warn
from moorage.compilation.compiled import CompiledNetwork, WeightLayout
from moorage.errors import InputError, PluginError, RecompileWarning, UnsupportedError
from moorage.formats.load import Model, opened
from moorage.formats.sources import SideFiles
from moorage.graph.values import Tensor
from moorage.memory._handle import bytes_of
from moorage.plugins import Constant, Machine
from moorage.plugins._distributions import distributions
from moorage.runtime.backends import Allocators, Backends
from moorage.runtime.builds import Build, wanted_machines
from moorage.runtime.lifecycle import check_fallbacks
from moorage.runtime.memory import memory_kinds, packed
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.recipe import Recipe
from moorage.storage.archive import Writer
from moorage.storage.editions import edition
from moorage.storage.encoding import NotPlainError, encode


def write(
    model: Model,
    path: str | os.PathLike[str],
    recipe: Recipe,
    backends: Backends,
    *,
    allocators: Allocators | None,
    strict: bool,
    defaults: Mapping[str, Any],
) -> None:
    """`defaults` are arguments for `load_compiled`, which its caller may override."""
    files = _opened(model, path)
    recipe, wanted = wanted_machines(recipe, backends)
    with atomic_write(path) as file:
        contents = _Contents(Writer(file), backends)
        for done, machines in enumerate(wanted, 1):
            if not contents.has(machines):
                build = Build(files, recipe, backends, machines, allocators)
                request = replace(build.request, strict=strict)
                check_fallbacks(request, build.compilation.network, build.backends)
                contents.add(build, machines)
            progress("Compiling builds", done, len(wanted))
        if contents.needs_compilers:
            message = (
                f"Runs of {os.fspath(path)!r} will need the compilers: {contents.needs_compilers}."
            )
            if strict:
                raise UnsupportedError(f"{message} strict=True forbids that.")
            warn(message, RecompileWarning)
        contents.finish(files, recipe, defaults)


def _why_compilers_needed(network: CompiledNetwork) -> str | None:
    variants = [*network.variants, *network.spares]
    reached = {variant.form[0] for variant in variants if isinstance(variant.form, tuple)}
    for stage in (network.start, *(each.following for each in variants if each.following)):
        if stage.position not in reached:
            if stage.valued:
                return f"its shapes depend on the value of {', '.join(map(repr, stage.valued))}"
            return "no shape of its tensors could be foreseen. Give `shapes` or `dims`"
    return None


def _opened(model: Model, path: str | os.PathLike[str]) -> SideFiles:
    """The files stay open, so that what is compiled and what is kept are the same bytes."""
    if isinstance(model, onnx.ModelProto):
        try:
            model = model.SerializeToString()
        except Exception:
            raise InputError("A model of over 2 GiB must be saved, and given as a path.") from None
    files = opened(model)
    if isinstance(model, str | os.PathLike) and os.path.realpath(model) == os.path.realpath(path):
        raise InputError(f"{os.fspath(path)!r} is the model itself. Compile it to another file.")
    return files


class _Contents:
    """What has been written so far, as the index will list it."""

    def __init__(self, writer: Writer, backends: Backends) -> None:
        self._writer, self._backends = writer, backends
        self._builds: list[dict[str, Any]] = []
        self.needs_compilers: str | None = None
        """Why some runs are sure to find no variant."""
        self._options: dict[str, Mapping[str, Any]] = {}
        self._packed: dict[str, tuple[list[Constant], list[int]]] = {}
        """By backend, the latest constants and their sections. The next build's may be alike."""

    def has(self, machines: Mapping[str, Machine]) -> bool:
        """Whether a build differs from this one only in backends that took no node."""
        stored = (build["machines"].items() for build in self._builds)
        return any(all(machines.get(k, {}) == machine for k, machine in each) for each in stored)

    def add(self, build: Build, machines: Mapping[str, Machine]) -> None:
        memory = build.memory()
        network = build.network(memory)
        self.needs_compilers = self.needs_compilers or _why_compilers_needed(network)
        self._builds.append(
            {
                "edition": edition(type(self._backends[k].backend) for k in build.backends),
                "machines": {k: machines.get(k, {}) for k in build.backends},
                "memory": memory_kinds(memory),
                "network": self._network(network),
                "weights": {
                    k: self._weights(each, network.weights[k], build.compilation.constants[k])
                    for k, each in build.backends.items()
                },
            }
        )
        for k, options in build.options.items():
            declared = self._backends[k].backend.options
            self._options[k] = {name: options[name] for name in options if declared[name].per_load}

    def finish(self, files: SideFiles, recipe: Recipe, defaults: Mapping[str, Any]) -> None:
        self._writer.finish(
            {
                "release": next((d.version for d in distributions() if d.name == "moorage"), None),
                "model": {place: self._writer.copy(each) for place, each in files.sources.items()},
                "arguments": replace(recipe, options=self._options).to_json(),
                "defaults": defaults,
                "builds": self._builds,
            }
        )

    def _network(self, network: CompiledNetwork) -> int:
        try:
            table = encode(network, self._writer.add)
        except NotPlainError as error:
            raise PluginError(
                f"A program of backend {' or '.join(map(repr, network.weights))} cannot be stored, "
                f"as it holds {error}. A storable backend's programs must be plain data."
            ) from None
        return self._writer.add(json.dumps(table, separators=(",", ":")).encode())

    def _weights(
        self,
        backend: OpenBackend,
        layout: WeightLayout,
        constants: Sequence[tuple[Constant, Tensor]],
    ) -> list[int]:
        """A section for each block, with the bytes that its memory will have."""
        declared = [constant for constant, _ in constants]
        if backend.id in self._packed and self._packed[backend.id][0] == declared:
            return self._packed[backend.id][1]
        sections = []
        for number, size in enumerate(layout.blocks):
            block = np.zeros(size, np.uint8)
            for done, (constant, source) in enumerate(constants, 1):
                home, offset, length = layout.places[constant.name]
                if home == number:
                    block[offset : offset + length] = bytes_of(packed(backend, constant, source))
                    progress(f"Packing weights for {backend.id}", done, len(constants))
            sections.append(self._writer.add(block))
        self._packed[backend.id] = declared, sections
        return sections
