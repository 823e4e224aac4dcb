"""Memory outside the arenas that a run reads and writes: a binding's tensors, and a state's."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from moorage.compilation.compiled import StateTensor, Variant
from moorage.errors import InputError
from moorage.graph.values import Tensor
from moorage.memory import Region, Span


class Port(NamedTuple):
    """A caller's tensor, bound to an input or an output."""

    tensor: Tensor
    span: Span
    in_place: Mapping[str, Region]
    """By backend. Any other one gets a copy, in each run."""
    variable_size: bool = False
    """Whether it is an output whose size the data decides, and so may fill only its start."""

    def check(self, shape: tuple[int, ...]) -> None:
        if self.variable_size and math.prod(shape) > math.prod(self.tensor.dims):
            raise InputError(
                f"Output {self.tensor.name!r} has the shape {list(shape)} in this run, but the "
                f"tensor bound to it has room for only {list(self.tensor.dims)}. Bind a larger one."
            )
        if not self.variable_size and shape != self.tensor.shape:
            raise InputError(
                f"Output {self.tensor.name!r} has the shape {list(shape)}, "
                f"but the tensor bound to it has {list(self.tensor.dims)}."
            )


class StatePort(NamedTuple):
    """The slot of a state tensor that a run reads, or the one that it writes."""

    tensor: StateTensor
    span: Span
    room: tuple[int, ...]
    """Its stored shape, with the state's capacity along the axis on which it grows."""

    def check(self, shape: tuple[int, ...]) -> None:
        tensor, room, axis = self.tensor, self.room, self.tensor.stored_axis
        if tensor.kind.grows and len(shape) == len(room):
            if shape[axis] > room[axis]:
                raise InputError(
                    f"The state is full: this run would bring it to a length of {shape[axis]}, "
                    f"and its capacity is {room[axis]}. Truncate it, or make a larger one."
                )
            room = (*room[:axis], shape[axis], *room[axis + 1 :])
        if shape != room:
            raise InputError(
                f"Output {tensor.output!r} would have the shape {list(shape)}, but the state has "
                f"{list(room)} for it. Fix its open sizes with `dims`, or with `initial`."
            )


class CacheKey:
    """What a workspace keeps a bound variant under. It dies with the ports or the variant."""


class Ports:
    """Tensors by name. Variants that are bound to them are cached while this lives."""

    def __init__(
        self, ports: Mapping[str, Port], state: Mapping[str, StatePort] = MappingProxyType({})
    ) -> None:
        self.by_name, self.state = ports, state
        self.spans = {name: port.span for name, port in state.items() if name == port.tensor.name}
        """Where a run finds the state's inputs."""
        self.keys: weakref.WeakKeyDictionary[Variant, CacheKey] = weakref.WeakKeyDictionary()
