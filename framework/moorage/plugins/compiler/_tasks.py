"""What a tuned kernel is asked to do: sized, hashable, and free of the model's names.

No tensor of a task is empty. All elements are float32, except for a generator that declares
others in `Compiler.task_dtypes`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from moorage.graph.meaning import Window
from moorage.graph.operators.terms import FLOAT32
from moorage.plugins.compiler._nest import Digested, Instruction


@dataclass(frozen=True, slots=True)
class View:
    """Where a tensor's elements lie.

    Element `i` lies `sum(i * strides)` elements into a buffer. A stride of 0 broadcasts.

    The stride of an axis of size 1 is the one that it would have if it were longer, or 0.
    """

    buffer: str
    """What a `Launch` calls it."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Empty for packed weights, whose arrangement only the backend knows."""
    dtype: np.dtype[Any] = FLOAT32


Extra: TypeAlias = Literal["scalar", "channel", "full"]
"""One element; a dense one for each channel; or one for each of the output's, laid out like it.

The channel is axis 1 for `Convolution` and `Pool`, and the last axis for the other tasks.
"""


@dataclass(frozen=True, eq=False, kw_only=True)
class Epilogue(Digested):
    """What is done to each result before it is stored: bias, scale, residual, activation.

    `body` holds only `Given`, `Number` and `Apply`. Its values are float32 or bool, and `result`
    is float32, unless the claim allows other `epilogue_dtypes`. With nothing to do, it is a lone
    `Given`.
    """

    extras: tuple[Extra, ...]
    body: tuple[Instruction, ...]
    result: int

    @property
    def dtype(self) -> np.dtype[Any]:
        """The result's, which is the output's."""
        return next(line.dtype for line in self.body if line.id == self.result)

    @property
    def buffers(self) -> tuple[str, ...]:
        """What a `Launch` calls the extras."""
        return tuple(f"extra{position}" for position in range(len(self.extras)))

    @property
    def residuals(self) -> tuple[str, ...]:
        """The buffers of the full extras: most kernels can offer them as `Launch.in_place`."""
        pairs = zip(self.buffers, self.extras, strict=True)
        return tuple(buffer for buffer, extra in pairs if extra == "full")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Task:
    """What every task has."""

    output: View
    epilogue: Epilogue
    packing: object = None
    """The `note` of the claim's `Packing`, if it has one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Convolution(_Task):
    """A convolution of images.

    [N, C, H, W] with weights [M, C / groups, KH, KW] gives [N, M, OH, OW]. Bias is an extra.

    Shapes are in that order whatever the layout. Weights that are not packed are row-major,
    unless the claim has `strided_weights`.
    """

    input: View
    weights: View
    window: Window
    groups: int
    exact: bool = False
    """As `Anchor.exact`."""
    zero: View | None = None
    """The one zero point of an 8-bit input, in its type; None for 0.

    The epilogue is then given exact int32 sums of `(input - zero) * weights`. Padding adds nothing.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class MatMul(_Task):
    """A batch of matrix products.

    [B, M, K] by [B, K, N] gives a row-major [B, M, N]. Bias is an extra.

    A batch stride may be 0. In each factor, one of the other two strides is 1: a transposed
    factor is one whose last stride is not. Where `weights` is one matrix and the rows of `input`
    are evenly spaced, B is 1. Packed weights are always one matrix, with a row-major `input`.
    """

    input: View
    weights: View
    zero: View | None = None
    """As `Convolution.zero`."""
    exact: bool = False
    """As `Anchor.exact`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool(_Task):
    """A pool over a window.

    [N, C, H, W] gives [N, C, OH, OW]. A global pool has a window as large as its input.

    The part of the padding that is `window.overhang` never counts. An 8-bit input is read as
    float32.
    """

    input: View
    window: Window
    function: Literal["max", "mean", "padded_mean"]
    """`mean` divides by the taps inside the input, `padded_mean` by those inside its padding."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Softmax(_Task):
    """The softmax of each row of a row-major [rows, columns]."""

    input: View


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerNorm(_Task):
    """A normalisation of rows.

    `(x - mean) / sqrt(variance + epsilon)` along each row of a row-major [rows, columns].

    Scale and bias are extras.
    """

    input: View
    epsilon: float
    centred: bool = True
    """If not, the mean counts as 0: an RMS norm. Only with the feature "rms"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention(_Task):
    """Scaled dot-product attention.

    `softmax(scale * query @ key.T + mask) @ value`, for each batch entry and head.

    `query` is [B, H, S, D], `key` [B, H, T, D], `value` [B, H, T, E] and `output` [B, H, S, E].
    Their last strides are 1, and the others anything. The epilogue has nothing to do, but to round
    to float16 where the claim allows that.

    With the feature "shared_heads", `key` and `value` may have G heads. Each then serves H / G
    neighbouring heads of the query.
    """

    query: View
    key: View
    value: View
    mask: View | None
    """[B, H, S, T]. Its last stride is 1, and the others are often 0. It may hold -inf."""
    scale: float
    zero_for_nan: bool = False
    """Whether a query whose softmax is NaN gives zeros. Only with the feature of this name."""


Task: TypeAlias = Convolution | MatMul | Pool | Softmax | LayerNorm | Attention
