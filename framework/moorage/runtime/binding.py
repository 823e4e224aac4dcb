"""A network with the memory of its inputs and outputs fixed, as users hold it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, Protocol

from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage.compilation.compiled import Crossing, Match
from moorage.errors import UnsupportedError
from moorage.memory import TensorHandle
from moorage.memory._in_use import Reservation, while_in_use
from moorage.memory._transfers import Value
from moorage.runtime.arenas import Workspace
from moorage.runtime.executor import Executor
from moorage.runtime.ports import Ports
from moorage.runtime.tasks import RunContext


class BoundState(Protocol):
    """The state that a binding advances."""

    def enter(self, run: RunContext) -> None:
        """Add its tensors to a run's inputs."""

    def run_in(self, workspace: Workspace, run: RunContext, ports: Ports) -> None: ...

    def submit(self, work: Callable[..., None], *arguments: Any) -> Future[None]: ...

    def wait(self) -> None:
        """For the runs that were submitted to it."""


class Binding:
    """A network tied to a caller's input and output tensors.

    Made by `Network.bind`. It keeps its tensors alive, and survives a swap of allocators.
    """

    def __init__(
        self,
        executor: Executor,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle],
        ports: Ports,
        match: Match,
        copies: Sequence[Crossing],
        kept: object,
        state: BoundState | None,
    ) -> None:
        self._state = state
        self._executor, self._inputs, self._outputs = executor, inputs, outputs
        self._ports, self._match, self._copies, self._kept = ports, match, copies, kept
        self._handles = tuple(dict.fromkeys((*inputs.values(), *outputs.values())))
        self._sized = {name: ports.by_name[name].tensor for name in inputs}
        self._values: dict[str, Value] = {name: ports.by_name[name].span for name in inputs}
        self._shapes: Mapping[str, tuple[int, ...]] = {}
        self._after_fork()
        watch_forks(self)

    @property
    def inputs(self) -> Mapping[str, TensorHandle]:
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorHandle]:
        return MappingProxyType(self._outputs)

    @property
    def output_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Each output's true shape in the latest run that succeeded; before that, its tensor's.

        An output whose size depends on the data lies dense and row-major at its tensor's start.
        """
        return {name: self._shapes.get(name, each.shape) for name, each in self._outputs.items()}

    def run(self) -> None:
        """Read the inputs as they are now, write the outputs, and wait for the device."""
        if self._state:
            self._state.wait()
        while_in_use(self._handles, self._executor.group.lend, self._run_in)

    @uninterrupted
    def submit(self) -> Future[None]:
        """Queue a run. The tensors cannot be mapped until its future is done."""
        executor, reservation = self._executor, Reservation(self._handles)
        try:
            reservation.begin()
            run = partial(executor.group.lend, self._run_in)
            future = (self._state or executor.queue).submit(reservation.use, run)
            future.add_done_callback(lambda _: reservation.cancel())
            return future
        except BaseException:
            reservation.cancel()
            raise

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A binding cannot be pickled or copied. Call bind() again.")

    def __repr__(self) -> str:
        ends = f"{list(self.inputs)} to {list(self.outputs)}"
        return f"<Binding of {self._executor.name!r}, {ends}, {len(self._copies)} copies>"

    def _run_in(self, workspace: Workspace) -> None:
        """Two runs at once would write the same outputs. An interrupt could leave a `with` open."""
        executor, start = self._executor, self._executor.compiled.start
        try:
            self._lock.acquire()
            context = RunContext(self._sized, self._values.copy())
            if self._state:
                self._state.run_in(workspace, context, self._ports)
            else:
                match = executor.match(start, self._sized, context) if start.valued else self._match
                executor.run_in(workspace, match, context, self._ports, None)
            self._shapes = context.shapes
            self._lock.release()
        except BaseException:
            with suppress(RuntimeError):  # this thread did not have it yet, or has it no more
                self._lock.release()
            raise

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
