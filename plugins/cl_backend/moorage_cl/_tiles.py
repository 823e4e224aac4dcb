"""The ways to cut a matrix product into work-groups, and a rule that ranks them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.sizes import bounds, typical
from moorage_cl._dispatch import parts

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_MOST_TILES = 4
_TOLERATED = 1.1
"""A menu gains a tile while some size would take this many times as long as with its best one."""
_LAUNCH_CYCLES = 4000
_LARGE = 1 << 17
"""Past this, no size changes which tile is best."""


class Sizes(NamedTuple):
    """Of a product: `batch` times, [rows, depth] by [depth, columns]."""

    batch: int
    rows: int
    columns: int
    depth: int


class Tile(NamedTuple):
    """The parameters of `product_tiled.cl`, which explains them."""

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1
    stages: int = 1
    transposed: bool = False

    @property
    def group_size(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def local_bytes(self) -> int:
        padding = 4 * (self.depth if self.transposed else self.rows)
        stage = (self.rows + self.columns) * self.depth + padding
        sums = self.slices * self.rows * self.columns if self.slices > 1 else 0
        return 4 * max(self.stages * stage, sums)

    def groups(self, sizes: Sizes) -> int:
        """For each entry of the batch."""
        return parts(sizes.rows, self.rows) * parts(sizes.columns, self.columns)

    def fits(self, limits: Limits) -> bool:
        return self.group_size <= limits.group_size and self.local_bytes <= limits.local_bytes


class Strip(NamedTuple):
    """The parameter of `product_direct.cl`."""

    rows: int


TILES = (
    # Large products
    Tile(128, 64, 16, 8, 8, stages=2, transposed=True),
    Tile(64, 128, 16, 8, 8, stages=2, transposed=True),
    Tile(64, 64, 16, 8, 8, stages=2, transposed=True),
    Tile(64, 64, 32, 8, 8, slices=2, stages=2),
    Tile(64, 64, 16, 8, 4, stages=2),
    Tile(128, 32, 16, 8, 4, stages=2),
    # Few results, and many terms in each
    Tile(64, 32, 64, 8, 4, slices=4),
    Tile(32, 64, 64, 8, 4, slices=4),
    Tile(32, 32, 128, 8, 4, slices=8),
    Tile(32, 32, 32, 4, 4, slices=2, stages=2),
    Tile(16, 32, 128, 8, 4, slices=16),
    Tile(32, 16, 128, 4, 4, slices=8),
    Tile(16, 16, 64, 4, 4, slices=8, stages=2),
    Tile(16, 16, 256, 4, 4, slices=16),
    Tile(8, 16, 256, 4, 4, slices=32),
    Tile(1, 8, 512, 1, 4, slices=128),
    # Small devices, down to the least that OpenCL's embedded profile allows
    Tile(32, 32, 8, 4, 4),
    Tile(1, 16, 64, 1, 4, slices=16),
    Tile(16, 16, 4, 4, 4),
    Tile(4, 4, 4, 4, 4),
)
_VERSATILE = frozenset(
    {(128, 64, 16), (128, 32, 16), (64, 32, 64), (32, 32, 128), (16, 16, 256), (1, 8, 512)}
)
"""By rows, columns and depth. Open sizes keep to these, so that layers share their kernels."""


@functools.lru_cache(maxsize=1024)
def ranked(sizes: Sizes, limits: Limits) -> tuple[Tile | Strip, ...]:
    """The tiles that the device can run, the most promising first."""
    if limits.kind == "cpu":  # a row takes two registers, of 32 with AVX-512 and else often of 16
        return tuple(map(Strip, (8, 12, 6, 4) if limits.vector_width >= 16 else (6, 4, 8, 12)))
    usable = (tile for tile in TILES if tile.fits(limits))
    return tuple(sorted(usable, key=lambda tile: _cycles(tile, _Costs.of(tile), sizes, limits)))


def shortlist(sizes: Sizes, limits: Limits) -> tuple[Tile | Strip, ...]:
    """A few tiles, of which one suits each of the sizes that these may be."""
    least = Sizes(*(max(bounds(size)[0], 1) for size in sizes))
    most = (max(low, min(typical(size), _LARGE)) for low, size in zip(least, sizes, strict=True))
    return _shortlist(least, Sizes(*most), limits)


@functools.lru_cache(maxsize=1024)
def _shortlist(least: Sizes, most: Sizes, limits: Limits) -> tuple[Tile | Strip, ...]:
    tiles = ranked(most, limits)
    if least == most or limits.kind == "cpu":
        return tiles[:1]
    versatile = tuple(tile for tile in tiles if tile[:3] in _VERSATILE)
    tiles = versatile if len(versatile) == len(_VERSATILE) else tiles
    doublings = max((high // low).bit_length() for low, high in zip(least, most, strict=True))
    samples = np.geomspace(least, most, 2 * doublings).round().astype(np.int64)
    cycles = Rule([tiles] * len(samples), limits).cycles(samples) + _LAUNCH_CYCLES
    losses = (cycles / cycles.min(axis=1, keepdims=True)).T
    chosen, loss = list[Tile | Strip](), np.full(len(samples), np.inf)
    while len(chosen) < _MOST_TILES and loss.max() > _TOLERATED:
        best = np.minimum(losses, loss).sum(axis=1).argmin()
        chosen.append(tiles[best])
        loss = np.minimum(losses[best], loss)
    return tuple(chosen)


class Rule:
    """Picks a tile for each of many products at once, from a list for each."""

    def __init__(self, lists: Sequence[Sequence[Tile | Strip]], limits: Limits) -> None:
        """Only a GPU's tiles have estimates, so a `Strip` needs no rule."""
        longest = max(map(len, lists))
        padded = [[*tiles, *[tiles[0]] * (longest - len(tiles))] for tiles in lists]
        self._tiles = Tile(*np.array(padded, np.int64).transpose(2, 0, 1).copy())
        self._costs, self._limits = _Costs.of(self._tiles), limits

    def cycles(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """By product and tile. `sizes` has a row for each product."""
        columns: Any = sizes.T[:, :, np.newaxis]
        return np.asarray(_cycles(self._tiles, self._costs, Sizes(*columns), self._limits))


class _Costs(NamedTuple):
    """Of a tile, in cycles. The factors are fitted to timings on an H200."""

    each_round: float
    ending: float
    starved: float
    """In work-groups: what a compute unit loses by having too few to hide each other's waits."""

    @classmethod
    def of(cls, tile: Tile) -> _Costs:
        results = tile.rows * tile.columns
        each_term = results / 180 + (tile.rows + tile.columns) / 7
        return cls(tile.depth * each_term, tile.slices * results / 12, 40 / tile.group_size)


def _cycles(tile: Tile, costs: _Costs, sizes: Sizes, limits: Limits) -> float:
    """An estimate for the busiest compute unit. It works on arrays too."""
    groups = parts(sizes.batch * tile.groups(sizes), limits.compute_units)
    rounds = parts(sizes.depth, tile.depth)
    return (groups + costs.starved) * (rounds * costs.each_round + costs.ending) + 460 * rounds
