"""The fused kernels of transformers: softmax, layer normalisation and attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from moorage.plugins.compiler import Attention, LayerNorm, Softmax, View
from moorage.plugins.sizes import known
from moorage_cl._dispatch import (
    Dispatch,
    group_size,
    is_open,
    parts,
    quads,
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


@dataclass(frozen=True, slots=True)
class Rows:
    """Its buffers are the output, the input and the epilogue's extras."""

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
            whole_vectors=limits.kind != "cpu" and known(quads(columns)),
        )
        small, large = group_size(limits, 32), group_size(limits, 128)
        return Menu.of(*by_group_size(dispatch, small, large, columns <= 256))


@dataclass(frozen=True, slots=True)
class Attending:
    task: Attention

    @property
    def views(self) -> dict[str, View]:
        """Its buffers, by the kernel's names for them."""
        task = self.task
        views = {"output": task.output, "query": task.query, "key": task.key, "value": task.value}
        return views | ({"mask": task.mask} if task.mask else {})

    def menu(self, limits: Limits) -> Menu:
        task, size = self.task, group_size(limits, 128)
        batch, heads, queries, key_width = task.query.shape
        _, groups, keys, value_width = task.value.shape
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
        operands, extent = operand_types(self.views, task.epilogue), (queries, heads, batch)
        switches = {"MASKED": task.mask is not None, "ZERO_FOR_NAN": task.zero_for_nan}
        if limits.kind == "cpu":
            widths = {
                "WIDTH": vector_width(limits),
                "KEY_WIDTH": key_width,
                "VALUE_WIDTH": value_width,
            }
            code = vector_source(limits, operands, task.epilogue, "attention_direct")
            macros = widths | switches
            return Menu.of(
                Dispatch(
                    code=code, operands=operands, extent=extent, macros=macros, numbers=numbers
                )
            )
        vectors = (task.output, task.query, task.key, task.value)
        dispatch = Dispatch(
            code=vector_source(limits, operands, task.epilogue, "attention"),
            operands=operands,
            extent=extent,
            share=(parts(size, _LANES), 1),
            group_size=size,
            macros={
                "WIDTH": 4,
                "MOST_LANES": _LANES,
                "CARRY_EVERY": 0 if known(keys <= _FEW_KEYS) else _FEW_KEYS,
                "KEYS": keys_at_once(key_width, value_width, limits),
                "KEY_QUADS": key_width // 4,
                "VALUE_QUADS": value_width // 4,
                **switches,
            },
            numbers=numbers,
            whole_vectors=all(known(quads(*view.strides[:3])) for view in vectors),
        )
        return Menu.of(dispatch)


def keys_at_once(key_width: int, value_width: int, limits: Limits) -> int:
    """How many keys fit in local memory; 0 if the kernel cannot take heads of these widths."""
    if is_open(key_width, value_width):
        return 0
    if key_width % 4 or value_width % 4 or max(key_width, value_width) > _LARGEST_HEAD:
        return 0
    queries = parts(group_size(limits, 128), _LANES)
    for keys in (64, 32, 16, 8):
        floats = queries * (key_width + keys + 8 + _LANES) + keys * (key_width + value_width + 4)
        if 4 * floats <= limits.local_bytes:
            return keys
    return 0


def _bits(value: float) -> int:
    """A float, as one of a kernel's numbers."""
    return int(np.float32(value).view(np.int32))
