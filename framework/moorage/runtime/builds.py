"""Compiling a model for machines that need not be this one.

A *machine* is a backend's own account, in JSON, of what its programs depend on: an instruction
set, say. A *build* is the network for one machine of each backend.
"""

from __future__ import annotations

import contextvars
import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from moorage._arguments import items_of, mapping_of
from moorage.compilation.compiled import CompiledNetwork
from moorage.compilation.layout import lay_out
from moorage.compilation.spares import likely_variants
from moorage.errors import InputError, PluginError, UnsupportedError
from moorage.formats.load import Model
from moorage.graph.values import Tensor
from moorage.plugins import Backend, Machine, Prepared, Program
from moorage.plugins._options import checked
from moorage.runtime import reading
from moorage.runtime.backends import Allocators, Backends
from moorage.runtime.compiling import FromGraph
from moorage.runtime.memory import ArenaSupply
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.recipe import Recipe

_MAX_BUILDS = 64
_MAX_LISTED = 5


class Build:
    """A model, placed on stand-ins for a runtime's backends and prepared by them.

    Each stand-in compiles for its backend's machine, and gives programs that hold their own code.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        backends: Backends,
        machines: Mapping[str, Machine],
        allocators: Allocators | None = None,
    ) -> None:
        self._runtime, self._allocators = backends, mapping_of("allocators", allocators)
        stand_ins = copy.copy(backends)
        stand_ins.by_id = {
            k: _stand_in(each, machines[k]) if k in machines else each
            for k, each in backends.all().items()
        }
        graph, self.request = reading.read(model, recipe, stand_ins, name="", allocators=allocators)
        targets, options = stand_ins.chosen(recipe.backends, allocators or None, recipe.options)
        self.compilation = FromGraph(graph, self.request, targets, options)
        self.backends = {k: stand_ins[k] for k in self.compilation.network.weights}
        self.options = {k: options[k] for k in self.backends}
        self._refuse_unstorable()

    def memory(self) -> dict[str, ArenaSupply]:
        planners = {pool: self._runtime.planner(p) for pool, p in self.request.planners.items()}
        supplies = {k: self._runtime.supply(k, each) for k, each in self._allocators.items()}
        return {
            k: ArenaSupply(supplies.get(k) or each.supply, each.capabilities, planners)
            for k, each in self.backends.items()
        }

    def network(self, memory: Mapping[str, ArenaSupply]) -> CompiledNetwork:
        """With every variant that can be foreseen, laid out in these kinds of memory."""
        network = self.compilation.reserved(memory)
        likely = likely_variants(self.compilation.specialiser, network)
        spares = {each: lay_out(each, network, memory) for each in likely}
        return replace(network, spares={**network.spares, **spares})

    def _refuse_unstorable(self) -> None:
        for name, backend in self.backends.items():
            nodes = [each for each in self.compilation.network.placement if each.backend == name]
            if nodes and not backend.capabilities.storable:
                more = f"; and {len(nodes) - _MAX_LISTED} more" if nodes[_MAX_LISTED:] else ""
                raise UnsupportedError(
                    f"Backend {name!r} cannot store its programs in a file, and these nodes would "
                    f"run on it: {'; '.join(map(str, nodes[:_MAX_LISTED]))}{more}. "
                    "Choose other backends, or use `runtime.load`."
                )


def wanted_machines(recipe: Recipe, backends: Backends) -> tuple[Recipe, list[dict[str, Machine]]]:
    """The machines of each build, and the recipe without the options that chose them."""
    listed, rest = dict[str, dict[str, Any]](), dict[str, dict[str, Any]]()
    for k, given in mapping_of("options", recipe.options).items():
        declared = backends[k].backend.options
        for name, value in mapping_of(f"options[{k!r}]", given).items():
            kind = listed if name in declared and declared[name].per_build else rest
            kind.setdefault(k, {})[name] = value
    choices = {
        each.id: _machines(each, listed.get(each.id, {}))
        for each in backends.candidates(recipe.backends)
        if each.available and each.capabilities.storable
    }
    builds = [
        dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
    ]
    if len(builds) > _MAX_BUILDS:
        raise InputError(f"These options ask for {len(builds)} builds; {_MAX_BUILDS} is the most.")
    return replace(recipe, options=rest), builds


def _machines(backend: OpenBackend, given: Mapping[str, Any]) -> list[Machine]:
    found: list[Machine] = []
    for options in _combinations(given):
        options = checked(backend.id, backend.backend.options, options, at_load=False)
        with backend.blamed("list the machines to compile for"):
            listed = backend.backend.machines(backend.options | options)
            found += (machine for machine in map(dict, listed) if machine not in found)
    if not found:
        raise PluginError(f"Backend {backend.id!r} listed no machine to compile for.")
    return found


def _combinations(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    lists = [[value] if (items := items_of(value)) is None else items for value in options.values()]
    for name, values in zip(options, lists, strict=True):
        if not values:
            raise InputError(f"The list of values for option {name!r} is empty.")
    return (dict(zip(options, values, strict=True)) for values in itertools.product(*lists))


def _stand_in(backend: OpenBackend, machine: Machine) -> OpenBackend:
    with backend.blamed("compile for another machine"):
        stand_in = backend.standing_in(backend.backend.compiler(machine))
    stand_in.backend = cast("Backend", _Storing(stand_in.backend))
    return stand_in


class _Storing:
    """A backend, but that each of its programs goes through `store`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        program = self._backend.specialise(prepared, tensors)
        # Outside the trace, as `bind` is: nothing that it does may narrow the variant's domain.
        return contextvars.Context().run(self._backend.store, prepared, program)
