"""`prepare`: fuses a subgraph, settles what can be known of layouts, and declares constants."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from moorage.graph.values import Subgraph, Tensor
from moorage.plugins._program import Constant, Prepared
from moorage.plugins.compiler._chains import dtype_of
from moorage.plugins.compiler._fusion import Fuser
from moorage.plugins.compiler._rotations import with_rotations
from moorage.plugins.compiler._strides import Order
from moorage.plugins.compiler._units import FusedSubgraph, Joined, Tuned, Unit

_MAX_CONCAT_DEPTH = 100
"""How many Concats may lie one inside another."""


def prepare(subgraph: Subgraph, fuser: Fuser, options: Mapping[str, Any]) -> Prepared:
    outputs = {tensor.name: tensor for tensor in subgraph.outputs}
    units = fuser.units(with_rotations(subgraph.nodes, outputs), outputs)
    read = (*(tensor for unit in units for tensor in unit.reads), *subgraph.outputs)
    plain = {t.name: _unpacked(t, outputs) for t in read if t.constant and t.nbytes}
    schedule = FusedSubgraph(
        units=units,
        outputs=outputs,
        constants={name: constant.name for name, constant in plain.items()},
        preferred_orders=_preferred_orders(units),
        concats=_concats_by_part(units, outputs),
        options=options,
    )
    constants = (*plain.values(), *fuser.stored.values(), *fuser.panel_constants.constants.values())
    return Prepared(constants=constants, data=schedule)


def _unpacked(tensor: Tensor, outputs: Collection[str]) -> Constant:
    name = f"{tensor.name}@constant" if tensor.name in outputs else tensor.name
    return Constant(name=name, source=tensor.name, shape=tensor.dims, dtype=dtype_of(tensor))


def _preferred_orders(units: Sequence[Unit]) -> dict[str, Order]:
    tuned = (unit for unit in reversed(units) if isinstance(unit, Tuned))
    preferred_orders = (
        (unit.pattern.inputs[0].name, unit.pattern.reads(unit.claim)) for unit in tuned
    )
    return {name: order for name, order in preferred_orders if order}


def _concats_by_part(units: Sequence[Unit], outputs: Collection[str]) -> dict[str, Joined]:
    """A part of a Concat is made in place, unless a tuned kernel would need it gathered again."""
    tuned = (unit for unit in units if isinstance(unit, Tuned))
    apart = {tensor.name for unit in tuned for tensor in unit.reads}.union(outputs)
    concats: dict[str, Joined] = {}
    depths: Counter[str] = Counter()
    for unit in reversed(units):
        if isinstance(unit, Joined) and depths[unit.output.name] < _MAX_CONCAT_DEPTH:
            for part in unit.reads:
                if part.name not in apart:
                    concats[part.name] = unit
                    depths[part.name] = depths[unit.output.name] + 1
    return concats
