"""The operators that have formulas, one family a module."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType, ModuleType

from moorage.graph.operators import (
    activations,
    arithmetic,
    camera,
    convolution,
    counted,
    creation,
    cumulative,
    decoders,
    indexing,
    losses,
    matrices,
    movement,
    noise,
    normalisation,
    pooling,
    quantisation,
    ranking,
    recurrent,
    reductions,
    resize,
    sampling,
    signals,
    softmax,
    training,
    views,
)
from moorage.graph.operators.definition import BuiltIn

FAMILIES = (
    activations,
    arithmetic,
    camera,
    convolution,
    creation,
    decoders,
    indexing,
    losses,
    matrices,
    movement,
    noise,
    normalisation,
    cumulative,
    pooling,
    quantisation,
    ranking,
    recurrent,
    reductions,
    resize,
    sampling,
    signals,
    softmax,
    training,
    views,
)


def members(family: ModuleType) -> Iterator[BuiltIn]:
    """The operators that a module defines, singly or in its `TABLE`."""
    yield from (value for value in vars(family).values() if isinstance(value, BuiltIn))
    yield from getattr(family, "TABLE", ())


OPERATORS: Mapping[tuple[str, str], BuiltIn] = MappingProxyType(
    {(member.domain, member.name): member for family in FAMILIES for member in members(family)}
)
LOWERED: Mapping[str, BuiltIn] = MappingProxyType({each.name: each for each in members(counted)})
"""Those of the domain that only lowering writes."""
