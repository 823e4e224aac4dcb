"""One launch of one kernel, described as plain data, and the source text that it stands for.

Every kernel starts with `const Task task = TASK`. That struct holds its buffers and its numbers by
name, so its code reads the same whether a number is compiled in or arrives as an argument.

Its arguments are its buffers, and then one struct of 64-bit words: the buffers' offsets and its
numbers. So a new shape sets one argument. Where that struct would pass the device's limit, it is a
table in a buffer.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import TYPE_CHECKING, Any

from moorage.errors import UnsupportedError
from moorage.plugins.sizes import SymInt, known, where

if TYPE_CHECKING:
    from moorage_cl._device import Limits

WIDEST_GROUP = 256
"""Larger groups gain nothing, and NVIDIA's driver reports this limit for every kernel."""
NARROW_INDICES = 1 << 29
"""Below this, 32-bit indices have room to overshoot at the edges of tiles."""
_WORD = 8
"""The bytes of any argument."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dispatch:
    """One kernel's source and parameters, and the work-groups to launch."""

    code: str
    operands: Mapping[str, str]
    """The element type of each of the launch's buffers, by the kernel's name for it."""
    extent: tuple[int, int, int]
    """The work, as a box. The work-groups that cover it are numbered along one axis."""
    share: tuple[int, int] = (1, 1)
    """How much of the box's first two sides one work-group takes."""
    group_size: int = 1
    when: int = 1
    """A truth of the sizes. The kernel is launched only for the shapes that meet it."""
    macros: Mapping[str, int] = field(default_factory=dict)
    fixed: Mapping[str, int] = field(default_factory=dict)
    """Numbers that are compiled in."""
    numbers: Mapping[str, int] = field(default_factory=dict)
    """Numbers that are arguments, so that other shapes use the same code."""
    steady: tuple[str, ...] = ()
    """Those of `numbers` that are worth compiling in, where that takes no further kernel."""
    number_type: str = "index"
    whole_vectors: bool = False
    """Whether all vectors are whole and aligned, provided that the buffers are aligned."""

    @property
    def sizes(self) -> list[int]:
        """All its numbers, apart from those that hold the bits of a float."""
        numbers = (value for name, value in self.numbers.items() if not name.endswith("_bits"))
        return [*self.extent, *numbers, *self.fixed.values()]

    def with_parameters(self, parameters: Sequence[int]) -> Dispatch:
        """The same, with the bits of each `Parameter` of its nest or epilogue."""
        bits = {f"p{position}_bits": value for position, value in enumerate(parameters)}
        return replace(self, numbers={**self.numbers, **bits}) if bits else self

    def with_constants(self, names: Sequence[str]) -> Dispatch:
        """The same, with these of its numbers compiled in."""
        fixed = {**self.fixed, **{name: self.numbers[name] for name in names}}
        numbers = {name: value for name, value in self.numbers.items() if name not in fixed}
        return replace(self, fixed=fixed, numbers=numbers, steady=())

    def halved(self) -> Dispatch:
        """The same in work-groups of half the size, for a kernel that has no tile."""
        share = max(self.share[0] // 2, 1), self.share[1]
        return replace(self, group_size=self.group_size // 2, share=share)

    def needs_table(self, limits: Limits) -> bool:
        if (len(self.operands) + 1) * _WORD > limits.argument_bytes:
            raise UnsupportedError(
                f"A kernel needs {len(self.operands)} buffers, and the OpenCL device passes it "
                f"{limits.argument_bytes // _WORD - 1} at most. Run this model on backend 'cpu'."
            )
        return (2 * len(self.operands) + len(self.numbers)) * _WORD > limits.argument_bytes

    def source(self, *, aligned: bool, wide: bool, table: bool = False) -> str:
        macros = {**self.macros, "GROUP": self.group_size}
        macros["ALIGNED"] = aligned and self.whole_vectors
        index = "long" if wide else "int"
        lines = [f"#define {name} {int(value)}" for name, value in macros.items()]
        lines += [f"typedef {index} index;", f"typedef u{index} uindex;", *self._task(table)]
        return "\n".join([*lines, kernel_file("prelude"), self.code])

    def _task(self, table: bool) -> list[str]:
        fields, values, parameters = [], [], []
        count = len(self.operands) + len(self.numbers)
        words = (f"words{'->' if table else '.'}w{at}" for at in range(count))
        for name, kind in self.operands.items():
            fields.append(f"global {kind} *{name};")
            parameters.append(f"global uchar *{name}_buffer")
            values.append(f"(global {kind} *)({name}_buffer + {next(words)})")
        fields += [f"{self.number_type} {name};" for name in self.numbers]
        values += words
        parameters.append("global const Words *words" if table else "const Words words")
        fields += [f"index {name};" for name in self.fixed]
        values += map(str, self.fixed.values())
        return [
            f"typedef struct {{ long {', '.join(f'w{at}' for at in range(count))}; }} Words;",
            f"typedef struct {{ {' '.join(fields)} }} Task;",
            f"#define TASK {{ {', '.join(values)} }}",
            f"#define PARAMETERS {', '.join(parameters)}",
        ]


@functools.cache
def kernel_file(name: str) -> str:
    return (resources.files("moorage_cl") / "_kernels" / f"{name}.cl").read_text("utf-8")


def ceil_div(size: int, part: int) -> int:
    """How many parts cover `size`."""
    return -(-size // part)


def groups_for(extent: Any, share: Any) -> Any:
    """The work-groups that cover a dispatch's extent. Its sides may be arrays, for many at once."""
    return (-extent[0] // share[0]) * (-extent[1] // share[1]) * extent[2]


def is_open(*sizes: int) -> bool:
    """Whether any of them is an expression."""
    return SymInt in map(type, sizes)


def multiples_of_4(*sizes: int) -> int:
    """The truth that all are multiples of 4."""
    return every(*(size % 4 == 0 for size in sizes))


def every(*truths: int) -> int:
    """`all`, decided in each run."""
    return functools.reduce(operator.and_, truths)


def equal(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether they are so for every shape."""
    return all(known(one == other) for one, other in zip(left, right, strict=True))


def stride_or(stride: int, usual: int) -> int:
    """An axis of size 1 may have a stride of 0."""
    return where(stride == 0, usual, stride)


def floor_power_of_2(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def ceil_power_of_2(value: int) -> int:
    return 1 << (max(value, 1) - 1).bit_length()


def group_size(limits: Limits, wanted: int) -> int:
    """A power of two, near `wanted`. CPU drivers compile again for each size, so there it is 1."""
    if limits.kind == "cpu":
        return 1
    return min(ceil_power_of_2(wanted), floor_power_of_2(limits.group_size), WIDEST_GROUP)


def vector_width(limits: Limits) -> int:
    return min(max(floor_power_of_2(limits.vector_width), 4), 16) if limits.kind == "cpu" else 4


def split_numbers(
    limits: Limits, steady: Mapping[str, int], varying: Mapping[str, int]
) -> tuple[Mapping[str, int], Mapping[str, int]]:
    """A dispatch's `fixed` and `numbers`. `steady` ones come from weights, not from the input.

    A GPU gains much from knowing them. A CPU gains little, and its driver compiles slowly.
    """
    fixed = {name: n for name, n in steady.items() if limits.kind != "cpu" and not is_open(n)}
    return fixed, {name: n for name, n in {**steady, **varying}.items() if name not in fixed}
