"""How the integer kernels multiply: several levels by as many weights in each 32-bit lane."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from moorage.plugins.compiler import Convolution, MatMul
from moorage_cpu._jit import dots, functions
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.targets import Target
from moorage_cpu._jit.values import BYTE, INT32, DType, Value


def terms_for(weight_range: tuple[int, int], target: Target) -> int:
    """4 if the target's sums of four products of bytes are exact for these weights, and else 2."""
    low, high = (-64, 64) if dots.saturates(target) else (-128, 127)
    return 4 if low <= weight_range[0] and weight_range[1] <= high else 2


@dataclass(frozen=True, slots=True)
class Dot:
    """The dot product that a kernel uses.

    A lane holds four bytes or two int16.

    An instruction takes levels of one sign. Those of the other have their top bit *flipped*, and so
    has their zero point, which leaves the differences as they were.
    """

    terms: int
    flips: bool

    @classmethod
    def of(cls, terms: int, dtype: DType, target: Target) -> Dot:
        return cls(terms, dtype != _taken(terms, target))

    @property
    def dtype(self) -> DType:
        """That of a weight in a register."""
        return np.dtype(f"i{4 // self.terms}")

    def add(self, sums: Value, levels: Value, weights: Value) -> Value:
        return (dots.add_quads if self.terms == 4 else dots.add_pairs)(sums, levels, weights)

    def operands(self, levels: Value) -> Value:
        """Bytes of the input, as `add` takes them."""
        flipped = levels ^ 0x80 if self.flips else levels
        return flipped if self.terms == 4 else flipped.convert("zext", dots.INT16)

    def zero(self, k: Builder, position: int, given: Value) -> tuple[Value, Value]:
        """The input's zero point as a byte of the input, and as the int32 that `add` sees."""
        byte = k.select(given > 0, k.buffer(position, BYTE).load(), 0)
        seen = (byte ^ 0x80 if self.flips else byte).convert(
            "bitcast", _taken(self.terms, k.target)
        )
        return byte, functions.cast(seen, INT32)


def zero_buffer(task: Convolution | MatMul) -> str:
    """Without a zero point, the input stands in for it, and `Dot.zero` ignores what it reads."""
    return (task.zero or task.input).buffer


def _taken(terms: int, target: Target) -> DType:
    return dots.left_bytes(target) if terms == 4 else BYTE
