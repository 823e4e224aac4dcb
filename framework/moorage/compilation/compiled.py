"""The result of compiling: frozen data that names backends by id, and holds no live object.

Wherever a size stands in it, that may be a `SymInt`: an expression of the variant's symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from moorage.compilation.signature import Signature
from moorage.graph.values import Array, Dim, Tensor
from moorage.memory._sizes import format_size
from moorage.plugins import Program
from moorage.symbolic import Domain, Evaluator

MAX_SYMBOLIC_ELEMENTS = 64
"""Up to this size, the elements of an integer tensor that decides shapes are symbols too."""
BLOCK_BYTES = 64 << 20
"""Weights, and a state's tensors, share blocks up to this size: the most that udmabuf gives."""


@dataclass(frozen=True)
class PlacedNode:
    """Where one node of the model runs."""

    node: str
    op: str
    backend: str | None
    """None for `If` and for arithmetic on shapes, which the runtime does itself."""
    reasons: Mapping[str, str]
    """Why other backends did not take it."""

    def __str__(self) -> str:
        reasons = "; ".join(f"{backend}: {why}" for backend, why in self.reasons.items())
        return f"{self.op} {self.node!r} on {self.backend}" + (f" ({reasons})" if reasons else "")


@dataclass(frozen=True, eq=False)
class Stage:
    """A point at which a run looks at its tensors, and chooses the variant that goes on from there.

    Most networks have one, at their start. Another comes wherever a size or a branch depends on
    what a backend computes.
    """

    inputs: tuple[Tensor, ...]
    """What the rest of the run reads, with the sizes that hold for every run."""
    valued: tuple[str, ...]
    """The inputs whose values matter, and not only their shapes."""
    position: tuple[int, tuple[bool, ...]] = (0, ())
    """How many items of the schedule are behind it, and the conditions of the `If`s among them."""
    counted: bool = False
    """Whether the network reads back only counts. Its inputs then stay in planned memory."""

    def symbols(self, given: Mapping[str, Tensor]) -> tuple[Hashable, tuple[int, ...]]:
        """The *form* of sized inputs, which a variant must match exactly, and their symbols.

        Each open axis is a symbol, and so is each element of a small integer value.
        """
        form: list[Hashable] = [self.position]
        symbols: list[int] = []
        for declared in self.inputs:
            shape = given[declared.name].dims
            if declared.shape is None:
                form.append(len(shape))
                symbols += shape
            else:
                pairs = zip(shape, declared.shape, strict=True)
                symbols += [size for size, dim in pairs if type(dim) is not int]
        for name in self.valued:
            value = given[name].value()
            if has_symbolic_elements(value):
                form.append(value.shape)
                symbols += value.ravel().tolist()
            else:
                form.append((value.shape, value.tobytes()))
        return tuple(form), tuple(symbols)

    def sized(self, sizes: Iterable[int]) -> dict[str, Tensor]:
        """Its inputs, with these sizes for their open axes."""
        given = iter(sizes)
        return {
            t.name: replace(t, shape=tuple(n if type(n) is int else next(given) for n in t.dims))
            for t in self.inputs
        }


def has_symbolic_elements(value: Array) -> bool:
    return value.dtype.kind == "i" and value.size <= MAX_SYMBOLIC_ELEMENTS


@dataclass(frozen=True, eq=False)
class ProgramCall:
    """One backend's program, and the tensors that it is called with."""

    backend: str
    program: Program
    inputs: Mapping[str, str]
    """From the program's name for each input to the name of the tensor that it is."""
    outputs: tuple[str, ...]
    unsized: tuple[Tensor, ...]
    """The outputs that the call returns, as their sizes depend on the data."""
    symbolic: bool
    """Whether the backend takes symbolic sizes, and this variant has any."""


@dataclass(frozen=True, eq=False)
class Variant:
    """The programs from one stage to the next, for all inputs of one form and domain."""

    form: Hashable
    domain: Domain
    names: tuple[str | None, ...]
    """The file's name for each symbol, where it has one."""
    symbolic: bool
    """If not, all its sizes are integers, and it holds only for the domain's example."""
    calls: tuple[ProgramCall, ...]
    tensors: Mapping[str, Tensor]
    values: Mapping[str, Array]
    """Results of shape arithmetic that others need. One with symbolic elements holds objects."""
    origins: Mapping[str, str]
    """The tensor behind each output of an `If`."""
    following: Stage | None
    counts: Mapping[str, int] = field(default_factory=dict)
    """The bound of each count that it makes."""

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)

    def test(self) -> Callable[[Sequence[int]], bool]:
        """A new function that says whether it holds for some values of its symbols."""
        return Evaluator.of_domain(self.domain) if self.symbolic else self.domain.example.__eq__


class Match(NamedTuple):
    """A variant, and the values of its symbols in one run."""

    variant: Variant
    symbols: tuple[int, ...]


class BufferId(NamedTuple):
    """A buffer of one variant. `call` is set for one that is private to a program."""

    backend: str
    name: str
    call: int | None = None


class CopyIn(NamedTuple):
    """Fill a buffer with its tensor: an input, a shape value, or a result of an earlier stage."""

    buffer: BufferId


class CopyOut(NamedTuple):
    """Take a buffer's tensor out: an output, or something that a later stage needs."""

    buffer: BufferId


class CopyAcross(NamedTuple):
    """Copy a tensor from one backend to another."""

    buffer: BufferId
    target: BufferId


class Execute(NamedTuple):
    """Run one program. `buffers` says what its names stand for."""

    call: ProgramCall
    buffers: Mapping[str, BufferId]


Action: TypeAlias = CopyIn | CopyOut | CopyAcross | Execute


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


class ArenaKey(NamedTuple):
    """Names one of a run's arenas. A backend has one, unless it is trained on or is small."""

    backend: str
    pool: str


class Lifetime(NamedTuple):
    """A buffer that lies inside no other, in use from moment `lower` until before `upper`."""

    id: BufferId
    lower: int
    upper: int
    size: int


@dataclass(frozen=True, eq=False)
class Arena:
    """The plan of one block of working memory."""

    buffers: tuple[Lifetime, ...]
    offsets: tuple[int, ...]
    size: int
    largest: int
    """The most that `size` can be in the variant's domain."""


class Location(NamedTuple):
    """Where a buffer lies: `offset` bytes into `root`, which is itself if it is no alias."""

    root: BufferId
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Layout:
    """A variant's copies and calls in order, with a place in memory for each of its buffers.

    It depends on the allocators too, since their kinds of memory decide what must be copied.
    """

    actions: tuple[Action, ...]
    locations: Mapping[BufferId, Location]
    arenas: Mapping[ArenaKey, Arena]
    alignment: int
    buffer_alignment: int
    """What each buffer needs. An arena's `alignment` also suits every allocator."""
    crossings: tuple[Crossing, ...]
    lasting: frozenset[BufferId]
    """Those that later stages read where they lie, in an arena that no other stage uses."""
    in_state: Mapping[BufferId, str] = field(default_factory=dict)
    """The buffers that lie in a state's memory, each with the input or output that it is."""


class StateKind(Enum):
    """What a run does to a state tensor."""

    FIXED = "fixed"
    """It is replaced by one of the same shape."""
    OVERWRITTEN = "overwritten"
    """The same, but where it lies, as a trained weight is. A run that fails may have changed it."""
    CACHE = "cache"
    """Tokens are added at its end. It is stored with their axis first, so that none has to move."""
    GROWING = "growing"
    """It is replaced by one of another length."""
    KEPT = "kept"
    """It is made of other inputs, as an encoder's keys are. An empty output leaves it as it is."""

    @property
    def grows(self) -> bool:
        return self in (StateKind.CACHE, StateKind.GROWING)


@dataclass(frozen=True)
class StateTensor:
    """An input of the model, and the output that it is given in the next run."""

    name: str
    output: str
    dtype: np.dtype[Any]
    shape: tuple[Dim, ...]
    """In the model's layout."""
    kind: StateKind
    axis: int | None
    """The one along which it starts empty, if its size changes."""

    @property
    def stored_axis(self) -> int:
        return 0 if self.kind is StateKind.CACHE else self.axis or 0

    @property
    def stored_shape(self) -> tuple[Dim, ...]:
        sizes = list(self.shape)
        if self.kind is StateKind.CACHE:
            sizes.insert(0, sizes.pop(self.axis or 0))
        return tuple(sizes)

    def to_stored(self, value: Array) -> Array:
        return np.moveaxis(value, self.axis or 0, 0) if self.kind is StateKind.CACHE else value

    def to_model(self, value: Array) -> Array:
        return np.moveaxis(value, 0, self.axis or 0) if self.kind is StateKind.CACHE else value


@dataclass(frozen=True)
class Arrangement:
    """What the author of a graph, such as a training step, asks of its memory."""

    pools: Mapping[str, str] = field(default_factory=dict)
    """Tensors that live in an arena of their own, by its name."""
    scratch_pool: str = ""
    """The arena of the buffers that are no tensor's: a backend's scratch and its own copies."""
    state: tuple[StateTensor, ...] = ()
    """The inputs and outputs that a `State` holds. The signature has them as they are stored."""

    @cached_property
    def ties(self) -> Mapping[str, str]:
        """Outputs that overwrite an input. With any, the nodes run in their given order."""
        return {each.output: each.name for each in self.state if each.kind is StateKind.OVERWRITTEN}


@dataclass(frozen=True)
class WeightLayout:
    """Where one backend's constants lie, in a few large blocks."""

    blocks: tuple[int, ...]
    places: Mapping[str, tuple[int, int, int]]
    """The block, offset and size of each constant."""
    alignment: int
    movable: bool
    """Whether the backend lets them be copied to another allocator."""


@dataclass(frozen=True, eq=False)
class CompiledNetwork:
    """All that the runtime needs to run a model, but for its weights' bytes and its memory."""

    signature: Signature
    arrangement: Arrangement
    weights: Mapping[str, WeightLayout]
    """By backend, for each one that the network uses."""
    placement: tuple[PlacedNode, ...]
    fallbacks: tuple[PlacedNode, ...]
    users: Mapping[str, tuple[str, ...]]
    """The backends that touch each input and output."""
    read_backs: tuple[str, ...]
    """Why a run may have to look at its data before it can go on."""
    start: Stage
    variants: Mapping[Variant, Layout] = field(default_factory=dict)
    """Those that fixed shapes or ranges call for, the largest first. A run may make others."""
    spares: Mapping[Variant, Layout] = field(default_factory=dict)
    """Those that follow counts, and those that are foreseen for sizes with no bound: by a compiled
    file, or for each side of a switch. They reserve no memory."""
    unbounded: tuple[str, ...] = ()
    """Those of `read_backs` that are no counts, and so take unplanned memory."""
    at_bounds: tuple[Match, ...] = ()
    """The later stages of the largest shape, with each count at its bound. They are spares."""
    sides: tuple[Variant, ...] = ()
    """The spares for each side of a switch. A load binds them too, at their small examples."""
    random_keys: frozenset[str] = frozenset()
    """The shape values that are no function of shapes: each run fills them with random bits."""

    @property
    def foreseen(self) -> list[Match]:
        """The variants that are bound before any run, which compiles their kernels."""
        return [Match(variant, variant.domain.example) for variant in (*self.variants, *self.sides)]

    def home(self, tensor: StateTensor) -> str:
        """The backend in whose memory a state tensor lies."""
        return self.users[tensor.output][0]
