"""Making a variant: sizing every tensor from a stage on, and asking the backends for programs.

It goes as far as it can without running anything. Where that is not the end, it leaves a stage.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from moorage.compilation.compiled import ProgramCall, Stage, Variant, has_symbolic_elements
from moorage.compilation.partition import Branch, Part, Schedule
from moorage.compilation.placement import Target
from moorage.compilation.shape_arithmetic import evaluate, valued
from moorage.compilation.shape_values import ShapeValues, branches, is_count, shape_values
from moorage.compilation.signature import LARGEST_SIZE, Ranges
from moorage.errors import InputError, ModelError, PluginError
from moorage.graph import meaning
from moorage.graph.loops import Loop, body_inputs, is_loop, loop_outputs
from moorage.graph.values import Node, Tensor
from moorage.plugins import Program
from moorage.symbolic import Domain, Trace, is_symbolic, maximum, pinned, symbols


class ShapeMismatchError(InputError):
    """Inputs that the model cannot take. All those in `domain` fail in the same way."""

    domain: Domain | None = None


class _NeedsIntegersError(Exception):
    """An open size has reached a backend that did not declare `symbolic_sizes`."""


@dataclass(frozen=True)
class _Join:
    """The end of a branch: from here on, the `If`'s outputs are names for the branch's."""

    names: tuple[tuple[str, str], ...]
    awaits: tuple[str, ...] = ()

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(inner for _, inner in self.names)


class _Symbol(NamedTuple):
    """One open size of a stage, and the values that it may take."""

    name: str | None
    range: tuple[int, int]


class Specialiser:
    """Makes the variants of one network. One thread calls it at a time."""

    def __init__(
        self, schedule: Schedule, shapes: ShapeValues, ranges: Ranges, outputs: Sequence[str]
    ) -> None:
        self._schedule, self._shapes, self._ranges = schedule, shapes, ranges
        self._outputs = outputs
        self._counts = {t.name for node in filter(is_count, shapes.deciding) for t in node.writes}
        self._needing_integers: set[object] = set()

    def variant(self, stage: Stage, given: Mapping[str, Tensor]) -> Variant:
        """For these sized inputs, and for as many others as the same programs suit."""
        form, example = stage.symbols(given)
        described, traced = list(self._described(stage, given)), None
        names, ranges = tuple(each.name for each in described), [each.range for each in described]
        if example and stage.position not in self._needing_integers:
            traced = Trace(example, ranges)
            try:
                # A first pass finds which sizes the model makes equal, so that the second can tell.
                traced.run(self._walk, stage, given, False)
                traced = traced.again()
                walk = traced.run(self._walk, stage, given, True)
                return walk.variant(form, traced.domain, names, self._outputs)
            except _NeedsIntegersError:
                self._needing_integers.add(stage.position)
                traced = None
            except InputError:
                pass  # plain numbers make the better message
        try:
            walk = _Walk(self._schedule, self._shapes, stage, given, calling=True).finish()
        except ShapeMismatchError as error:
            error.domain = traced.domain if traced else None
            raise
        return walk.variant(form, Domain(example=example), names, self._outputs)

    def _walk(self, stage: Stage, given: Mapping[str, Tensor], calling: bool) -> _Walk:
        tensors = _with_symbols(stage, given, iter(symbols()))
        return _Walk(self._schedule, self._shapes, stage, tensors, calling, traced=True).finish()

    def _described(self, stage: Stage, given: Mapping[str, Tensor]) -> Iterator[_Symbol]:
        """In the order of `Stage.symbols`."""
        for declared in stage.inputs:
            dims = declared.shape or (None,) * len(given[declared.name].dims)
            ranges = self._ranges.get(declared.name) or (None,) * len(dims)
            for dim, sizes in zip(dims, ranges, strict=True):
                if not isinstance(dim, int):
                    yield _Symbol(dim, (sizes[0], sizes[-1]) if sizes else (0, LARGEST_SIZE))
        for name, value in ((name, given[name].value()) for name in stage.valued):
            if name in self._counts:
                yield _Symbol(None, (0, LARGEST_SIZE))
            elif has_symbolic_elements(value):
                limits = np.iinfo(value.dtype)
                yield from [_Symbol(None, (limits.min, limits.max))] * value.size


def _with_symbols(
    stage: Stage, given: Mapping[str, Tensor], fresh: Iterator[int]
) -> dict[str, Tensor]:
    """The inputs with symbols for numbers, in the order of `Stage.symbols`."""
    tensors = {}
    for declared in stage.inputs:
        dims = declared.shape or (None,) * len(given[declared.name].dims)
        shape = tuple(dim if type(dim) is int else next(fresh) for dim in dims)
        tensors[declared.name] = Tensor(declared.name, declared.dtype, shape)
    for name in stage.valued:
        tensors[name], value = given[name], given[name].value()
        if has_symbolic_elements(value):
            elements = list(itertools.islice(fresh, value.size))
            tensors[name] = valued(name, value.dtype, value.shape, elements)
    return tensors


class _Walk:
    """Goes along a schedule, sizing tensors, until an item needs what only a run can tell."""

    def __init__(
        self,
        schedule: Schedule,
        shapes: ShapeValues,
        stage: Stage,
        inputs: Mapping[str, Tensor],
        calling: bool,
        traced: bool = False,
    ) -> None:
        """Unless it is `calling`, it asks no backend for a program."""
        self._shapes, self._stage, self._calling, self._traced = shapes, stage, calling, traced
        self._tensors = dict(inputs)
        self._declared = {tensor.name: tensor for tensor in stage.inputs}
        self._origins: dict[str, str] = {}
        self._calls: list[ProgramCall] = []
        self._counts: dict[str, int] = {}
        self._rest: list[Part | Branch | _Join] = list(reversed(schedule))
        self._done, self._choices = 0, list[bool]()
        done, choices = stage.position
        while self._done < done:  # catch up with the earlier stages
            self._advance(lambda _: choices[len(self._choices)])

    def finish(self) -> _Walk:
        while self._rest and self._ready(item := self._rest[-1]):
            if isinstance(item, Part):
                self._specialise(item)
            self._advance(self._condition)
        return self

    def variant(
        self, form: Hashable, domain: Domain, names: tuple[str | None, ...], outputs: Sequence[str]
    ) -> Variant:
        following = self._following() if self._rest else None
        wanted = {self._origins.get(name, name) for name in outputs}
        for call in self._calls:
            read = {name for step in call.program.steps for name in step.reads}
            wanted.update(name for local, name in call.inputs.items() if local in read)
        wanted.update(tensor.name for tensor in (following.inputs if following else ()))
        wanted.difference_update(tensor.name for tensor in self._stage.inputs)
        return Variant(
            form=form,
            domain=domain,
            names=names,
            symbolic=self._traced,
            calls=tuple(self._calls),
            tensors={n: replace(t, data=None) if t.data else t for n, t in self._tensors.items()},
            values={n: t.value() for n, t in self._tensors.items() if t.data and n in wanted},
            origins=self._origins,
            following=following,
            counts=self._counts,
        )

    def _following(self) -> Stage:
        read = (name for item in reversed(self._rest) for name in item.reads)
        names = dict.fromkeys(self._origins.get(name, name) for name in read)
        inputs = tuple(self._as_carried(name) for name in names if name in self._declared)
        awaited = {self._origins.get(name, name) for name in self._rest[-1].awaits}
        awaited.update(name for name, tensor in self._tensors.items() if tensor.constant)
        awaited -= self._shapes.random_keys  # new in each run, so no variant may depend on one
        valued = tuple(tensor.name for tensor in inputs if tensor.name in awaited)
        counted = not self._shapes.unbounded
        return Stage(inputs, valued, (self._done, tuple(self._choices)), counted)

    def _as_carried(self, name: str) -> Tensor:
        """As it was declared, unless an odd attribute made onnx's inference mistake its rank."""
        declared = self._declared[name]
        rank = len(self._tensors.get(name, declared).shape or ())
        return declared if len(declared.shape or ()) == rank else replace(declared, shape=None)

    def _ready(self, item: Part | Branch | _Join) -> bool:
        known = self._tensors
        sized = isinstance(item, _Join) or all(name in known for name in item.reads)
        return sized and all(known[name].constant for name in item.awaits)

    def _advance(self, condition: Callable[[Branch], bool]) -> None:
        item = self._rest.pop()
        self._done += 1
        if isinstance(item, Branch):
            self._choices.append(condition(item))
            side = 0 if self._choices[-1] else 1
            pairs = zip(item.node.outputs, branches(item.node)[side].outputs, strict=True)
            self._rest.append(_Join(tuple((out.name, inner.name) for out, inner in pairs if out)))
            self._rest.extend(reversed(item.sides[side]))
        elif isinstance(item, _Join):
            for outer, inner in item.names:
                origin = self._origins[outer] = self._origins.get(inner, inner)
                if origin in self._tensors:
                    self._tensors[outer] = replace(self._tensors[origin], name=outer)

    def _condition(self, branch: Branch) -> bool:
        (condition,) = self._shapes.deciding[branch.node]
        value = self._tensors.get(condition.name, condition).value()
        if value.size != 1:
            raise ShapeMismatchError(
                f"The condition of {branch.node} has {value.size} values, not one."
            )
        return bool(value.item())

    def _specialise(self, part: Part) -> None:
        visible: dict[str, Tensor] = {}
        try:
            for node in part.nodes:
                self._size(part, node, visible)
        except ModelError as error:
            raise ShapeMismatchError(f"These inputs do not fit the model. {error}") from None
        if self._traced:
            _require_symbolic_support(part, visible.values())
        if self._calling and part.target is not None and part.subgraph.outputs:
            self._calls.append(self._call(part.target, part, visible))

    def _size(self, part: Part, node: Node, visible: dict[str, Tensor]) -> None:
        sized = node.with_tensors(self._tensors)
        on_backend = node not in self._shapes.evaluated
        if on_backend and self._traced:
            _require_symbolic_support(part, sized.reads)
        if is_loop(node):
            self._size_body(part, sized, visible)
        outputs = [tensor for tensor in self._outputs(node, sized) if tensor]
        if is_count(node):
            self._counts[outputs[0].name] = maximum(list(sized.reads)[1].value().item(), 0)
        self._tensors.update((tensor.name, tensor) for tensor in outputs if tensor.sized)
        self._declared.update((tensor.name, tensor) for tensor in node.writes)
        if on_backend:
            self._expose(node, sized, outputs, visible)

    def _size_body(self, part: Part, loop: Node, visible: dict[str, Tensor]) -> None:
        body = Loop.of(loop).body
        for tensor in body_inputs(loop):
            self._tensors[tensor.name] = visible[tensor.name] = tensor
        for node in body.nodes:
            self._size(part, node, visible)
        for tensor in (tensor for tensor in body.outputs if not tensor.constant):
            visible.setdefault(tensor.name, replace(self._tensors[tensor.name], data=None))

    def _outputs(self, node: Node, sized: Node) -> tuple[Tensor | None, ...]:
        if is_loop(node):
            return loop_outputs(sized, self._tensors)
        if node in self._shapes.evaluated:
            return evaluate(sized)
        if node in self._shapes.deciding:
            return _inferred(sized)
        if all(t.sized for t in node.writes) or not all(t.sized for t in sized.reads):
            return node.outputs
        from moorage.formats.shapes import infer_unknown  # needs onnx

        return infer_unknown(sized.with_tensors({t.name: _plain(t) for t in sized.reads}))

    def _expose(
        self, node: Node, sized: Node, outputs: list[Tensor], visible: dict[str, Tensor]
    ) -> None:
        """A backend sees a value only where it must, so that it does not compile others in."""
        deciding = {tensor.name for tensor in self._shapes.deciding.get(node, ())}
        for declared, tensor in zip(node.reads, sized.reads, strict=True):
            if tensor.name in deciding:
                visible[tensor.name] = tensor
            elif tensor.name not in visible:
                plain = declared.constant or not tensor.constant
                visible[tensor.name] = tensor if plain else replace(tensor, data=None)
        visible.update((tensor.name, tensor) for tensor in outputs)

    def _call(self, target: Target, part: Part, tensors: dict[str, Tensor]) -> ProgramCall:
        with target.blamed("specialise a subgraph"):
            program = target.backend.specialise(part.prepared, tensors)
        inputs = [tensors[tensor.name] for tensor in part.subgraph.inputs]
        outputs = [tensors[tensor.name] for tensor in part.subgraph.outputs]
        sized = [tensor for tensor in outputs if tensor.sized]
        return ProgramCall(
            target.id,
            _checked(target, part, program, inputs, sized),
            {tensor.name: self._origins.get(tensor.name, tensor.name) for tensor in inputs},
            tuple(tensor.name for tensor in sized),
            tuple(tensor for tensor in outputs if not tensor.sized),
            symbolic=self._traced and target.capabilities.symbolic_sizes,
        )


def _inferred(node: Node) -> tuple[Tensor | None, ...]:
    """A composite node that stayed whole has the sizes that its parts would give."""
    if node.definition is None or (body := node.definition.body) is None:
        return meaning.infer(node)
    evaluated = shape_values(body).evaluated
    known = {own.name: tensor for own, tensor in zip(body.inputs, node.reads, strict=True)}
    for part in body.nodes:
        outputs = (evaluate if part in evaluated else _inferred)(part.with_tensors(known))
        known.update((tensor.name, tensor) for tensor in outputs if tensor)
    shapes = (known.get(tensor.name, tensor).shape for tensor in body.outputs)
    return tuple(tensor and replace(tensor, shape=next(shapes)) for tensor in node.outputs)


def _is_open(tensor: Tensor) -> bool:
    """Whether a size or an element of it is symbolic."""
    if any(map(is_symbolic, tensor.shape or ())):
        return True
    return tensor.data is not None and tensor.data.symbolic


def _require_symbolic_support(part: Part, tensors: Iterable[Tensor]) -> None:
    takes = part.target is None or part.target.capabilities.symbolic_sizes
    if not takes and any(map(_is_open, tensors)):
        raise _NeedsIntegersError


def _plain(tensor: Tensor) -> Tensor:
    """With its sizes pinned, and without a symbolic value."""
    if not _is_open(tensor):
        return tensor
    return Tensor(tensor.name, tensor.dtype, tuple(map(pinned, tensor.dims)))


def _checked(
    target: Target, part: Part, program: Program, inputs: list[Tensor], outputs: list[Tensor]
) -> Program:
    """The program with every boundary tensor among its buffers, if it keeps to the contract."""

    def fault(text: str) -> PluginError:
        return PluginError(f"The program of backend {target.id!r} {text}.")

    if not isinstance(program, Program):
        raise fault(f"is {program!r:.60}, not a Program")
    boundary = {tensor.name: tensor.nbytes for tensor in (*inputs, *outputs)}
    for name, size in boundary.items():
        if program.buffers.get(name, size) < size:
            raise fault(f"gives {name!r} {program.buffers[name]} bytes, though it takes {size}")
    buffers = boundary | dict(program.buffers)
    fixed = {tensor.name for tensor in inputs} | {c.name for c in part.prepared.constants}
    written: set[str] = set()
    for step in program.steps:
        for name in (*step.reads, *step.writes, *step.scratch):
            if name not in buffers and name not in fixed:
                raise fault(f"names {name!r} in step {step.label!r}, but never declares it")
        written.update(step.writes, step.scratch)
    if overwritten := sorted(written & fixed):
        raise fault(f"writes to {overwritten[0]!r}, which is an input or a constant")
    if missing := [t.name for t in outputs if t.name not in written and t.nbytes]:
        raise fault(f"never writes its output {missing[0]!r}")
    return replace(program, buffers=buffers)
