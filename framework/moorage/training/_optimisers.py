"""The rules by which weights follow their gradients. They are PyTorch's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeAlias

from moorage.errors import InputError


class Update(NamedTuple):
    """An optimiser as a node of the graph."""

    op: str
    attributes: Mapping[str, float]
    variables: tuple[str, ...]
    """What it keeps for each weight."""


@dataclass(frozen=True)
class SGD:
    """Gradient descent. With `momentum`, it keeps a velocity for each weight."""

    lr: float
    momentum: float = 0.0

    def __post_init__(self) -> None:
        _check("lr", self.lr, math.inf)
        _check("momentum", self.momentum, 1)

    def _update(self) -> Update:
        variables = ("velocity",) if self.momentum else ()
        return Update("SGDStep", {"momentum": float(self.momentum)}, variables)

    def _rates(self, step: int) -> tuple[float, ...]:
        return (self.lr,)


@dataclass(frozen=True)
class Adam:
    """Adam. It keeps two moments for each weight."""

    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        _check("lr", self.lr, math.inf)
        _check("eps", self.eps, math.inf)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"`betas` is a pair such as (0.9, 0.999), not {self.betas!r}.")
        for beta in self.betas:
            _check("betas", beta, 1)

    def _update(self) -> Update:
        fast, slow = map(float, self.betas)
        attributes = {"beta1": fast, "beta2": slow, "epsilon": float(self.eps)}
        return Update("AdamStep", attributes, ("mean", "square"))

    def _rates(self, step: int) -> tuple[float, ...]:
        """`step` counts from 1."""
        fast, slow = (1 - beta**step for beta in self.betas)
        return (self.lr / fast, 1 / math.sqrt(slow))


Optimiser: TypeAlias = SGD | Adam


def _check(name: str, value: object, limit: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise InputError(f"`{name}` must be at least 0 and less than {limit}, not {value!r}.")
