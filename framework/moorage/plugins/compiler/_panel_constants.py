"""The constants of a subgraph that are packed in a `PanelLayout`, each of them once."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from moorage.errors import PluginError
from moorage.graph.values import Array
from moorage.plugins._program import Constant
from moorage.plugins.compiler._claims import Anchor, Claim, Packing
from moorage.plugins.compiler._panels import PanelLayout, packed
from moorage.plugins.compiler._patterns import Pattern
from moorage.plugins.compiler._storage import Storage, Weights
from moorage.plugins.compiler._tables import table_of
from moorage.plugins.compiler._units import Lookup, Single, Unit

_TABLE_WIDTH = 4
"""The narrowest panel, which keeps a row's elements closest together."""


@dataclass(frozen=True, slots=True)
class PanelConstant:
    """How one such constant is made."""

    weights: Weights = field(compare=False)
    """Not compared: the constant's name says which they are, and two branches may share one."""
    layout: PanelLayout

    def pack(self, value: Array) -> Array:
        if self.weights.storage.dtype == "float32":
            with np.errstate(over="ignore"):
                value = np.asarray(value, self.layout.storage.dtype)
        return packed(self.layout, self.weights.matrix(value), self.weights.parameters())


class PanelConstants:
    """One subgraph's constants in panels. Tied weights share one."""

    def __init__(self, dtypes: Collection[str]) -> None:
        """`dtypes` is `Compiler.weight_dtypes`."""
        self._dtypes = dtypes
        self._packed: dict[str, PanelConstant] = {}
        self.constants: dict[str, Constant] = {}

    def offer(self, pattern: Pattern) -> tuple[Anchor, Weights | None]:
        """A pattern's anchor, with the storage of its weights if they can lie in panels."""
        anchor = pattern.anchor()
        wanted = self._dtypes and anchor.constant and anchor.dtype.kind == "f"
        weights = pattern.stored_weights(self._dtypes) if wanted else None
        return replace(anchor, storage=weights.storage) if weights else anchor, weights

    def add(self, weights: Weights | None, claim: Claim) -> str | None:
        """The constant that holds a claim's weights, if it wants them in a `PanelLayout`."""
        layout = claim.packing.note if claim.packing else None
        if not isinstance(layout, PanelLayout):
            return None
        if weights is None or not _holds(layout, weights):
            raise PluginError(f"The backend asked for {layout}, which does not fit its anchor.")
        return self._add(weights, layout)

    def lookup(self, unit: Unit) -> Lookup | None:
        """The unit as a `Lookup`, if it gathers from a table that is tied, or is stored narrow."""
        table = table_of(unit.nodes[0]) if self._dtypes and isinstance(unit, Single) else None
        if table is None:
            return None
        weights = Weights.of(table, 0, self._dtypes)
        whole = ((name, s) for name, s in self._packed.items() if s.layout.groups == 1)
        name = next((name for name, packed in whole if packed.weights.equals(weights)), None)
        if name is None and weights.storage.bits < 8 * table.nbytes // np.prod(table.dims):
            name = self._add(weights, PanelLayout(weights.storage, 1, *weights.shape, _TABLE_WIDTH))
        return Lookup((unit.nodes[0],), name, self._packed[name].layout) if name else None

    def _add(self, weights: Weights, layout: PanelLayout) -> str:
        how = hashlib.blake2b(repr((weights.key, layout)).encode(), digest_size=6).hexdigest()
        name, packing = f"{weights.values.name}@{how}", Packing.of(layout)
        self._packed[name] = PanelConstant(weights, layout)
        self.constants[name] = Constant(
            name=name,
            source=weights.values.name,
            shape=packing.shape,
            dtype=packing.dtype,
            packing=self._packed[name],
        )
        return name


def _holds(layout: PanelLayout, weights: Weights) -> bool:
    """A backend may decline to be coarse, or round float32 to float16, but change nothing else."""
    rounded = (weights.storage, layout.storage) == (Storage(), Storage("float16"))
    stored = replace(layout.storage, coarse=weights.storage.coarse) == weights.storage
    sized = (layout.groups * layout.columns, layout.depth) == weights.shape
    return (stored or rounded) and sized and layout.width > 0 and layout.width % _TABLE_WIDTH == 0
