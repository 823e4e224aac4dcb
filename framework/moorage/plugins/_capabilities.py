"""What a backend can do on this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

from moorage.memory import MemorySource


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """Facts about a backend, read from its device. The defaults describe host memory only."""

    sources: frozenset[MemorySource] = frozenset({MemorySource.HOST})
    """The memory that it can run in or import."""
    shared_sources: frozenset[MemorySource] = frozenset({MemorySource.HOST})
    """Those of `sources` that it uses in place, with no shadow copy."""
    alignment: int = 64
    """Blocks are requested at this alignment, in multiples of it. At most a page."""
    max_buffer_bytes: int | None = None
    """The largest block that it can open, if its device has a limit."""
    dtypes: frozenset[str] = frozenset({"float32"})
    """NumPy's names of the element types that it computes on."""
    native_dtypes: frozenset[str] = frozenset({"float32"})
    """The types that its convolutions and products read as they are, without widening them."""
    protected_content: bool = False
    """Whether it can run in memory that the host cannot read."""
    async_execution: bool = False
    """Whether runs in different arenas can be in flight at once. If not, they take turns."""
    non_const_weights: bool = False
    """Whether weights may be run-time inputs."""
    managed_memory: bool = True
    """False if it keeps tensors in memory of its own, which no allocator sees."""
    symbolic_sizes: bool = False
    """Whether `specialise` takes open sizes as `SymInt`s, and so serves many shapes at once."""
    composite_operators: bool = False
    """Whether `why_not` is asked about a node before a function's body takes its place."""
    caches_in_place: bool = False
    """Whether a state's caches may reach it with their tokens along the first axis, so that its
    programs can extend them where they lie. See `Step.copy`."""
    storable: bool = False
    """Whether its programs, after `Backend.store`, are plain data that a file can hold."""
    loops: bool = False
    """For a `Compiler`: whether `bind` runs the steps between a `Repeat` and its `Again`."""
    counts: bool = False
    """For a `Compiler`: whether NonZero and its kin may reach it as a count, and then a result of
    that size."""
    priority: int = 0
    """Without a `backends` list, higher goes first."""
    fallback: bool = False
    """Whether it is a slow last resort, so that using it deserves a warning."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Anything else worth knowing, as JSON values: the device's name, say."""

    def __post_init__(self) -> None:
        for name in ("sources", "shared_sources", "dtypes", "native_dtypes"):
            object.__setattr__(self, name, frozenset(getattr(self, name)))
        object.__setattr__(self, "shared_sources", self.shared_sources & self.sources)
        object.__setattr__(self, "extras", MappingProxyType(dict(self.extras)))

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)} | {
            "sources": sorted(source.name for source in self.sources),
            "shared_sources": sorted(source.name for source in self.shared_sources),
            "dtypes": sorted(self.dtypes),
            "native_dtypes": sorted(self.native_dtypes),
            "extras": dict(self.extras),
        }
