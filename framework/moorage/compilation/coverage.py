"""Finds the variants that the shapes within a load's ranges need, before any run asks for them.

It starts from the largest shape. From each shape that gave a new variant, or a new way to fail,
it walks along every axis in turn, and specialises any size that nothing known so far covers.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from moorage.compilation.compiled import Match, Stage, Variant
from moorage.compilation.counts import at_bounds
from moorage.compilation.signature import Signature
from moorage.compilation.specialise import ShapeMismatchError, Specialiser
from moorage.errors import InputError
from moorage.graph.values import Tensor
from moorage.symbolic import Evaluator

MAX_VARIANTS = 64
_MAX_FAILURES = 256
_MAX_SIZES = 8192
"""Of a longer range, only this many sizes are tried: its ends, and some between."""
_MAX_SWITCHES = 2
_GUESSES = range(2, 10)
_MAX_TIED_AXES = 4
"""Up to this many axes that share names are also tried with sizes that differ."""

Point: TypeAlias = tuple[int, ...]
"""A size for each open axis of the inputs."""


def variants_for_ranges(
    specialiser: Specialiser, start: Stage, signature: Signature
) -> list[Variant]:
    """The variant of the largest shape comes first. None does if a size or a value is unbounded.

    Ranges are refused only if no shape in them fits. One that the walk misses is left to its run.
    """
    axes, switches = signature.open_axes(), [signature.inputs[name] for name in start.valued]
    if axes is None or len(switches) > _MAX_SWITCHES or not all(map(_is_switch, switches)):
        return []
    groups: dict[Hashable, list[int]] = {}
    for number, (name, sizes) in enumerate(axes):
        groups.setdefault((name, sizes) if name else number, []).append(number)
    searches = []
    for settings in _settings(switches):
        searches.append(search := _Search(specialiser, start, [s for _, s in axes], settings))
        search.explore(list(groups.values()))
        if 0 < sum(len(group) for group in groups.values() if len(group) > 1) <= _MAX_TIED_AXES:
            search.explore([[number] for number in range(len(axes))])
    variants = [variant for search in searches for variant in search.variants]
    if not variants and all(search.saw_every_shape() for search in searches):
        raise InputError(str(searches[0].failures[0]))
    return variants


def variants_for_switches(
    specialiser: Specialiser, start: Stage, signature: Signature
) -> list[Variant]:
    """For sizes with no bound: a variant for each setting of the switches, at a guessed shape.

    A merged decoder takes one side for its prompt and the other for its tokens, so the first token
    would wait for a variant of its own. A guess that the model cannot take is given up.
    """
    switches = [signature.inputs[name] for name in start.valued]
    axes = signature.bounded(_GUESSES).open_axes() if signature.open_axes() is None else None
    if not axes or not 0 < len(switches) <= _MAX_SWITCHES or not all(map(_is_switch, switches)):
        return []
    numbers: dict[str | None, int] = {}
    guess = [
        sizes[numbers.setdefault(name, len(numbers)) % len(sizes) :][:1] for name, sizes in axes
    ]
    found = (
        v for each in _settings(switches) for v in _Search(specialiser, start, guess, each).variants
    )
    return [variant for variant in found if variant.symbolic and not variant.domain.pinned]


def variants_after_counts(
    specialiser: Specialiser, first: Sequence[Variant]
) -> tuple[list[Variant], tuple[Match, ...]]:
    """The variants that come after these, for counts at their bounds and for the few that differ.

    With them come the stages that follow the first one, at the bounds.
    """
    made: dict[Variant, Callable[[Sequence[int]], bool]] = {}

    def find(stage: Stage, given: Mapping[str, Tensor]) -> Match:
        form, symbols = stage.symbols(given)
        found = next((v for v, holds in made.items() if v.form == form and holds(symbols)), None)
        if found is None:
            found = specialiser.variant(stage, given)
            made[found] = found.test()
        return Match(found, symbols)

    starts = [Match(variant, variant.domain.example) for variant in first]
    stages = [tuple(at_bounds(start, find)) for start in starts]
    for start, most in itertools.product(starts, (1, 0)):
        deque(at_bounds(start, find, most), maxlen=0)
    return list(made), stages[0] if stages else ()


def _settings(switches: Sequence[Tensor]) -> Iterator[dict[str, Tensor]]:
    for truths in itertools.product((False, True), repeat=len(switches)):
        pairs = zip(switches, truths, strict=True)
        yield {t.name: Tensor.of(t.name, np.full(t.dims, truth)) for t, truth in pairs}


def _is_switch(tensor: Tensor) -> bool:
    """Whether an input that decides shapes is one truth, such as a decoder's `use_cache_branch`."""
    return tensor.dtype == np.bool_ and tensor.sized and tensor.nbytes == 1


class _Search:
    """A walk through the shapes within the ranges, which collects their variants."""

    def __init__(
        self,
        specialiser: Specialiser,
        start: Stage,
        ranges: Sequence[range],
        settings: Mapping[str, Tensor],
    ) -> None:
        self._settings = settings
        self._specialiser, self._start, self._ranges = specialiser, start, ranges
        self.variants: list[Variant] = []
        self.failures: list[InputError] = []
        self._covered: list[Callable[[Point], bool]] = []
        self._origins: list[Point] = []
        """The shapes to walk from."""
        for end in (-1, 0):
            self._visit(tuple(sizes[end] for sizes in ranges))

    def explore(self, groups: Sequence[Sequence[int]]) -> None:
        """The axes of a group move together."""
        waiting = deque(self._origins)
        while waiting and not self._needs_variant_per_size():
            for point in self._neighbours(waiting.popleft(), groups):
                if len(self.variants) >= MAX_VARIANTS or len(self.failures) >= _MAX_FAILURES:
                    return
                if self._visit(point):
                    waiting.append(point)
                    if self._needs_variant_per_size():
                        return

    def saw_every_shape(self) -> bool:
        """Whether the walk was along one short axis, or a failure holds under no condition."""
        lengths = [len(sizes) for sizes in self._ranges]
        if math.prod(lengths) == max(lengths, default=1) <= _MAX_SIZES:
            return len(self.failures) < _MAX_FAILURES
        domains = (error.domain for error in self.failures if isinstance(error, ShapeMismatchError))
        return any(domain and not domain.conditions for domain in domains)

    def _needs_variant_per_size(self) -> bool:
        """Whether each size needs a variant of its own. The ends must then do."""
        narrow = (v for v in self.variants if not v.symbolic or v.domain.pinned)
        return len(list(narrow)) >= 2

    def _neighbours(self, origin: Point, groups: Sequence[Sequence[int]]) -> Iterator[Point]:
        for group in groups:
            point = list(origin)
            for size in _sampled(self._ranges[group[0]]):
                for axis in group:
                    point[axis] = size
                yield tuple(point)

    def _visit(self, point: Point) -> bool:
        """Specialise for a shape, if it is new."""
        if any(covers(point) for covers in reversed(self._covered)):
            return False
        try:
            self.variants.append(self._specialiser.variant(self._start, self._inputs(point)))
            domain = self.variants[-1].domain if self.variants[-1].symbolic else None
        except InputError as error:
            self.failures.append(error)
            domain = error.domain if isinstance(error, ShapeMismatchError) else None
        self._covered.append(Evaluator.of_domain(domain) if domain else point.__eq__)
        self._origins.append(point)
        return True

    def _inputs(self, point: Point) -> dict[str, Tensor]:
        return self._start.sized(point) | dict(self._settings)


def _sampled(sizes: range) -> Sequence[int]:
    """The largest first."""
    falling, third = sizes[::-1], _MAX_SIZES // 3
    if len(falling) <= _MAX_SIZES:
        return falling
    return [
        *falling[:third],
        *falling[third : -third : len(falling) // third | 1],
        *falling[-third:],
    ]
