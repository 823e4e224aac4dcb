"""The variants that a compiled file brings beyond a load's, so that its runs need no compiler.

A load leaves to its runs whatever depends on a size with no bound, or on a value. Here those are
guessed: a truth is tried both ways, and an integer as a few small numbers and as each number that
its variant compares it with. Most variants hold far beyond the guess that found them.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from moorage.compilation.compiled import (
    CompiledNetwork,
    Match,
    Stage,
    Variant,
    has_symbolic_elements,
)
from moorage.compilation.counts import next_inputs
from moorage.compilation.coverage import MAX_VARIANTS, variants_for_ranges
from moorage.compilation.specialise import ShapeMismatchError, Specialiser
from moorage.errors import InputError, ModelError
from moorage.graph.values import Array, Tensor
from moorage.symbolic import Domain
from moorage.symbolic._expressions import operands_first

LIKELY_SIZES = range(1025)
"""Where a size has no bound, these are searched."""
_SAMPLED_SIZES = (64, 512, 256, 1, 2, 0, 3, 17)
_SMALL_NUMBERS = (1, 2, 0, 5, 64)
_LARGEST_GUESS = 1 << 20
_MAX_GUESSES = 16
"""For the values of one stage, after one path to it."""
_MAX_VISITS, _MAX_FAILURES, _MAX_NARROW = 2000, 128, 8

Given = Mapping[str, Tensor]


def likely_variants(specialiser: Specialiser, network: CompiledNetwork) -> list[Variant]:
    """Those that the network does not have yet."""
    walk, likely = _Walk(specialiser, network), network.signature.bounded(LIKELY_SIZES)
    if network.signature.open_axes() is None:
        with suppress(InputError):  # the model may take only larger sizes
            walk.made += variants_for_ranges(specialiser, network.start, likely)
    if (axes := likely.open_axes()) is not None and (network.start.valued or network.read_backs):
        count = len(axes)
        points = [v.domain.example[:count] for v in (*network.variants, *walk.made)]
        points += (tuple(_nearest(n, sizes) for _, sizes in axes) for n in _SAMPLED_SIZES)
        walk.explore(network.start.sized(point) for point in dict.fromkeys(points))
    return walk.made


class _Walk:
    """Follows runs from stage to stage, with guesses for what only a real one would know."""

    def __init__(self, specialiser: Specialiser, network: CompiledNetwork) -> None:
        self._specialiser, self._network = specialiser, network
        self.made: list[Variant] = []
        self._tests: dict[Variant, Callable[[Sequence[int]], bool]] = {}
        self._failures = 0

    def explore(self, starts: Iterable[Given]) -> None:
        waiting = deque[tuple[Stage, Given]]((self._network.start, given) for given in starts)
        seen: set[object] = set()
        while waiting and len(seen) < _MAX_VISITS:
            for match, given in self._matches(*waiting.popleft()):
                if match not in seen:
                    seen.add(match)
                    stage = match.variant.following
                    if stage and (known := next_inputs(match, stage, given)):
                        waiting.append((stage, known))

    def _matches(self, stage: Stage, known: Given) -> Iterator[tuple[Match, Given]]:
        """For each guess at the values of the stage that `known` lacks."""
        unknown = [known[name] for name in stage.valued if not known[name].constant]
        numbers, tried = list(_SMALL_NUMBERS), 0
        for number in numbers:  # which grows
            for values in itertools.product(*(_guesses(each, number) for each in unknown)):
                if (tried := tried + 1) > _MAX_GUESSES:
                    return
                guessed = (Tensor.of(t.name, v) for t, v in zip(unknown, values, strict=True))
                given = {**known, **{tensor.name: tensor for tensor in guessed}}
                match, domain = self._find(stage, given)
                numbers += (n for n in _compared(domain, stage, given) if n not in numbers)
                if match:
                    yield match, given
            if not any(each.dtype and each.dtype.kind == "i" for each in unknown):
                return

    def _find(self, stage: Stage, given: Given) -> tuple[Match | None, Domain | None]:
        """A match, if there can be one, and the domain in which the outcome is the same."""
        form, symbols = stage.symbols(given)
        for variant in (*self._network.variants, *self._network.spares, *self.made):
            if variant.form == form and self._test(variant)(symbols):
                return Match(variant, symbols), variant.domain
        narrow = sum(v.form == form and (v.domain.pinned or not v.symbolic) for v in self.made)
        spent = len(self.made) >= MAX_VARIANTS or self._failures >= _MAX_FAILURES
        if spent or narrow >= _MAX_NARROW:
            return None, None
        try:
            self.made.append(self._specialiser.variant(stage, given))
        except (InputError, ModelError) as error:
            self._failures += 1
            return None, error.domain if isinstance(error, ShapeMismatchError) else None
        return Match(self.made[-1], symbols), self.made[-1].domain

    def _test(self, variant: Variant) -> Callable[[Sequence[int]], bool]:
        if variant not in self._tests:
            self._tests[variant] = variant.test()
        return self._tests[variant]


def _guesses(tensor: Tensor, number: int) -> list[Array]:
    """No guess at floats, or at a long list, would ever be met."""
    if tensor.dtype == np.bool_ and tensor.nbytes == 1:
        return [np.full(tensor.dims, truth) for truth in (False, True)]
    if tensor.nbytes > _LARGEST_GUESS:
        return []
    value = np.full(tensor.dims, number).astype(tensor.dtype)
    return [value] if has_symbolic_elements(value) else []


def _compared(domain: Domain | None, stage: Stage, given: Given) -> Iterator[int]:
    """The numbers that conditions compare one of the stage's values with, and their neighbours."""
    first = len(replace(stage, valued=()).symbols(given)[1])
    for truth in operands_first(truth for truth, _ in (domain.conditions if domain else ())):
        lone = truth.op == "sum" and len(truth.args) == 3 and truth.args[2].op == "symbol"
        if lone and truth.args[2].args[0] >= first:
            constant, factor, _ = truth.args
            if abs(number := -constant // factor) < _LARGEST_GUESS:
                yield from (number, number + 1)


def _nearest(size: int, sizes: range) -> int:
    return sizes[min(max((size - sizes.start) // sizes.step, 0), len(sizes) - 1)]
