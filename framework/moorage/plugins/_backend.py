"""The contract between the framework and a backend: support, prepare, specialise, bind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from moorage.errors import UnsupportedError
from moorage.graph.values import Array, Node, Subgraph, Tensor
from moorage.memory import Span
from moorage.plugins._options import Option
from moorage.plugins._program import Constant, Prepared, Program
from moorage.symbolic import evaluated

Run: TypeAlias = Callable[[], Mapping[str, Array] | None]
"""Runs a program, and returns or raises only when the device is done with its memory.

It returns the outputs whose shapes `specialise` was not given, if there are any. One thread calls
it at a time, but the runs of other arenas and networks may overlap with it.
"""

Machine: TypeAlias = Mapping[str, Any]
"""In JSON values, all that a backend's stored programs depend on: a device and its driver, say."""


class Rejected(UnsupportedError):
    """Raised by `prepare` to hand nodes back. They are placed again, on other backends."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {why}" for name, why in reasons.items()))
        self.reasons = dict(reasons)
        """Why, by node name."""


class Backend(ABC):
    """Something that runs nodes. Each runtime gets its own instance; making one must be cheap."""

    id: str
    options: Mapping[str, Option] = MappingProxyType({})

    def open(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Open the device, before anything else is asked. `BackendError` says why it cannot be."""

    def foreseen_priority(self, options: Mapping[str, Any]) -> int | None:
        """The `priority` that `open` would find, if that is costly and this can tell without it.

        A load then opens the backend only for a node that those before it refuse, and so never
        shows it a composite operator whole.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Give back threads and devices. Regions may outlive this, and must keep working."""

    @abstractmethod
    def why_not(self, node: Node) -> str | None:
        """None if this backend can run the node, else the reason. Shapes may be symbolic."""

    @abstractmethod
    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        """Fuse, choose layouts and declare constants, once for each network."""

    def pack(self, constant: Constant, value: Array) -> Array:
        """What to store for a constant, given the value of its source."""
        return value

    @abstractmethod
    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        """Turn a prepared subgraph into steps, for one set of shapes.

        `tensors` has every tensor of the subgraph by name, sized, and with a value where that
        value decides a shape. Only a node whose output shapes the framework cannot work out leaves
        tensors unsized: its outputs, and what follows from them.

        With the capability `symbolic_sizes`, sizes and such values may be `SymInt`s. The program
        then serves every shape for which this call would have taken the same branches.
        """

    @abstractmethod
    def bind(self, program: Program, memory: Mapping[str, Span]) -> Run:
        """Give a program its memory: a span for each buffer and constant that a step names.

        Nothing may touch that memory until the result is called. Steps whose copy the plan made
        needless are gone from `program`. A caller's tensor is aligned to its element only.
        """

    def bind_symbolic(
        self, program: Program, memory: Mapping[str, Span]
    ) -> Callable[[Sequence[int]], Run]:
        """`bind`, for a backend that declares `symbolic_sizes`. Sizes and offsets may be `SymInt`s.

        The result is called with the values of the symbols whenever the shape changes, and gives
        the run for that shape; the run that it gave before is not used again. By default it fills
        in the numbers and calls `bind`. A backend that can do with less overrides this. In host
        memory it must then go by `Span.address`: a large input is read where the caller has it, so
        its offset may lie outside its region.
        """
        return lambda symbols: self.bind(*evaluated((program, dict(memory)), symbols))

    def profile(self, program: Program, memory: Mapping[str, Span]) -> Sequence[float] | None:
        """Run a program once, and return the seconds of each step; None if that is not on offer."""
        return None

    def machines(self, options: Mapping[str, Any]) -> Sequence[Machine]:
        """For a `storable` backend: the machines that `compile` makes a build for.

        `options` are the runtime's, with one combination of the `per_build` ones that were given.
        """
        return [{}]

    def compiler(self, machine: Machine) -> "Backend":
        """A backend that compiles for one of `machines`. It is never opened, closed or bound."""
        return self

    def store(self, prepared: Prepared, program: Program) -> Program:
        """The same steps, as plain data from which `bind` needs no compiler, in any process."""
        return program

    def expect(self, machine: Machine) -> None:  # noqa: B027
        """A compiled file is being loaded. This may come before `open`, to spare it some work."""

    def fit(self, machine: Machine) -> tuple[int, ...]:
        """How well a build suits this backend: the load takes the greatest.

        `UnsupportedError` says why it cannot run here. Another version of the plugin's package is
        never asked, as the framework refuses its builds itself.
        """
        return ()

    def synchronise(self) -> None:  # noqa: B027
        """Wait until the device is idle. If this raises, an unload is refused."""

    def after_fork(self) -> None:  # noqa: B027
        """In a forked child: renew locks and threads, or raise `BackendError` if that cannot be."""
