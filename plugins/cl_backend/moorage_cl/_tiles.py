"""The ways to cut a matrix product into work-groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from moorage_cl._device import Limits


class Sizes(NamedTuple):
    """Of a product: `batch` times, [rows, depth] by [depth, columns]."""

    batch: int
    rows: int
    columns: int
    depth: int


class Costs(NamedTuple):
    """What a tile is expected to cost, in cycles. Each field may be an array, for many tiles."""

    rows: int
    columns: int
    depth: int
    each_round: float
    ending: float
    starved: float
    """In work-groups: what a compute unit loses by having too few to hide each other's waits."""
    latency: float
    """Of each round. No other work-group hides it."""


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

    @property
    def costs(self) -> Costs:
        """The factors are fitted to timings on an H200."""
        results = self.rows * self.columns
        each_round = self.depth * (results / 180 + (self.rows + self.columns) / 7)
        return Costs(*self[:3], each_round, self.slices * results / 12, 40 / self.group_size, 460)


class CoreTile(NamedTuple):
    """The parameters of `product_cores.cl`, which explains them."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    slices: int = 1
    stages: int = 2
    term_bytes: int = 2

    @property
    def group_size(self) -> int:
        warps = self.rows // self.warp_rows * (self.columns // self.warp_columns)
        return 32 * warps * self.slices

    @property
    def local_bytes(self) -> int:
        stage = (self.rows + self.columns) * self.depth * self.term_bytes
        band = self.rows // self.warp_rows * 16
        return max(self.stages * stage, 4 * self.slices * band * (self.columns + 8))

    @property
    def costs(self) -> Costs:
        """The factors are fitted to timings on an H200."""
        results, line = self.rows * self.columns, self.depth * self.term_bytes
        fragments = results / self.warp_rows + results / self.warp_columns
        each_round = line * (fragments / 480 + (self.rows + self.columns) / 60)
        each_round += 0.4 * self.group_size
        ending, latency = (self.slices + 1.4) * results / 8.6, 60 + 270 / (self.stages - 1)
        return Costs(*self[:3], each_round, ending, 32 / self.group_size, latency)


class Strip(NamedTuple):
    """The parameter of `product_direct.cl`."""

    rows: int


AnyTile: TypeAlias = Tile | CoreTile | Strip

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
_HALF_TILES = (
    # Large products
    CoreTile(96, 128, 32, 48, 64, stages=3),
    CoreTile(128, 64, 32, 64, 32, stages=3),
    CoreTile(64, 128, 32, 32, 64, stages=3),
    CoreTile(96, 64, 64, 48, 32),
    CoreTile(64, 64, 64, 32, 32),
    CoreTile(128, 32, 32, 32, 32, stages=3),
    # Few results, and many terms in each
    CoreTile(64, 32, 64, 32, 32, slices=2, stages=3),
    CoreTile(32, 64, 64, 32, 32, slices=2, stages=3),
    CoreTile(32, 32, 64, 16, 32, slices=2, stages=4),
    CoreTile(16, 32, 128, 16, 16, slices=4, stages=3),
    CoreTile(16, 16, 128, 16, 16, slices=4, stages=4),
)
CORE_TILES = {
    "float16": _HALF_TILES,
    "tf32": tuple(tile._replace(depth=tile.depth // 2, term_bytes=4) for tile in _HALF_TILES),
}
"""By the type that the tensor cores multiply."""


def usable(limits: Limits, cores: str = "") -> list[Tile | CoreTile]:
    """The tiles that a GPU can run. `cores` is a key of `CORE_TILES`, for those."""
    tiles: tuple[Tile | CoreTile, ...] = CORE_TILES[cores] if cores else TILES
    return [
        tile
        for tile in tiles
        if tile.group_size <= limits.group_size and tile.local_bytes <= limits.local_bytes
    ]
