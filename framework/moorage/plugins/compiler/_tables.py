"""Gathers rows from a table in panels: a narrow one, or one that a product shares."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from moorage.graph.formula import Axis, Call, Formula, Load
from moorage.graph.operators.terms import FLOAT16, FLOAT32, INT32, UINT8, Term, call, checked
from moorage.graph.values import Node, Tensor
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._panels import WORD_BYTES, PanelLayout
from moorage.plugins.compiler._strides import StridedView
from moorage.plugins.compiler._units import Lookup

_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)
_IN_MEMORY: dict[str, np.dtype[Any]] = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": _UINT16}

_Field = Callable[[np.dtype[Any], Term], Term]


def table_of(node: Node) -> Tensor | None:
    """The constant matrix of floats whose rows a node gathers."""
    table = node.input(0) if (node.domain, node.op) == ("", "Gather") else None
    if table is None or not table.constant or table.dtype not in (FLOAT32, FLOAT16):
        return None
    by_rows = len(table.dims) == 2 and node.attributes.get("axis", 0) in (0, -2)
    return table if by_rows and table.nbytes else None


def look_up(unit: Lookup, builder: ProgramBuilder, target: StridedView) -> None:
    layout, indices = unit.layout, builder.place(unit.reads[0])
    places = {"rows": target, "indices": indices}
    axes = tuple(itertools.starmap(Axis, enumerate(target.shape)))
    row = checked(Term(Load("indices", axes[:-1], indices.dtype)), layout.columns)

    def field(dtype: np.dtype[Any], offset: Term) -> Term:
        """The row's element among those that lie side by side, this many bytes into its panel."""
        size = dtype.itemsize
        places[dtype.name] = StridedView(unit.stored, dtype, (layout.nbytes // size,), (1,))
        start = row // layout.width * (layout.panel_bytes // size) + row % layout.width
        return Term(Load(dtype.name, ((start + offset // size).expr,), dtype))

    value = _weight(layout, field, Term(axes[-1])).to(target.dtype)
    builder.run(Formula("rows", axes, axes, value.expr), places, layout.storage.dtype)


def _weight(layout: PanelLayout, field: _Field, step: Term) -> Term:
    storage = layout.storage
    if not storage.quantised:
        return _float(field, storage.dtype, step * (layout.width * storage.bits // 8))
    record = step // storage.block * layout.record_bytes
    line = step % storage.block // layout.steps * (layout.width * WORD_BYTES)
    word = field(_UINT32, record + layout.words_offset + line)
    shift = (step % layout.steps * storage.bits).to(_UINT32)
    level = (call("shr", word, shift) & 2**storage.bits - 1).to(INT32)
    zero = field(UINT8, record + layout.zeros_offset).to(INT32) if storage.zeros else storage.middle
    centred: Term = level - zero
    return centred.to(FLOAT32) * _float(field, storage.scales, record)


def _float(field: _Field, dtype: str, offset: Term) -> Term:
    value = field(_IN_MEMORY[dtype], offset)
    if dtype != "bfloat16":
        return value.to(FLOAT32)
    return Term(Call("bitcast", (call("shl", value.to(_UINT32), 16).expr,), FLOAT32))
