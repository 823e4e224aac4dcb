"""Drives a backend's stages by hand, with guard bytes round every buffer that it declares.

The planner packs buffers tightly and reuses them, which hides a stray write or makes it surface
far away. Here each buffer lies alone, and all that was not written is NaN.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from moorage.compilation.shape_values import shape_values
from moorage.graph.edit import with_origins
from moorage.graph.values import Array, Subgraph
from moorage.memory import Region, Span
from moorage.memory._handle import bytes_of
from moorage.memory._region import Bytes
from moorage.memory._sizes import round_up
from moorage.plugins import Program, Run
from moorage.runtime.open_backend import OpenBackend
from moorage.testing._allocator import contents
from moorage.testing._case import Case
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, expect

_GUARD_BYTES = 4096


def rig_of(trial: Trial, case: Case) -> Rig:
    graph = trial.graph(case)
    if graph is None or not _fits(graph) or not trial.accepts(graph):
        raise NotChecked(f"The shapes of {case.name} depend on its data.")
    return Rig(trial.opened, case, graph)


def _fits(graph: Subgraph) -> bool:
    """Whether the graph is one program, with no part that the runtime plays itself."""
    needs = shape_values(graph)
    tensors = [tensor for node in graph.nodes for tensor in (*node.reads, *node.writes)]
    plain = all(tensor.sized for tensor in tensors) and not any(n.op == "If" for n in graph.nodes)
    computed = {tensor.name for node in graph.nodes for tensor in node.writes}
    return (
        plain
        and not needs.evaluated
        and not needs.inputs
        and computed >= {t.name for t in graph.outputs}
    )


class Rig:
    """One case, prepared and specialised."""

    def __init__(self, opened: OpenBackend, case: Case, graph: Subgraph) -> None:
        self._opened, self._case, self._graph = opened, case, graph
        tensors = {t.name: t for node in graph.nodes for t in (*node.reads, *node.writes)}
        inputs = tuple(tensor for tensor in graph.inputs if tensor.name in tensors)
        backend = opened.backend
        prepared = backend.prepare(
            Subgraph(graph.nodes, inputs, graph.outputs), dict(opened.options)
        )
        self.movable = prepared.movable
        sources = with_origins(tensors.values())
        self._given = {tensor.name: _flat(case.inputs[tensor.name]) for tensor in inputs} | {
            constant.name: _flat(backend.pack(constant, sources[constant.source].value()))
            for constant in prepared.constants
        }
        self.program = backend.specialise(prepared, tensors)
        known = {t.name: t.nbytes for t in graph.outputs} | {
            n: v.size for n, v in self._given.items()
        }
        self._sizes = known | dict(self.program.buffers)
        _check_steps(self.program, self._sizes, set(self._given))

    @contextmanager
    def bound(self) -> Iterator[BoundRig]:
        """The program, in memory of its own."""
        alignment = max(self.program.alignment, self._opened.capabilities.alignment)
        offsets, end = {}, _GUARD_BYTES
        for name, size in self._sizes.items():
            offsets[name] = round_up(end, alignment)
            end = offsets[name] + size + _GUARD_BYTES
        with ExitStack() as undo:
            lease = self._opened.supply.lease(end, "a check", alignment=alignment, arena=True)
            undo.callback(lease.release)
            memory = {name: lease.span(offsets[name], self._sizes[name]) for name in offsets}
            image = poison(end)
            lease.region.write(0, image)
            run = self._opened.backend.bind(self.program, memory)
            untouched = np.array_equal(contents(lease.region, 0, end), image)
            expect(untouched, "`bind` wrote to its memory. Nothing may touch it before a run.")
            for name, data in self._given.items():
                image[offsets[name] : offsets[name] + data.size] = data
            yield BoundRig(run, lease.region, memory, image, frozenset(self._given))

    def check_contained(self, bound: BoundRig, *, finished: bool) -> None:
        """After a run on bad input: it wrote nowhere else, and no guard bytes reached a result."""
        after = contents(bound.region, 0, bound.image.size)
        bound.check_strays(after)
        for tensor in self._graph.outputs if finished else ():
            start = bound.memory[tensor.name].offset
            now, was = (data[start : start + tensor.nbytes] for data in (after, bound.image))
            copied = np.isnan(now.view(np.float32)) & (now.view(np.uint32) != was.view(np.uint32))
            expect(not copied.any(), f"a run read outside a tensor, into output {tensor.name!r}.")

    def verify(self, bound: BoundRig) -> None:
        """Run, and check every byte."""
        bound.reset()
        bound.run()
        after = contents(bound.region, 0, bound.image.size)
        bound.check_strays(after)
        outputs = {}
        for tensor in self._graph.outputs:
            start = bound.memory[tensor.name].offset
            data = after[start : start + tensor.nbytes]
            outputs[tensor.name] = data.view(np.dtype(tensor.dtype)).reshape(tensor.dims)
        try:
            self._case.verify(outputs)
        except ConformanceError as error:
            raise ConformanceError(
                f"{error} Here all memory but inputs and constants holds NaN before each run."
            ) from None


@dataclass(frozen=True)
class BoundRig:
    """A rig's program, bound to memory that the check can inspect and spoil."""

    call: Run
    region: Region
    memory: Mapping[str, Span]
    image: Bytes
    """What the region holds before a run."""
    fixed: frozenset[str]

    def reset(self) -> None:
        self.region.write(0, self.image)

    def spoil(self) -> None:
        self.region.write(0, poison(self.image.size))

    def run(self) -> None:
        with ExitStack() as after:
            if self.region.bracketed:
                self.region.begin("rw")
                after.callback(self.region.end, "rw")
            self.call()

    def check_strays(self, after: Bytes) -> None:
        changed = after != self.image
        for name, span in self.memory.items():
            inside = changed[span.offset : span.offset + span.size]
            overwritten = name in self.fixed and inside.any()
            expect(not overwritten, f"a run wrote to {name!r}, which is an input or a constant.")
            inside[:] = False
        if changed.any():
            raise ConformanceError(f"a run wrote {self._locate(int(changed.argmax()))}.")

    def _locate(self, offset: int) -> str:
        def distance(name: str) -> int:
            span = self.memory[name]
            return max(span.offset - offset, offset - span.offset - span.size)

        name = min(self.memory, key=distance)
        span = self.memory[name]
        side = "before the start" if offset < span.offset else "past the end"
        return f"{side} of buffer {name!r}: at byte {offset - span.offset}, and it has {span.size}"


def _check_steps(program: Program, sizes: Mapping[str, int], given: set[str]) -> None:
    """Lifetimes come from what the steps declare, so each read must follow a write."""
    written = set(given)
    for step in program.steps:
        for name in (*step.reads, *step.writes, *step.scratch):
            expect(name in sizes, f"step {step.label!r} names {name!r}, which is not declared.")
        written.update(step.writes)
        for name in step.reads:
            ready = name in written or not sizes[name]
            expect(ready, f"step {step.label!r} reads {name!r} before any step writes it.")


def _flat(array: Array) -> Bytes:
    return bytes_of(np.ascontiguousarray(array))


def poison(size: int) -> Bytes:
    """Float32 NaNs with random payloads, so that copying one guard over another shows too."""
    payloads = np.random.default_rng(0).integers(0, 1 << 22, size // 4 + 1, np.uint32)
    return bytes_of(payloads | np.uint32(0xFFC00000))[:size]
