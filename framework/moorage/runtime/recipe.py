"""The arguments of a load that decide what network is made of a model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from moorage._arguments import items_of
from moorage.compilation.signature import Dims, Ranges, Shapes, parse_dims, parse_shapes
from moorage.errors import UnsupportedError

if TYPE_CHECKING:
    from moorage.graph.frames import Frame
    from moorage.planning import Strategy
    from moorage.runtime.backends import Options


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a compiled file keeps of a load's arguments.

    Each field is the argument of `Runtime.load` that has its name, as the caller gave it.
    """

    backends: Sequence[str] | None = None
    shapes: Shapes | None = None
    dims: Dims | None = None
    frames: Mapping[str, Frame] | None = None
    state: Mapping[str, str] | None = None
    options: Options | None = None
    planner: str | Strategy = "auto"
    overridable: bool | Sequence[str] = False

    def ranges(self) -> tuple[Ranges, dict[str, range | None]]:
        """The sizes that `shapes` allows, by input, and those that `dims` does, by name."""
        return (
            parse_shapes({} if self.shapes is None else self.shapes),
            parse_dims({} if self.dims is None else self.dims),
        )

    def to_json(self) -> dict[str, Any]:
        """As a compiled file keeps it, for every later release to read."""
        shapes, dims = self.ranges()
        written = {each.name: getattr(self, each.name) for each in fields(self)} | {
            "shapes": {name: list(map(_listed, shape)) for name, shape in shapes.items()},
            "dims": {name: _listed(sizes) for name, sizes in dims.items()},
            "frames": {name: asdict(frame) for name, frame in (self.frames or {}).items()},
            "planner": self.planner if isinstance(self.planner, str) else "auto",
        }
        return dict(json.loads(json.dumps(written, default=_plain)))

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> Recipe:
        from moorage.graph.frames import Frame

        if strange := written.keys() - {each.name for each in fields(cls)}:
            raise UnsupportedError(
                f"The file was compiled with `{min(strange)}`, which only a later release knows. "
                "Upgrade Moorage."
            )
        read: dict[str, Any] = {
            "shapes": {name: list(map(_range, shape)) for name, shape in written["shapes"].items()},
            "dims": {name: _range(sizes) for name, sizes in written["dims"].items()},
            "frames": {name: Frame(**frame) for name, frame in written["frames"].items()},
        }
        return cls(**{**written, **read})


def _listed(sizes: range | None) -> list[int] | None:
    return None if sizes is None else [sizes.start, sizes.stop, sizes.step]


def _range(numbers: Sequence[int] | None) -> range | None:
    return None if numbers is None else range(*numbers)


def _plain(value: Any) -> Any:
    """A caller's mapping, collection or NumPy number, as one that JSON knows."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.item() if (items := items_of(value)) is None else items
