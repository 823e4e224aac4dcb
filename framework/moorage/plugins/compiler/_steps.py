"""`specialise`: turns a schedule's units into steps, for sizes that may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from moorage.errors import PluginError
from moorage.graph.meaning import lower
from moorage.graph.operators.terms import FLOAT16, FLOAT32, const
from moorage.graph.values import PRIVATE_DOMAIN, Node, Tensor
from moorage.plugins._program import Program
from moorage.plugins.compiler._builder import ProgramBuilder
from moorage.plugins.compiler._chains import (
    RESULT,
    Chain,
    Operand,
    dtype_of,
    identity_epilogue,
    retyped,
)
from moorage.plugins.compiler._claims import Launch
from moorage.plugins.compiler._data_flow import data_inputs
from moorage.plugins.compiler._launching import add_launches
from moorage.plugins.compiler._layouts import Layouts, order_of_largest
from moorage.plugins.compiler._loops import MAX_TURNS, LoopWriter
from moorage.plugins.compiler._node_tasks import NodeKernels, launch_node
from moorage.plugins.compiler._patterns import TaskSite
from moorage.plugins.compiler._strides import StridedView
from moorage.plugins.compiler._tables import look_up
from moorage.plugins.compiler._tasks import Extra, Task
from moorage.plugins.compiler._units import (
    FusedSubgraph,
    Joined,
    Lookup,
    Looped,
    Mapped,
    Single,
    Tuned,
    Unit,
)
from moorage.plugins.compiler._views import viewed
from moorage.symbolic import fingerprint, same


class StepWriter:
    """Writes one program, a unit at a time."""

    def __init__(
        self,
        schedule: FusedSubgraph,
        tensors: Mapping[str, Tensor],
        launches: Callable[[Task], Sequence[Launch] | None],
        node_kernels: Mapping[str, NodeKernels],
    ) -> None:
        self._schedule, self._node_kernels = schedule, node_kernels
        self._launches, self._asked = launches, dict[Hashable, Sequence[Launch] | None]()
        self._builder = ProgramBuilder(tensors, schedule.constants)
        self._layouts = Layouts(schedule, self._builder)
        self._places = self._builder.places

    def program(self) -> Program:
        waiting = dict(self._schedule.outputs)
        for unit in self._schedule.units:
            self._add(unit)
            for tensor in unit.nodes[-1].writes:
                if waiting.pop(tensor.name, None):
                    self._write_output(tensor)
        self._builder.nodes = ()
        for tensor in waiting.values():
            self._write_output(tensor)
        return self._builder.program(self._schedule.outputs, self._schedule.options)

    def _write_output(self, tensor: Tensor) -> None:
        self._builder.move(self._builder.place(tensor), self._builder.own(tensor), "output")

    def _add(self, unit: Unit) -> None:
        self._builder.nodes = unit.nodes
        results = list(unit.nodes[-1].writes)
        if not any(math.prod(self._builder.shape(tensor)) for tensor in results):
            self._places.update((tensor.name, self._builder.own(tensor)) for tensor in results)
            return
        match unit:
            case Single():
                self._add_single(unit.nodes[0])
            case Lookup():
                self._places[results[0].name] = rows = self._layouts.for_nest(results[0], [])
                look_up(unit, self._builder, rows)
            case Looped():
                self._add_loop(unit)
            case Joined():
                self._add_concat(unit)
            case Mapped():
                self._map(unit.chain, results[0], {})
            case Tuned():
                self._add_tuned(unit, results[0])

    def _add_loop(self, unit: Looped) -> None:
        def body() -> None:
            for part in unit.body:
                self._add(part)

        max_turns = self._schedule.options.get("max_turns", MAX_TURNS)
        LoopWriter(unit.nodes[0], self._builder, max_turns).write(body)

    def _add_single(self, node: Node) -> None:
        kernels = None if node.definition else self._node_kernels.get(node.op)
        if kernels and launch_node(node, self._builder, self._layouts, kernels):
            return
        if (views := viewed(node, self._builder)) is None:
            self._lower(node)
        else:
            self._places.update(views)

    def _lower(self, node: Node) -> None:
        builder = self._builder
        if appends := (node.domain, node.op) == (PRIVATE_DOMAIN, "Append"):
            node = replace(node, attributes={**node.attributes, "without_past": 1})
        lowered = lower(node.with_tensors(builder.tensors))
        places = {tensor.name: builder.place(tensor) for tensor in data_inputs(node)}
        sources = list(places.values())
        results = {tensor.name: self._layouts.for_nest(tensor, sources) for tensor in node.writes}
        self._places.update(results)
        places.update(results)
        for tensor in lowered.temporaries:
            order = order_of_largest(tensor.dims, sources)
            places[tensor.name] = builder.temporary(
                tensor.name, dtype_of(tensor), tensor.dims, order
            )
        if appends:  # as a plain copy, which the plan drops where the cache lies in a state
            (present,), past = results.values(), sources[0]
            builder.move(past, present.sliced(0, 0, past.shape[0]))
        for formula in lowered.formulas:
            builder.run(formula, places)

    def _add_concat(self, join: Joined) -> None:
        sources = [self._builder.place(tensor) for tensor in join.reads]
        order = order_of_largest(self._builder.shape(join.output), sources)
        self._places[join.output.name], parts = self._layouts.parts(join, order)
        for source, part in zip(sources, parts, strict=True):
            self._builder.move(source, part)

    def _map(self, chain: Chain, result: Tensor, given: Mapping[str, StridedView]) -> None:
        places = {**given, **{operand.key: self._operand(operand) for operand in chain.operands}}
        target = self._places[result.name] = self._layouts.for_nest(result, places.values())
        self._builder.map(target, chain.value, places)

    def _operand(self, operand: Operand) -> StridedView:
        place = self._builder.place(operand.tensor)
        for _ in range(operand.trailing):
            place = place.unsqueezed(len(place.shape))
        return place

    def _add_tuned(self, unit: Tuned, result: Tensor) -> None:
        builder, pattern = self._builder, unit.pattern
        if any(0 in builder.shape(tensor) for tensor in pattern.inputs):
            self._without_input(unit, result)
            return
        site, finished = self._site(unit, result)
        task = pattern.task(site)
        launches = self._launches_for(task) if task else None
        if launches is None:
            self._fall_back(unit)
            return
        add_launches(site, launches)
        if finished:
            self._places[result.name] = site.output
        else:
            self._map(unit.chain, result, {RESULT.tensor: pattern.result(site)})

    def _launches_for(self, task: Task) -> Sequence[Launch] | None:
        if (key := fingerprint(task)) not in self._asked:
            self._asked[key] = self._launches(task)
        return self._asked[key]

    def _site(self, unit: Tuned, result: Tensor) -> tuple[TaskSite, bool]:
        """Where the task runs, and whether it leaves the unit's result there."""
        builder, pattern, claim = self._builder, unit.pattern, unit.claim
        shape, order = pattern.raw_shape(builder), pattern.writes(claim)
        epilogue = (
            identity_epilogue(pattern.raw) if unit.chain.value is pattern.raw else unit.epilogue
        )
        if epilogue is None or pattern.rearranges or not same(shape, builder.shape(result)):
            raw = builder.temporary(pattern.output.name, pattern.raw.dtype, shape, order)
            return TaskSite(builder, claim, raw, identity_epilogue(pattern.raw), unit.stored), False
        wide = claim.wide_output and pattern.channel == 1 and not epilogue.residuals
        output = self._layouts.for_task(result, order, wide=wide, rounds=claim.rounds_output)
        site = TaskSite(builder, claim, output, epilogue, unit.stored)
        extras = zip(epilogue.buffers, epilogue.extras, unit.chain.operands, strict=False)
        for role, kind, operand in extras:
            site.view(role, self._extra(unit, site, kind, self._operand(operand)))
        stored = [site.roles[role].dtype for role in epilogue.buffers]
        site.epilogue = retyped(epilogue, stored, output.dtype)
        return site, True

    def _extra(self, unit: Tuned, site: TaskSite, kind: Extra, place: StridedView) -> StridedView:
        """An operand in the form that was promised, even if its symbolic sizes turned out as 1."""
        if place.dtype == FLOAT16 and "float16" not in site.claim.epilogue_dtypes:
            place = self._builder.arranged(place, place.order, FLOAT32)
        spread = place.broadcast(site.output.shape)
        if kind == "full":
            return site.dense(spread, unit.pattern.writes(unit.claim), place.dtype)
        if kind == "channel":
            return site.dense(
                spread.permuted([cast("int", unit.pattern.channel)]), None, place.dtype
            )
        return place

    def _without_input(self, unit: Tuned, result: Tensor) -> None:
        """Only products and convolutions lack a fallback, and their sum over nothing is 0."""
        if unit.fallback:
            self._fall_back(unit)
            return
        zero = self._builder.temporary("zero", unit.pattern.raw.dtype, ())
        self._builder.map(zero, const(0, zero.dtype).expr, {})
        self._map(unit.chain, result, {RESULT.tensor: zero})

    def _fall_back(self, unit: Tuned) -> None:
        if not unit.fallback:
            raise PluginError(
                f"The backend packed the weights of {unit.nodes[0]}, then declined it. With a "
                "Packing, its `launches` must be written, and may not return None."
            )
        for part in unit.fallback:
            self._add(part)
