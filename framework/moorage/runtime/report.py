"""What a network did with its nodes and its memory."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from moorage._text import printable
from moorage.memory._sizes import format_size
from moorage.planning import Buffer, Plan

_LISTED = 10


@dataclass(frozen=True)
class PlacedNode:
    node: str
    op: str
    backend: str | None
    """None for `If` and for arithmetic on shapes, which the runtime does itself."""
    reasons: Mapping[str, str]
    """Why other backends did not take it."""

    def __str__(self) -> str:
        reasons = "; ".join(f"{backend}: {why}" for backend, why in self.reasons.items())
        return f"{self.op} {self.node!r} on {self.backend}" + (f" ({reasons})" if reasons else "")


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes between two backends, or between one and the caller."""

    tensor: str
    source: str
    target: str
    nbytes: int
    route: str
    """One of "direct", "import" and "copy"."""
    reason: str

    def __str__(self) -> str:
        size = format_size(self.nbytes)
        return f"{self.tensor!r}, {size}, {self.source} to {self.target}: {self.reason}"


@dataclass(frozen=True)
class Unplanned:
    """A tensor that the last run took from the allocator."""

    tensor: str
    backend: str
    nbytes: int
    reason: str

    def __str__(self) -> str:
        return f"{self.tensor!r}, {format_size(self.nbytes)} on {self.backend}: {self.reason}"


@dataclass(frozen=True)
class ArenaPlan:
    backend: str
    pool: str
    buffers: tuple[Buffer, ...]
    plan: Plan


@dataclass(frozen=True)
class BackendMemory:
    allocator: str
    source: str
    weight_bytes: int
    working_bytes: int
    """What its arenas hold now, with those of the networks that share them."""
    managed: bool
    """False if the backend also uses memory of its own, which the allocator never sees."""


@dataclass(frozen=True)
class Report:
    """Plans, crossings and unplanned tensors are those of the last run, or of the load."""

    network: str
    protected: bool
    placement: tuple[PlacedNode, ...]
    fallbacks: tuple[PlacedNode, ...]
    """Nodes that are not on the first choice of backend, or are on a last resort."""
    memory: Mapping[str, BackendMemory]
    arenas: tuple[ArenaPlan, ...]
    crossings: tuple[Crossing, ...]
    unplanned: tuple[Unplanned, ...]

    @property
    def copies(self) -> tuple[Crossing, ...]:
        return tuple(crossing for crossing in self.crossings if crossing.route == "copy")

    def to_dict(self) -> dict[str, Any]:
        listed = ("placement", "fallbacks", "crossings", "copies", "unplanned")
        return {
            "network": self.network,
            "protected": self.protected,
            **{name: [asdict(entry) for entry in getattr(self, name)] for name in listed},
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
        return "\n".join(map(printable, lines))

    def _backend_lines(self, backend: str, memory: BackendMemory, nodes: int) -> Iterator[str]:
        weights, working = format_size(memory.weight_bytes), format_size(memory.working_bytes)
        yield f"  {backend}: {nodes} nodes, weights {weights}, working memory {working}"
        yield f"    {memory.source} memory from {memory.allocator}"
        if not memory.managed:
            yield "    also uses scratch of its own, which the allocator does not see"
        for arena in self.arenas:
            if arena.backend == backend:
                size, bound = format_size(arena.plan.size), format_size(arena.plan.lower_bound)
                yield f"    {arena.pool or 'plan'}: {size}, lower bound {bound}"


def _section(title: str, lines: tuple[object, ...]) -> list[str]:
    more = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    heading = f"{title}: {len(lines) or 'none'}"
    return [heading, *(f"  {line}" for line in (*lines[:_LISTED], *more))]
