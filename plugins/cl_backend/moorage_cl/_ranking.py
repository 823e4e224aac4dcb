"""The rule that ranks the tiles of a product by its sizes, without timing any."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moorage.plugins.sizes import bounds, typical
from moorage_cl._dispatch import ceil_div
from moorage_cl._tiles import AnyTile, Costs, Sizes, Strip, usable

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_MAX_TILES = 4
_MAX_SLOWDOWN = 1.1
"""A menu gains a tile while some size would take this many times as long as with its best one."""
_LAUNCH_CYCLES = 4000
_LARGE = 1 << 17
"""Past this, no size changes which tile is best."""
_VERSATILE = frozenset(
    {(128, 64, 16), (128, 32, 16), (64, 32, 64), (32, 32, 128), (16, 16, 256), (1, 8, 512)}
)
"""By rows, columns and depth. Open sizes keep to these, so that layers share their kernels."""


@functools.lru_cache(maxsize=1024)
def ranked(sizes: Sizes, limits: Limits, cores: str = "") -> tuple[AnyTile, ...]:
    """The tiles that the device can run, the most promising first."""
    if limits.kind == "cpu":  # a row takes two registers, of 32 with AVX-512 and else often of 16
        return tuple(map(Strip, (8, 12, 6, 4) if limits.vector_width >= 16 else (6, 4, 8, 12)))
    return tuple(sorted(usable(limits, cores), key=lambda tile: _cycles(tile.costs, sizes, limits)))


def shortlist(sizes: Sizes, limits: Limits, cores: str = "") -> tuple[AnyTile, ...]:
    """A few tiles, of which one suits each of the sizes that these may be."""
    least = Sizes(*(max(bounds(size)[0], 1) for size in sizes))
    most = (max(low, min(typical(size), _LARGE)) for low, size in zip(least, sizes, strict=True))
    return _shortlist(least, Sizes(*most), limits, cores)


@functools.lru_cache(maxsize=1024)
def _shortlist(least: Sizes, most: Sizes, limits: Limits, cores: str = "") -> tuple[AnyTile, ...]:
    tiles = ranked(most, limits, cores)
    if least == most or limits.kind == "cpu":
        return tiles[:1]
    versatile = tuple(tile for tile in tiles if tile[:3] in _VERSATILE)
    tiles = versatile if len(versatile) == len(_VERSATILE) else tiles
    doublings = max((high // low).bit_length() for low, high in zip(least, most, strict=True))
    samples = np.geomspace(least, most, 2 * doublings).round().astype(np.int64)
    cycles = TileRule([tiles], limits).cycles(samples) + _LAUNCH_CYCLES
    losses = (cycles / cycles.min(axis=1, keepdims=True)).T
    chosen, loss = list[AnyTile](), np.full(len(samples), np.inf)
    while len(chosen) < _MAX_TILES and loss.max() > _MAX_SLOWDOWN:
        best = np.minimum(losses, loss).sum(axis=1).argmin()
        chosen.append(tiles[best])
        loss = np.minimum(losses[best], loss)
    return tuple(chosen)


class TileRule:
    """Picks a tile for each of many products at once, from a list for each or one for all."""

    def __init__(self, lists: Sequence[Sequence[AnyTile]], limits: Limits) -> None:
        """Only a GPU's tiles have estimates, so a `Strip` needs no rule."""
        costs = [[tile.costs for tile in tiles if not isinstance(tile, Strip)] for tiles in lists]
        longest = max(map(len, costs))
        padded = np.array([row + row[:1] * (longest - len(row)) for row in costs])
        fields = padded.transpose(2, 0, 1).copy()
        self._costs, self._limits = Costs(*fields[:3].astype(np.int64), *fields[3:]), limits

    def cycles(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """By product and tile. `sizes` has a row for each product."""
        columns: Any = sizes.T[:, :, np.newaxis]
        return np.asarray(_cycles(self._costs, Sizes(*columns), self._limits))


def _cycles(tile: Costs, sizes: Sizes, limits: Limits) -> float:
    """An estimate for the busiest compute unit. It works on arrays too."""
    tiles = sizes.batch * ceil_div(sizes.rows, tile.rows) * ceil_div(sizes.columns, tile.columns)
    groups, rounds = ceil_div(tiles, limits.compute_units), ceil_div(sizes.depth, tile.depth)
    busy = (groups + tile.starved) * (rounds * tile.each_round + tile.ending)
    return busy + rounds * tile.latency
