"""What a network did with its nodes and its memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from moorage._text import printable
from moorage.compilation.compiled import Crossing, Execute, Layout, PlacedNode
from moorage.memory._sizes import format_size
from moorage.planning import Buffer, Plan
from moorage.planning._buffers import lower_bound
from moorage.runtime.tasks import Unplanned
from moorage.symbolic import evaluated

_MAX_LISTED = 10


@dataclass(frozen=True)
class ArenaPlan:
    """The buffers of one arena, and where each lies."""

    backend: str
    pool: str
    buffers: tuple[Buffer, ...]
    plan: Plan


def arena_plans(layout: Layout, symbols: Sequence[int]) -> Iterator[ArenaPlan]:
    """The plans for one shape, with a name that a reader knows for each buffer."""
    for key, arena in evaluated(dict(layout.arenas), symbols).items():
        counts, alignment = Counter(root.id.name for root in arena.buffers), layout.buffer_alignment
        buffers = tuple(
            Buffer(name if counts[name] == 1 else f"{name}#{number}", lower, upper, size, alignment)
            for number, ((_, name, _), lower, upper, size) in enumerate(arena.buffers)
        )
        offsets = dict(zip((buffer.id for buffer in buffers), arena.offsets, strict=True))
        bound = lower_bound(buffer for buffer in buffers if not buffer.is_empty)
        yield ArenaPlan(*key, buffers, Plan(offsets, arena.size, bound))


@dataclass(frozen=True)
class ReportedStep:
    """One kernel's launch, with the nodes that it does."""

    backend: str
    label: str
    nodes: tuple[str, ...]
    dtype: str | None
    """The narrowest type that it multiplies, or else its result's, if its backend says."""


def reported_steps(layout: Layout) -> Iterator[ReportedStep]:
    for call in (action.call for action in layout.actions if isinstance(action, Execute)):
        for step in call.program.steps:
            yield ReportedStep(call.backend, step.label, step.nodes, step.dtype)


@dataclass(frozen=True)
class BackendMemory:
    """What a network holds on one backend."""

    allocator: str
    source: str
    weight_bytes: int
    working_bytes: int
    """What its arenas hold now, with those of the networks that share them."""
    managed: bool
    """False if the backend also uses memory of its own, which the allocator never sees."""
    manager: str = "MemoryManager"
    """The class of the memory manager that plans its arenas, and takes their blocks."""
    state_bytes: int = 0
    """What the network's states hold, whichever allocators they have."""


@dataclass(frozen=True)
class Report:
    """Where a network's nodes run, and what memory they take.

    Plans, steps, crossings and unplanned tensors are those of the last run, or of the load.
    """

    network: str
    protected: bool
    placement: tuple[PlacedNode, ...]
    fallbacks: tuple[PlacedNode, ...]
    """Nodes that are not on the first choice of backend, or are on a last resort."""
    memory: Mapping[str, BackendMemory]
    arenas: tuple[ArenaPlan, ...]
    crossings: tuple[Crossing, ...]
    unplanned: tuple[Unplanned, ...]
    specialised: int = 0
    """How many variants the last run had to make, as none suited its shapes."""
    compiled: int = 0
    """How many kernels the last run had to compile."""
    delayed_runs: int = 0
    """How many runs since the load had to do either."""
    states: int = 0
    """How many states the network has now."""
    steps: tuple[ReportedStep, ...] = ()

    @property
    def copies(self) -> tuple[Crossing, ...]:
        return tuple(crossing for crossing in self.crossings if crossing.route == "copy")

    def to_dict(self) -> dict[str, Any]:
        listed = ("placement", "fallbacks", "crossings", "copies", "unplanned", "steps")
        return {
            "network": self.network,
            "protected": self.protected,
            **{name: [asdict(entry) for entry in getattr(self, name)] for name in listed},
            **{name: getattr(self, name) for name in ("specialised", "compiled", "delayed_runs")},
            "states": self.states,
            "memory": {backend: asdict(memory) for backend, memory in self.memory.items()},
            "arenas": [
                {
                    "backend": arena.backend,
                    "pool": arena.pool,
                    "buffers": len(arena.buffers),
                    "size": arena.plan.size,
                    "lower_bound": arena.plan.lower_bound,
                }
                for arena in self.arenas
            ],
        }

    def __str__(self) -> str:
        lines = [f"Network {self.network!r}" + (", protected" if self.protected else "")]
        nodes = Counter(placed.backend for placed in self.placement)
        for backend, memory in self.memory.items():
            lines += self._backend_lines(backend, memory, nodes[backend])
        if nodes[None]:
            lines.append(f"  runtime: {nodes[None]} nodes that decide shapes or branches")
        lines += _section("Fallbacks", self.fallbacks)
        lines += _section("Copies", self.copies)
        lines += _section("Unplanned", self.unplanned)
        if self.specialised or self.compiled:
            lines.append(
                f"The last run had to specialise {self.specialised} variants, "
                f"and to compile {self.compiled} kernels"
            )
        if self.delayed_runs:
            lines.append(f"Runs that were delayed for a new shape: {self.delayed_runs}")
        return "\n".join(map(printable, lines))

    def _backend_lines(self, backend: str, memory: BackendMemory, nodes: int) -> Iterator[str]:
        weights, working = format_size(memory.weight_bytes), format_size(memory.working_bytes)
        yield f"  {backend}: {nodes} nodes, weights {weights}, working memory {working}"
        yield f"    {memory.source} memory from {memory.allocator}, through {memory.manager}"
        if dtypes := Counter(s.dtype for s in self.steps if s.backend == backend and s.dtype):
            yield "    steps: " + ", ".join(f"{n} in {dtype}" for dtype, n in dtypes.most_common())
        if memory.state_bytes:
            yield f"    {self.states} states: {format_size(memory.state_bytes)}"
        if not memory.managed:
            yield "    also uses scratch of its own, which the allocator does not see"
        for arena in self.arenas:
            if arena.backend == backend:
                size, bound = format_size(arena.plan.size), format_size(arena.plan.lower_bound)
                yield f"    {arena.pool or 'plan'}: {size}, lower bound {bound}"


def _section(title: str, lines: tuple[object, ...]) -> list[str]:
    more = [f"and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    heading = f"{title}: {len(lines) or 'none'}"
    return [heading, *(f"  {line}" for line in (*lines[:_MAX_LISTED], *more))]
