"""Loading a compiled file: the best build that fits this machine, or else its model again.

Only that last resort may import onnx or anything that compiles.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moorage._lazy import gc_paused
from moorage._progress import kernels_compiled, warn
from moorage.compilation.compiled import CompiledNetwork, Stage, Variant
from moorage.errors import (
    BackendError,
    InputError,
    RecompileWarning,
    StateError,
    UnsupportedError,
)
from moorage.formats.sources import THIS_FILE, SideFiles
from moorage.graph.values import Tensor
from moorage.memory._transfers import direct_bytes
from moorage.runtime.backends import Backends
from moorage.runtime.compilers import compilers
from moorage.runtime.lifecycle import Networks
from moorage.runtime.memory import ArenaSupply, Weights, memory_kinds
from moorage.runtime.network import Network
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.recipe import Recipe
from moorage.runtime.request import LoadRequest
from moorage.storage.archive import Archive
from moorage.storage.editions import edition
from moorage.storage.encoding import decode

if TYPE_CHECKING:
    from moorage.compilation.specialise import Specialiser
    from moorage.runtime.arenas import ArenaGroup


def load(path: Path, backends: Backends, networks: Networks, **arguments: Any) -> Network:
    """`arguments` has the arguments of `load_compiled`, with None for those that were left out."""
    file = CompiledFile(path, backends, strict=arguments["strict"])
    defaults = {"name": path.name, **file.archive.index["defaults"]}
    if arguments["share_memory_with"] is not None:
        defaults.pop("concurrency", None)
    arguments |= {key: value for key, value in defaults.items() if arguments.get(key, 0) is None}
    try:
        build = file.best_build()
    except UnsupportedError as misfit:
        with compilers(why := f"{file.archive.name} must be compiled again: {misfit}"):
            from moorage.runtime import reading

            file.report_recompile(why)
            return networks.load(*reading.read(file.model(), file.recipe(), backends, **arguments))
    return _load_build(build, networks, arguments)


def _load_build(build: StoredBuild, networks: Networks, arguments: Mapping[str, Any]) -> Network:
    file, before = build.file, kernels_compiled()
    planners = {} if (planner := file.planner()) == "auto" else {"": planner}
    request = LoadRequest(signature=build.network.signature, planners=planners, **arguments)
    network = networks.load_from(request, build.origin_for)
    if built := kernels_compiled() - before:  # a driver may refuse a binary of its own
        try:
            file.report_recompile(f"{built} kernels of {file.archive.name} must be compiled again")
        except BaseException:
            network.unload()
            raise
    return network


class CompiledFile:
    """A compiled file, as one runtime sees it."""

    def __init__(self, path: Path, backends: Backends, *, strict: bool) -> None:
        backends.all()
        self.archive, self.backends, self._strict = Archive(path), backends, strict

    def best_build(self) -> StoredBuild:
        """`UnsupportedError` says why none of them fits."""
        ranked, reasons = [], []
        for entry in self.archive.index["builds"]:
            try:
                ranked.append((self._rank(entry), entry))
            except (UnsupportedError, BackendError) as misfit:
                reasons.append(str(misfit).rstrip("."))
        if not ranked:
            raise UnsupportedError("; ".join(dict.fromkeys(reasons)))
        return StoredBuild(self, max(ranked, key=lambda pair: pair[0])[1])

    def report_recompile(self, why: str) -> None:
        """Warn that something must be compiled after all. Under `strict`, raise."""
        advice = "Compile the model anew, to start at once."
        if self._strict:
            raise UnsupportedError(f"{why}, and strict=True forbids that. {advice}")
        warn(f"{why}. {advice}", RecompileWarning)

    def model(self) -> SideFiles:
        def name(place: str) -> str:
            return f"{'The model' if place == THIS_FILE else repr(place)} in {self.archive.name}"

        sections = self.archive.index["model"].items()
        return SideFiles.of({place: self.archive.source(n, name(place)) for place, n in sections})

    def recipe(self) -> Recipe:
        """Without the options that this runtime's backends do not know."""
        recipe, known = Recipe.from_json(self.archive.index["arguments"]), self.backends.all()
        options = {
            k: {name: value for name, value in given.items() if _is_per_load(known[k], name)}
            for k, given in (recipe.options or {}).items()
            if k in known
        }
        wanted = [k for k in recipe.backends or () if k in known] or recipe.backends
        return replace(recipe, backends=wanted, options=options, planner=self.planner())

    def planner(self) -> str:
        name: str = self.archive.index["arguments"]["planner"]
        return name if name == "auto" or name in self.backends.registry.planners() else "auto"

    def _rank(self, entry: Mapping[str, Any]) -> list[tuple[int, ...]]:
        machines, known = entry["machines"], self.backends.all()
        if absent := [k for k in machines if k not in known]:
            raise UnsupportedError(f"this runtime has no backend {absent[0]!r}")
        if entry["edition"] != edition(type(known[k].backend) for k in machines):
            raise UnsupportedError(
                "it was made by another version of Moorage or of a plugin "
                f"(Moorage {self.archive.index['release']})"
            )
        ranks = []
        for k, machine in machines.items():
            with known[k].blamed("judge a compiled file"):
                known[k].backend.expect(machine)
                ranks.append(tuple(known[k].require().backend.fit(machine)))
        return ranks


def _is_per_load(backend: OpenBackend, option: str) -> bool:
    return option in (declared := backend.backend.options) and declared[option].per_load


class StoredBuild:
    """One build of a compiled file, on its way into memory. It is an `Origin`."""

    def __init__(self, file: CompiledFile, entry: Mapping[str, Any]) -> None:
        self.file, self._entry = file, entry
        self._backends = {k: file.backends[k] for k in entry["machines"]}
        with gc_paused():
            table = json.loads(file.archive.read(entry["network"]))
            self.network: CompiledNetwork = decode(table, file.archive.read)

    @property
    def specialiser(self) -> _LateSpecialiser | None:
        """A network that can meet no other shape need not keep its file open."""
        network = self.network
        fixed = network.signature.open_axes() == [] and not network.start.valued
        if fixed and not any(variant.following for variant in network.variants):
            return None
        return _LateSpecialiser(self.file, self._entry, network)

    def origin_for(self, group: ArenaGroup) -> Callable[[], StoredBuild]:
        name = self.file.archive.name
        for k, backend in self._backends.items():
            if self.file.backends[k] is not backend:
                raise StateError(f"Backend {k!r} was replaced while {name} was being loaded.")
            if group.own is not None and k not in group.own:
                raise InputError(f"{name} runs on backend {k!r}, so `allocators` must cover that.")
        return lambda: self

    def reserved(self, memory: Mapping[str, ArenaSupply]) -> CompiledNetwork:
        """Other kinds of memory than it was compiled for call for other copies and plans."""
        network, kinds = self.network, memory_kinds(memory)
        if kinds is not None and kinds == self._entry["memory"]:
            return network
        from moorage.compilation.layout import lay_out

        variants = {variant: lay_out(variant, network, memory) for variant in network.variants}
        spares = {variant: lay_out(variant, network, memory) for variant in network.spares}
        return replace(network, variants=variants, spares=spares)

    def fill(self, weights: Mapping[str, Weights]) -> None:
        """Host memory is read into directly, and a device's a piece at a time."""
        archive, direct = self.file.archive, []
        for k, sections in self._entry["weights"].items():
            for section, lease in zip(sections, weights[k].leases, strict=True):
                if (target := direct_bytes(lease.region)) is not None:
                    direct.append((section, target))
                    continue
                with self._backends[k].blamed("store weights"):
                    for offset, piece in archive.stream(section):
                        lease.region.write(offset, piece)
        archive.read_into(direct)


class _LateSpecialiser:
    """Makes a variant that the file lacks, from the model in it. The weights stay as they are."""

    def __init__(
        self, file: CompiledFile, entry: Mapping[str, Any], network: CompiledNetwork
    ) -> None:
        self._file, self._machines, self._network = file, entry["machines"], network
        self._specialiser: Specialiser | None = None

    def variant(self, stage: Stage, given: Mapping[str, Tensor]) -> Variant:
        if self._specialiser is None:
            shapes = ", ".join(f"{name} {list(each.dims)}" for name, each in given.items())
            why = f"{self._file.archive.name} must be compiled further, for {shapes:.200}"
            with compilers(why):
                self._specialiser = self._rebuild(why)
        return self._specialiser.variant(stage, given)

    def _rebuild(self, why: str) -> Specialiser:
        from moorage.runtime.builds import Build

        file = self._file
        file.report_recompile(why)
        recipe = replace(file.recipe(), backends=list(self._machines))
        compilation = Build(file.model(), recipe, file.backends, self._machines).compilation
        old, new = self._network, compilation.network
        if (new.weights, new.arrangement) != (old.weights, old.arrangement):
            raise UnsupportedError(
                f"{why}, but this runtime's plugins would give it other weights. "
                "Compile the model anew, with ranges that hold these sizes."
            )
        compilation.drop_weights()
        return compilation.specialiser
