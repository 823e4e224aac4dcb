"""The first half of a load: from a model and the caller's arguments to a graph.

Whatever imports this module needs onnx, so a runtime does so only when it reads a model.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from moorage._arguments import mapping_of
from moorage.compilation.claims import BackendClaims
from moorage.compilation.compiled import Arrangement, PlacedNode
from moorage.compilation.lowering import lowered
from moorage.compilation.placement import Placer, is_foreign
from moorage.compilation.randomness import with_keys
from moorage.compilation.shape_values import shape_values
from moorage.compilation.signature import Signature, only_size
from moorage.compilation.state import with_state
from moorage.errors import UnsupportedError
from moorage.formats.composites import Extensions
from moorage.formats.foreign import Formats
from moorage.formats.load import Model, load
from moorage.graph.edit import walk
from moorage.graph.frames import buffer_names, with_frames
from moorage.graph.values import Subgraph
from moorage.runtime.backends import Backends
from moorage.runtime.recipe import Recipe
from moorage.runtime.request import LoadRequest


def read(
    model: Model, recipe: Recipe, backends: Backends, **arguments: Any
) -> tuple[Subgraph, LoadRequest]:
    """`arguments` has the fields of the request that are no part of a recipe, such as its name."""
    backends.all()
    by_input, by_name = recipe.ranges()
    fixed = {name: tuple(map(only_size, shape)) for name, shape in by_input.items()}
    named = {name: only_size(sizes) for name, sizes in by_name.items()}
    covered = set(mapping_of("allocators", arguments.get("allocators"))) or None
    known = extensions(backends, recipe.backends, covered)
    graph = load(model, fixed, dims=named, overridable=recipe.overridable, extensions=known)
    _check_operators(graph, backends, recipe.backends, covered)
    buffers = {}
    if frames := mapping_of("frames", recipe.frames):
        graph = replace(with_frames(graph, frames), metadata=graph.metadata)
        buffers = {key: buffer_names(key, frame) for key, frame in frames.items()}
    signature, arrangement = Signature.of(graph, by_input, by_name, buffers), Arrangement()
    if pairs := mapping_of("state", recipe.state):
        first = next(
            each for each in backends.candidates(recipe.backends, covered) if each.available
        )
        in_place = first.capabilities.caches_in_place
        graph, signature, state = with_state(graph, signature, pairs, in_place=in_place)
        arrangement = Arrangement(state=state)
    request = LoadRequest(
        signature=signature,
        arrangement=arrangement,
        planners={"": recipe.planner},
        backends=recipe.backends,
        options=recipe.options,
        operator_plugins=frozenset(known.used),
        **arguments,
    )
    return graph, request


def survey(model: Model, backends: Backends, wanted: Sequence[str] | None) -> list[PlacedNode]:
    graph = load(model, extensions=extensions(backends, wanted))
    targets = backends.candidates(wanted)
    graph, origins = lowered(with_keys(graph, targets), targets)
    return list(Placer(targets, shape_values(graph), origins).surveyed(graph))


def extensions(
    backends: Backends, wanted: Sequence[str] | None, covered: Collection[str] | None = None
) -> Extensions:
    """What a runtime's plugins add to the reading of a model."""
    claims = BackendClaims(lambda: backends.candidates(wanted, covered))
    return Extensions(backends.registry.operators(), claims, formats(backends))


def formats(backends: Backends) -> Formats:
    return Formats(backends.registry.formats(), backends.absent_plugins())


def _check_operators(
    graph: Subgraph,
    backends: Backends,
    wanted: Sequence[str] | None,
    covered: Collection[str] | None,
) -> None:
    """Name a missing operator now, before the types that it leaves unknown are missed."""
    nodes = list(walk(graph))
    foreign = any(map(is_foreign, nodes))
    if not (foreign or any(n.definition and n.definition.refusal for n in nodes)):
        return
    try:
        Placer(backends.candidates(wanted, covered), shape_values(graph)).check(graph)
    except UnsupportedError as error:
        absent = backends.absent_plugins() if foreign else ""
        raise UnsupportedError(f"{error}{absent}") from None
