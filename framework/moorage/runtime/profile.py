"""The time of each fused step of one run."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from moorage._arguments import checked_path
from moorage._files import atomic_write
from moorage._text import printable
from moorage.compilation.compiled import ProgramCall
from moorage.graph.values import Array
from moorage.memory import Span
from moorage.plugins import Backend


@dataclass(frozen=True)
class TimedStep:
    """One fused step, and the time that it took."""

    backend: str
    label: str
    nodes: tuple[str, ...]
    seconds: float
    dtype: str | None = None
    """The element type that it computes in, if its backend says."""


@dataclass(frozen=True)
class Profile:
    """The timed steps of one run, in their order. Transfers are not among them."""

    steps: tuple[TimedStep, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "steps": [asdict(step) for step in self.steps]}

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the steps, laid end to end, for Perfetto or chrome://tracing."""
        events, start = [], 0.0
        for step in self.steps:
            span = {"ph": "X", "ts": start, "dur": step.seconds * 1e6, "pid": 0, "tid": 0}
            events.append(span | {"name": step.label, "cat": step.backend, "args": asdict(step)})
            start += step.seconds * 1e6
        with atomic_write(checked_path(path)) as file:
            file.write(json.dumps({"traceEvents": events}).encode())

    def __str__(self) -> str:
        total = self.seconds or 1.0
        lines = [f"{'ms':>9} {'share':>6}  {'backend':<9} {'type':<8} step"]
        for step in sorted(self.steps, key=lambda step: -step.seconds):
            times = f"{step.seconds * 1e3:9.3f} {step.seconds / total:6.1%}"
            what = " ".join((step.label, *step.nodes[:1]))
            line = f"{times}  {step.backend:<9} {step.dtype or '':<8} {what}"
            lines.append(printable(line)[:80])
        return "\n".join([*lines, f"{self.seconds * 1e3:9.3f} in {len(self.steps)} steps"])


class Profiler:
    """Stands in for the bound programs of one run, so that other runs pay nothing for it."""

    def __init__(self) -> None:
        self.steps: list[TimedStep] = []

    def measure(
        self, backend: Backend, call: ProgramCall, memory: Mapping[str, Span]
    ) -> Mapping[str, Array] | None:
        steps = call.program.steps
        seconds = None if call.unsized else backend.profile(call.program, memory)
        if seconds is not None:
            timed = zip(steps, seconds, strict=True)
            self.steps += (
                TimedStep(backend.id, s.label, s.nodes, float(t), s.dtype) for s, t in timed
            )
            return None
        run = backend.bind(call.program, memory)
        start = time.perf_counter()
        results = run()
        nodes = tuple(node for step in steps for node in step.nodes)
        self.steps.append(TimedStep(backend.id, "subgraph", nodes, time.perf_counter() - start))
        return results
