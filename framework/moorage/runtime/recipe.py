"""The arguments of a load that decide what network is made of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorage.compilation.signature import Dims, Ranges, Shapes, parse_dims, parse_shapes

if TYPE_CHECKING:
    from moorage.graph.frames import Frame
    from moorage.planning import Strategy
    from moorage.runtime.backends import Options


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is the argument of `Runtime.load` that has its name, as the caller gave it."""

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
