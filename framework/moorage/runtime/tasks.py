"""What a run does between the calls of its programs, and the context that all its tasks share."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from moorage.compilation.compiled import ArenaKey, Variant
from moorage.graph.values import Array, Tensor
from moorage.memory import Region, Span
from moorage.memory._lease import Lease
from moorage.memory._sizes import format_size
from moorage.memory._supply import Supply
from moorage.memory._transfers import Value, fetch, put


@dataclass(frozen=True)
class Unplanned:
    """A tensor that the last run took from the allocator."""

    tensor: str
    backend: str
    nbytes: int
    reason: str

    def __str__(self) -> str:
        return f"{self.tensor!r}, {format_size(self.nbytes)} on {self.backend}: {self.reason}"


@dataclass(slots=True)
class RunContext:
    """What one run holds outside its arenas, and what it had to do on the way."""

    inputs: Mapping[str, Tensor]
    values: dict[str, Value]
    held: dict[str, Tensor] = field(default_factory=dict)
    """The tensors behind the values that are neither inputs nor arrays."""
    leases: list[Lease] = field(default_factory=list)
    unplanned: list[Unplanned] = field(default_factory=list)
    specialised: int = 0
    compiled: int = 0
    written: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The new shapes of the state tensors that it writes in place, by their inputs' names."""
    reserved: dict[ArenaKey, int] = field(default_factory=dict)
    """What its arenas are to have for the sake of later runs, if the allocator has that."""
    finish: Callable[[Variant, RunContext], None] | None = None
    """Called with the last variant once all has gone well, while the run still holds its memory."""
    wanted: Sequence[str] | None = None
    """The outputs that the caller asked for, if not all."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Those of the outputs that are bound to tensors which may be larger."""
    unwanted: Container[str] = ()
    """In the last stage, the tensors that only the other outputs need."""

    def tensor(self, name: str) -> Tensor:
        if isinstance(value := self.values[name], Span):
            return self.held.get(name) or self.inputs[name]
        return Tensor(name, value.dtype, value.shape)

    def note(self, tensor: Tensor, span: Span) -> None:
        self.held[tensor.name], self.values[tensor.name] = tensor, span

    def hold(self, tensor: Tensor, value: Value, supply: Supply, reason: str) -> None:
        """Keep a copy of the value, in a block of its own, until the run ends."""
        self.leases.append(supply.lease(tensor.nbytes, f"unplanned tensor {tensor.name!r}"))
        self.note(tensor, span := self.leases[-1].span(0, tensor.nbytes))
        put(value, span, tensor.nbytes)
        self.unplanned.append(Unplanned(tensor.name, supply.opener.backend, tensor.nbytes, reason))


Task: TypeAlias = Callable[[RunContext], object]


def set_value(name: str, value: Array, context: RunContext) -> None:
    context.values[name] = value


def set_state_shapes(shapes: Mapping[str, tuple[int, ...]], context: RunContext) -> None:
    context.written.update(shapes)


def set_output_shape(name: str, shape: tuple[int, ...], context: RunContext) -> None:
    context.shapes[name] = shape


def draw_key(name: str, context: RunContext) -> None:
    context.values[name] = np.ndarray((), np.int64, os.urandom(8))


def write_view(name: str, view: Array, region: Region, offset: int, context: RunContext) -> None:
    if isinstance(value := context.values[name], Span):
        put(value, Span(region, offset, view.nbytes), view.nbytes)
    else:
        view[...] = value


def read_view(name: str, view: Array, region: Region, offset: int, context: RunContext) -> None:
    if name not in context.unwanted:
        context.values[name] = view.copy()


def copy_in(tensor: Tensor, span: Span, context: RunContext) -> None:
    """The span may be a bound output, which an earlier stage may or may not have written."""
    if not (isinstance(value := context.values[tensor.name], Span) and value == span):
        put(value, span, tensor.nbytes)


def copy_to_host(tensor: Tensor, span: Span, context: RunContext) -> None:
    if tensor.name not in context.unwanted:
        context.values[tensor.name] = fetch(span, tensor)


def copy_across(tensor: Tensor, source: Span, target: Span) -> Task:
    size = tensor.nbytes
    return lambda _: put(source, target, size)


def deliver(tensor: Tensor, source: Span | None, target: Span, context: RunContext) -> None:
    if source is not None:
        put(source, target, tensor.nbytes)
    context.note(tensor, target)


def carry(tensor: Tensor, span: Span, supply: Supply, context: RunContext) -> None:
    context.hold(tensor, span, supply, "it outlives a point where the data decides what follows")
