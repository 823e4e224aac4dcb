"""The stages that follow a run's counts, if each count came out at its bound.

A *count* is a read-back that says how many there are of something, and has a bound that follows
from shapes. Memory that suffices at the bounds suffices for any data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from moorage.compilation.compiled import Match, Stage
from moorage.errors import InputError
from moorage.graph.values import Tensor
from moorage.symbolic import evaluated

Finder: TypeAlias = Callable[[Stage, Mapping[str, Tensor]], Match]
_ENDLESS = 1 << 40


def at_bounds(match: Match, find: Finder, most: int = _ENDLESS) -> Iterator[Match]:
    """Those after `match`, up to any other kind of read-back, or a bound that is of no use.

    With `most`, each count is no more than that.
    """
    given: Mapping[str, Tensor] | None = {}
    while (stage := match.variant.following) and (
        given := _inputs_at_bounds(match, stage, given or {}, most)
    ):
        try:
            match = find(stage, given)
        except InputError:  # the model may take only some counts
            return
        yield match


def next_inputs(
    match: Match, stage: Stage, earlier: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    """The inputs of the stage that follows `match`, with the values that are known before a run.

    `earlier` has the inputs of the match itself. None if the size of one depends on the data.
    """
    variant, symbols = match
    names = [tensor.name for tensor in stage.inputs]
    if not all(name in variant.tensors for name in names):
        return None
    given = {t.name: t for t in evaluated([variant.tensors[name] for name in names], symbols)}
    for name in stage.valued:
        if name in variant.values:
            items = evaluated(variant.values[name].ravel().tolist(), symbols)
            given[name] = _holding(given[name], items)
        elif name in earlier and earlier[name].constant:
            given[name] = _holding(given[name], earlier[name].value())
    return given


def _inputs_at_bounds(
    match: Match, stage: Stage, earlier: Mapping[str, Tensor], most: int
) -> dict[str, Tensor] | None:
    if (given := next_inputs(match, stage, earlier)) is None:
        return None
    for name in match.variant.counts.keys() & stage.valued:
        if (count := min(evaluated(match.variant.counts[name], match.symbols), most)) == _ENDLESS:
            return None
        given[name] = _holding(given[name], [count])
    return given if all(given[name].constant for name in stage.valued) else None


def _holding(tensor: Tensor, items: ArrayLike) -> Tensor:
    return Tensor.of(tensor.name, np.array(items, tensor.dtype).reshape(tensor.dims))
