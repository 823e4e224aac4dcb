"""The sizes and ranges of `--shape` and `--dim`, and the shapes of inputs that lie in them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from moorage.errors import InputError, unknown

if TYPE_CHECKING:
    from moorage.graph.values import Array, Dim, Tensor

Axis: TypeAlias = str | tuple[str, int]
"""The file's name for an open size; or, where it gives none, the input and the axis's number."""

_RANGE = re.compile(r"([0-9]{1,18})(?::([0-9]{1,18})(?::([0-9]{1,18}))?)?")
_HINT = "A range is LEAST:MOST or LEAST:MOST:STEP, and goes upward."


@dataclass(frozen=True)
class Sizes:
    """The arguments `shapes` and `dims` of a load. A single size is a range of one."""

    shapes: Mapping[str, tuple[range, ...]]
    dims: Mapping[str, range]

    @classmethod
    def parse(cls, shape: Sequence[str] | None, dim: Sequence[str] | None) -> Sizes:
        return cls(dict(map(_shape, shape or ())), dict(map(_dim, dim or ())))

    @property
    def vary(self) -> bool:
        ranges = (*self.dims.values(), *(axis for shape in self.shapes.values() for axis in shape))
        return any(len(sizes) > 1 for sizes in ranges)

    def tops(self) -> Sizes:
        """With each range cut down to its largest size."""
        shapes = {name: tuple(axis[-1:] for axis in shape) for name, shape in self.shapes.items()}
        return Sizes(shapes, {name: sizes[-1:] for name, sizes in self.dims.items()})

    def check_names(self, inputs: Mapping[str, Tensor]) -> None:
        """For where no load is given `dims`, and so none checks them."""
        known = {dim for t in inputs.values() for dim in t.shape or () if isinstance(dim, str)}
        for name in self.dims:
            if name not in known:
                raise unknown("open size", name, sorted(known))

    def choices(
        self, inputs: Mapping[str, Tensor], given: Mapping[str, Array] | None = None
    ) -> dict[Axis, range]:
        """The sizes that each bounded axis may take. Axes with one name take one size.

        An input that is `given` keeps its shape, and so settles the axes that it shares.
        """
        found: dict[Axis, range] = {}
        for axis, sizes in self._bounds(inputs):
            found[axis] = _common(found.get(axis, sizes), sizes)
            if not found[axis]:
                raise InputError(f"The ranges that were given for {axis!r} have no size in common.")
        for name, array in (given or {}).items():
            for shared, size in zip(_axes(inputs.get(name)), array.shape, strict=False):
                if shared in found:
                    found[shared] = range(size, size + 1)
        return found

    def largest(
        self, inputs: Mapping[str, Tensor], given: Mapping[str, Array] | None = None
    ) -> dict[str, Tensor]:
        """The inputs that are not `given`, with each bounded axis at its largest."""
        chosen = {axis: sizes[-1] for axis, sizes in self.choices(inputs, given).items()}
        return {name: sized(t, chosen) for name, t in inputs.items() if name not in (given or {})}

    def _bounds(self, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Axis, range]]:
        for name, tensor in inputs.items():
            shape = self.shapes.get(name)
            for number, axis in enumerate(_axes(tensor)):
                if axis is not None and shape is not None:
                    yield axis, shape[number]
                if isinstance(axis, str) and axis in self.dims:
                    yield axis, self.dims[axis]


def sized(tensor: Tensor, chosen: Mapping[Axis, int]) -> Tensor:
    """The input, with the chosen sizes on its open axes."""
    if tensor.shape is None:
        return tensor
    pairs = zip(tensor.shape, _axes(tensor), strict=True)
    shape: list[Dim] = [dim if axis is None else chosen.get(axis, dim) for dim, axis in pairs]
    return replace(tensor, shape=tuple(shape))


def _axes(tensor: Tensor | None) -> list[Axis | None]:
    """None for an axis of fixed size."""
    if tensor is None or tensor.shape is None:
        return []
    return [
        None if isinstance(dim, int) else dim or (tensor.name, number)
        for number, dim in enumerate(tensor.shape)
    ]


def _common(first: range, second: range) -> range:
    """The sizes that are in both, by the Chinese remainder theorem."""
    divisor = math.gcd(first.step, second.step)
    gap, rest = divmod(second.start - first.start, divisor)
    if rest:
        return range(0)
    shared = first.start + first.step * gap * pow(first.step // divisor, -1, second.step // divisor)
    step, least = math.lcm(first.step, second.step), max(first.start, second.start)
    return range(least + (shared - least) % step, min(first.stop, second.stop), step)


def _shape(item: str) -> tuple[str, tuple[range, ...]]:
    name, _, text = item.rpartition("=")
    shape = tuple(_range(word) for word in re.split(r"[x×,\s]+", text.strip("()[] ")) if word)
    if not name or not all(shape):
        raise InputError(f"--shape takes NAME=1x3x224x224 or NAME=1:8x128, not {item!r}. {_HINT}")
    return name, shape


def _dim(item: str) -> tuple[str, range]:
    name, _, text = item.rpartition("=")
    if not name or not (sizes := _range(text.strip())):
        raise InputError(f"--dim takes NAME=128 or NAME=1:8, not {item!r}. {_HINT}")
    return name, sizes


def _range(text: str) -> range:
    """Both ends are allowed. It is empty if the text is no size or range."""
    if (match := _RANGE.fullmatch(text)) is None:
        return range(0)
    least, most, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    return range(least, most + 1, step) if step else range(0)
