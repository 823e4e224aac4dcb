"""The fused kernels of transformers: softmax, layer normalisation and attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from moorage.plugins.compiler import Attention, LayerNorm, Softmax, View
from moorage.plugins.sizes import known
from moorage_cl._dispatch import (
    Dispatch,
    ceil_div,
    floor_power_of_2,
    group_size,
    is_open,
    multiples_of_4,
    vector_width,
)
from moorage_cl._menus import Menu, by_group_size
from moorage_cl._vectors import operand_types, vector_source

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_LANES = 8
_FEW_KEYS = 256
"""Up to this many, the sums need no carry."""
_LARGEST_HEAD = 256
_LARGEST_HEAD_ON_CORES = 128
_GROUP_ON_CORES = 128
_SINGLE_ITEM_BYTES = 32
"""More than the local memory that `attention_single.cl` takes for each work-item."""


@dataclass(frozen=True, slots=True)
class RowsJob:
    """A softmax or a normalisation.

    Its buffers are the output, the input and the epilogue's extras.
    """

    task: Softmax | LayerNorm

    def menu(self, limits: Limits) -> Menu:
        task = self.task
        rows, columns = task.input.shape
        numbers = {"columns": columns}
        if isinstance(task, LayerNorm):
            numbers["epsilon_bits"] = _bits(task.epsilon)
        operands = operand_types({"output": task.output, "input": task.input}, task.epilogue)
        dispatch = Dispatch(
            code=vector_source(limits, operands, task.epilogue, "rows"),
            operands=operands,
            extent=(rows, 1, 1),
            macros={
                "WIDTH": vector_width(limits),
                "SOFTMAX": isinstance(task, Softmax),
                "CENTRED": isinstance(task, LayerNorm) and task.centred,
            },
            numbers=numbers,
            whole_vectors=limits.kind != "cpu" and known(multiples_of_4(columns)),
        )
        small = group_size(limits, 32)
        large = group_size(limits, 64 if known(columns <= 1024) else 128)
        return Menu.of(*by_group_size(dispatch, small, large, columns <= 256))


@dataclass(frozen=True, slots=True)
class AttentionJob:
    """An attention, in one kernel."""

    task: Attention

    @property
    def views(self) -> dict[str, View]:
        """Its buffers, by the kernel's names for them."""
        task = self.task
        views = {"output": task.output, "query": task.query, "key": task.key, "value": task.value}
        return views | ({"mask": task.mask} if task.mask else {})

    @property
    def _widths(self) -> dict[str, int]:
        return {"KEY_WIDTH": self.task.key.shape[3], "VALUE_WIDTH": self.task.value.shape[3]}

    @property
    def _has_one_query(self) -> int:
        """The truth that each head has one query, as in a decoder's step.

        Where queries and keys are always as many, it is false, which saves building that kernel.
        """
        queries, keys = self.task.query.shape[2], self.task.key.shape[2]
        return 0 if known(queries == keys) else queries == 1

    def uses_cores(self, limits: Limits) -> bool:
        task, widths = self.task, self._widths.values()
        halves = all(view.dtype == np.float16 for view in (task.query, task.key, task.value))
        fits = all(width % 16 == 0 and width <= _LARGEST_HEAD_ON_CORES for width in widths)
        return limits.tensor_cores and halves and fits and not known(self._has_one_query)

    def menu(self, limits: Limits) -> Menu:
        if limits.kind == "cpu":
            macros = {"WIDTH": vector_width(limits), **self._widths}
            return Menu.of(self._dispatch(limits, macros, "attention_direct"))
        one = self._has_one_query
        many = self._on_cores(limits) if self.uses_cores(limits) else self._tiled(limits)
        return Menu.of(replace(many, when=one == 0), replace(self._single(limits), when=one))

    def _on_cores(self, limits: Limits) -> Dispatch:
        dispatch = self._dispatch(limits, {"WIDTH": 4, **self._widths}, "warps", "attention_cores")
        return self._grouped(dispatch, _GROUP_ON_CORES, queries=_GROUP_ON_CORES // 2, run=8)

    def _tiled(self, limits: Limits) -> Dispatch:
        macros = {
            **self._quads,
            "MAX_LANES": _LANES,
            "CARRY_EVERY": 0 if known(self.task.key.shape[2] <= _FEW_KEYS) else _FEW_KEYS,
            "KEYS": keys_at_once(self._widths["KEY_WIDTH"], self._widths["VALUE_WIDTH"], limits),
        }
        size, dispatch = group_size(limits, 128), self._dispatch(limits, macros, "attention")
        return self._grouped(dispatch, size, queries=ceil_div(size, _LANES), run=4)

    def _single(self, limits: Limits) -> Dispatch:
        dispatch = self._dispatch(limits, self._quads, "attention_single")
        size = group_size(limits, floor_power_of_2(limits.local_bytes // _SINGLE_ITEM_BYTES))
        return self._grouped(dispatch, size, queries=1, run=4)

    @property
    def _quads(self) -> dict[str, int]:
        key_width, value_width = self._widths.values()
        return {"WIDTH": 4, "KEY_QUADS": key_width // 4, "VALUE_QUADS": value_width // 4}

    def _grouped(self, dispatch: Dispatch, size: int, *, queries: int, run: int) -> Dispatch:
        """A work-group of `size` takes so many `queries`, and loads `run` elements at once."""
        vectors = (view for name, view in self.views.items() if name != "mask")
        whole = all(known(stride % run == 0) for view in vectors for stride in view.strides[:3])
        return replace(dispatch, share=(queries, 1), group_size=size, whole_vectors=whole)

    def _dispatch(self, limits: Limits, macros: Mapping[str, int], *files: str) -> Dispatch:
        task = self.task
        batch, heads, queries, _ = task.query.shape
        _, groups, keys, _ = task.value.shape
        numbers = {
            "heads": heads,
            "members": heads // groups,
            "queries": queries,
            "keys": keys,
            "scale_bits": _bits(task.scale),
        }
        for name, view in self.views.items():
            axes = (f"{name}_batch", f"{name}_head", f"{name}_line")
            numbers |= zip(axes, view.strides[:3], strict=True)
        operands = operand_types(self.views, task.epilogue)
        return Dispatch(
            code=vector_source(limits, operands, task.epilogue, "attention_common", *files),
            operands=operands,
            extent=(queries, heads, batch),
            macros={**macros, "MASKED": task.mask is not None, "ZERO_FOR_NAN": task.zero_for_nan},
            numbers=numbers,
        )


def keys_at_once(key_width: int, value_width: int, limits: Limits) -> int:
    """How many keys fit in local memory; 0 if the kernel cannot take heads of these widths."""
    if is_open(key_width, value_width):
        return 0
    if key_width % 4 or value_width % 4 or max(key_width, value_width) > _LARGEST_HEAD:
        return 0
    queries = ceil_div(group_size(limits, 128), _LANES)
    for keys in (64, 32, 16, 8):
        floats = queries * (key_width + keys + 8 + _LANES) + keys * (key_width + value_width + 4)
        if 4 * floats <= limits.local_bytes:
            return keys
    return 0


def _bits(value: float) -> int:
    """A float, as one of a kernel's numbers."""
    return int(np.float32(value).view(np.int32))
