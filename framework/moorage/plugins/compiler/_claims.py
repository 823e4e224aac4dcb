"""What a code generator answers: claims in `prepare`, and launches in `specialise`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from moorage.graph.values import Dim
from moorage.memory import Span
from moorage.plugins.compiler._panels import PanelLayout
from moorage.plugins.compiler._status import Status
from moorage.plugins.compiler._storage import Storage
from moorage.plugins.compiler._tasks import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class Anchor:
    """A future task, as far as it is known before shapes are. A size may be symbolic or None."""

    kind: type[Task]
    input: tuple[Dim, ...]
    """[N, C, H, W] for a convolution or pool, [..., M, K] for a product, attention's query."""
    output: tuple[Dim, ...]
    weights: tuple[Dim, ...] = ()
    """[M, C / groups, KH, KW], all known, for a convolution; [..., K, N]; attention's value."""
    constant: bool = False
    """Whether the weights may be packed. For a product, they are then one [K, N] matrix."""
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    groups: int = 1
    exact: bool = False
    """Whether it sums whole numbers, which must stay whole: no Winograd, and no rounded factors."""
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    """The input's. It is int8 or uint8 only if `Compiler.task_dtypes` has that type and int32."""
    weight_range: tuple[int, int] | None = None
    """With an 8-bit input, the least and the greatest weight, each less its zero point.

    Such a convolution or product has constant weights, and its claim counts only with a `packing`.
    """
    storage: Storage | None = None
    """The form in which a `PanelLayout` can hold the weights: see `Compiler.weight_dtypes`."""
    features: frozenset[str] = frozenset()
    """What its task asks beyond the usual. See `Compiler.task_features`."""


@dataclass(frozen=True, slots=True)
class Packing:
    """The array that `Compiler.pack_weights` will make of an anchor's constant weights."""

    shape: tuple[int, ...]
    note: Hashable
    """Plain data that says how. Tasks carry it as `packing`."""
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))

    @classmethod
    def of(cls, layout: PanelLayout) -> Packing:
        """For an anchor that has a `storage`. The compiler packs these weights itself."""
        return cls((layout.nbytes,), layout, np.dtype(np.uint8))


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """The terms on which a backend has a tuned kernel for an anchor."""

    reads: Literal["row_major", "channels_last", "any"] = "channels_last"
    """The dense layout of a convolution's or pool's input. With "any", see its strides."""
    writes: Literal["row_major", "channels_last"] = "channels_last"
    """The layout of a convolution's or pool's output."""
    packing: Packing | None = None
    """With this, no task of the anchor may be declined, as the plain weights are not kept."""
    epilogue: bool = True
    """If False, the epilogue has nothing to do, and even a bias is added by a nest."""
    epilogue_dtypes: frozenset[str] = frozenset()
    """NumPy's names of the types beside float32 that the epilogue's values and extras may have."""
    reads_float16: bool = False
    """Whether each input of floats may be float16, as its `View.dtype` says. Sums stay float32."""
    rounds_output: bool = False
    """Whether a float32 result that only this program reads is to be stored as float16.

    The epilogue then ends in a cast, so `epilogue_dtypes` must have that type.
    """
    wide_output: bool = False
    """Whether a channels-last output may be some channels of a wider one: a Concat's result.

    Pixels are then `output.strides[3]` elements apart, and the epilogue has no full extra.
    """
    strided_weights: bool = False
    """Whether a convolution's run-time weights may have any strides, negative ones too.

    A kernel that packs them in each run can say so, and is then spared a row-major copy.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """One call of one kernel. It is the `data` of every step, but for the two ends of a loop."""

    kernel: Any
    """A `Nest`, or whatever plain data the backend put here in `Compiler.launches`."""
    buffers: tuple[str, ...]
    """The kernel's memory: the buffers of the task's views, its epilogue's, and temporaries."""
    arguments: tuple[int, ...] = ()
    temporaries: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each temporary that this launch is the first to use, by any unused name.

    It holds junk at first, and keeps its contents for the task's later launches.
    """
    in_place: tuple[str, ...] = ()
    """Buffers on which the output may lie, if they are laid out like it.

    The kernel reads each of their elements before it first writes there, and not afterwards.
    """
    label: str = ""
    """For profiles. The operators' names are put before it."""
    dtype: str = "float32"
    """For reports: NumPy's name of the narrowest type that the kernel multiplies."""
    offsets: tuple[int, ...] = ()
    """Set by the compiler: where the kernel's memory starts in each buffer, in bytes."""

    def spans(self, memory: Mapping[str, Span]) -> tuple[Span, ...]:
        """In `bind`: the memory of each of `buffers`, aligned to its element at least."""
        spans = (memory[name] for name in self.buffers)
        pairs = zip(spans, self.offsets, strict=True)
        return tuple(Span(s.region, s.offset + skip, s.size - skip) for s, skip in pairs)


@dataclass(frozen=True, slots=True)
class Compiled:
    """The `data` of every program."""

    options: Mapping[str, Any]
    """Those that `prepare` was given."""
    status: Status | None
