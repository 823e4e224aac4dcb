"""The kernels that may do one step. They are built together, and each shape picks one.

A menu depends on the bounds of the sizes, and the pick on the shape alone. So a shape gives the
same bits whatever ran before it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from moorage.plugins.sizes import known
from moorage_cl._dispatch import Dispatch
from moorage_cl._tiles import AnyTile, Sizes, Strip

if TYPE_CHECKING:
    from moorage_cl._device import Limits


@dataclass(frozen=True, slots=True, kw_only=True)
class Tiling:
    """What decides the tile of a product."""

    sizes: Sizes
    taps: tuple[int, ...]
    """Of a convolution's window."""
    dense: tuple[int, int]
    """The truths that the input, and the weights, can be loaded as vectors."""
    tiles: tuple[AnyTile, ...]
    """Those that the rule picks from."""
    depth_factor: int
    """A number that divides the depth, for every shape."""
    timeable: bool
    """False if it may read memory before the start of its weights."""
    cores: str = ""
    """The type that it multiplies on tensor cores, if it does."""

    @property
    def key(self) -> tuple[int, ...]:
        """The numbers of its name in a tuning file."""
        return *self.sizes, *self.taps, *self.dense

    @property
    def name(self) -> str:
        """Its name in a tuning file, with a `{}` for each number of `key`."""
        window = "x".join(["{}"] * len(self.taps)) or "none"
        cores = self.cores and f" cores={self.cores}"
        return "{}x{}x{}x{} window=" + window + " dense={}{}" + cores

    def applied(self, dispatch: Dispatch, tile: AnyTile) -> Dispatch:
        macros = {**dispatch.macros, **{name.upper(): n for name, n in tile._asdict().items()}}
        if isinstance(tile, Strip):
            return replace(dispatch, macros=macros, share=(tile.rows, macros["PANEL"]))
        macros["WHOLE_ROUNDS"] = self.depth_factor % tile.depth == 0
        share = tile.rows, tile.columns
        return replace(dispatch, macros=macros, share=share, group_size=tile.group_size)


@dataclass(frozen=True, slots=True)
class Menu:
    """The `kernel` of each launch of a finished program."""

    dispatches: tuple[Dispatch, ...]
    """No shape meets the `when` of two."""
    tiling: Tiling | None = None
    """A product has one dispatch, which still lacks its tile."""
    reach: int = 0
    """The most that any of its sizes or buffers can be."""

    @classmethod
    def of(cls, *dispatches: Dispatch) -> Menu:
        """Of those that some shape may need."""
        return cls(tuple(each for each in dispatches if not known(each.when == 0)))


class Job(Protocol):
    """The `kernel` of a launch that is not a nest, until the program is finished."""

    def menu(self, limits: Limits) -> Menu: ...


def by_group_size(dispatch: Dispatch, small: int, large: int, is_small: int) -> list[Dispatch]:
    """For a kernel that gives each piece of its work a whole work-group."""
    if small == large:
        return [replace(dispatch, group_size=small)]
    return [
        replace(dispatch, group_size=small, when=dispatch.when & is_small),
        replace(dispatch, group_size=large, when=dispatch.when & (is_small == 0)),
    ]
