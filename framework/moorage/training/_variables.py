"""What training changes: the weights, and a *region* like theirs for each optimiser variable."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from moorage.compilation.compiled import StateKind, StateTensor
from moorage.graph.edit import Names
from moorage.graph.values import Array
from moorage.training._model import Weight

TRAINABLE = "trainable"
_FLOAT32 = np.dtype(np.float32)


class Store(Protocol):
    """The state that holds them, by their tensors' names."""

    def read(self, name: str) -> Array: ...

    def write(self, name: str, value: Array) -> None: ...


def state_tensors(
    weights: Sequence[Weight], variables: Sequence[str], taken: Iterable[str]
) -> dict[str, list[StateTensor]]:
    """By region, each weight's variable, with names that are not `taken`."""
    names = Names(taken)

    def tensor(weight: Weight, suffix: str | None) -> StateTensor:
        name = names.fresh(f"{weight.name}:{suffix}") if suffix else weight.name
        output = names.fresh(f"{name}:updated")
        return StateTensor(name, output, _FLOAT32, weight.stored_shape, StateKind.OVERWRITTEN, None)

    own = [tensor(weight, "stored" if weight.axes else None) for weight in weights]
    return {"weights": own} | {each: [tensor(w, each) for w in weights] for each in variables}


class Variables:
    """A trainer's weights and optimiser variables, in the model's own layout."""

    def __init__(
        self, store: Store, weights: Sequence[Weight], regions: Mapping[str, Sequence[StateTensor]]
    ) -> None:
        self._store, self.regions = store, tuple(regions)
        self.weights = {weight.name: weight for weight in weights}
        self._tensors = [dict(zip(self.weights, each, strict=True)) for each in regions.values()]

    def read(self, name: str, region: int) -> Array:
        stored, axes = self._store.read(self._tensors[region][name].name), self.weights[name].axes
        return stored.transpose(np.argsort(axes)).copy() if axes else stored

    def write(self, name: str, region: int, value: Array) -> None:
        stored = value.transpose(self.weights[name].axes or range(value.ndim))
        self._store.write(self._tensors[region][name].name, stored)
