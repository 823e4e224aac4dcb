"""A model whose graph is written anew for each shape of its inputs, as a training step is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from moorage.compilation.compiled import Arrangement, StateTensor
from moorage.graph.values import Subgraph

Note = TypeVar("Note")
InputShapes: TypeAlias = Mapping[str, tuple[int, ...]]


class Instance(NamedTuple, Generic[Note]):
    """A template's graph for one set of shapes, and what its author wants kept beside it."""

    graph: Subgraph
    arrangement: Arrangement
    note: Note


@dataclass(frozen=True)
class Template(Generic[Note]):
    """All its instances have the same state tensors, which they overwrite."""

    name: str
    instance: Callable[[InputShapes], Instance[Note]]
    pool: str
    """The name under which the state is planned and reported."""
    regions: Mapping[str, Sequence[StateTensor]]
    """The state's tensors, by block. Each has one for each of `labels`, at the same offset."""
    labels: Sequence[str]
