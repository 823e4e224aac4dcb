"""The call of one program as a task: with its memory, its turn, and blame for its failures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from moorage._interrupts import interruptibly, uninterrupted
from moorage.compilation.compiled import ProgramCall
from moorage.errors import MoorageError, PluginError
from moorage.graph.values import Array, Tensor
from moorage.memory import Region, Span, bracket
from moorage.memory._region import Mode
from moorage.memory._supply import Supply
from moorage.plugins import Run
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.tasks import RunContext, Task
from moorage.symbolic import Evaluator, evaluated

if TYPE_CHECKING:
    from moorage.runtime.profile import Profiler

_CACHED_BINDINGS = 32


class BoundCall:
    """One program with its memory."""

    def __init__(
        self,
        backend: OpenBackend,
        call: ProgramCall,
        memory: Mapping[str, Span],
        supply: Supply,
        profiler: Profiler | None,
    ) -> None:
        self._backend, self._unsized, self._supply = backend, call.unsized, supply
        self._brackets = _brackets(call, memory)
        self._resize: Callable[[Sequence[int]], Run]
        plugin = backend.backend
        if profiler is not None:
            self._resize = lambda s: partial(
                profiler.measure, plugin, *evaluated((call, memory), s)
            )
        elif call.symbolic:
            with backend.blamed("bind a program"):
                self._resize = plugin.bind_symbolic(call.program, memory)
        else:
            self._resize = _by_places(partial(plugin.bind, call.program), memory)

    def task(self, _: object, symbols: Sequence[int]) -> Task:
        backend = self._backend
        with backend.blamed("bind a program"):
            run = self._resize(symbols)
        if not callable(run):
            raise PluginError(
                f"`bind` of backend {backend.id!r} returned {run!r:.60}, not the function that "
                "runs the program."
            )
        if self._brackets or backend.turn is not None:
            run = partial(_in_turn, run, self._brackets, backend.turn)
        if self._unsized:
            return partial(_call_and_hold, backend, run, self._unsized, self._supply)
        return partial(_call, backend, run)


def _by_places(
    bind: Callable[[Mapping[str, Span]], Run], memory: Mapping[str, Span]
) -> Callable[[Sequence[int]], Run]:
    """A program of plain sizes moves with the shape if it reads another backend's arena."""
    places = Evaluator(number for span in memory.values() for number in span[1:])

    @lru_cache(maxsize=_CACHED_BINDINGS)
    def bound(*numbers: int) -> Run:
        spans = map(Span, (span.region for span in memory.values()), numbers[::2], numbers[1::2])
        return bind(dict(zip(memory, spans, strict=True)))

    return lambda symbols: bound(*places(symbols))


def _call(backend: OpenBackend, run: Run, context: object) -> Mapping[str, Array] | None:
    try:
        return run()
    except MoorageError:
        raise
    except (Exception, SystemExit) as error:
        raise backend.failure("run a program", error) from error


def _call_and_hold(
    backend: OpenBackend, run: Run, unsized: tuple[Tensor, ...], supply: Supply, context: RunContext
) -> None:
    results = _call(backend, run, context) or {}
    for declared in unsized:
        array = results.get(declared.name)
        if not isinstance(array, np.ndarray) or array.dtype != declared.dtype:
            raise PluginError(
                f"Backend {backend.id!r} must return {declared.name!r} as an array of "
                f"{declared.dtype}, since its size depends on the data. It gave {array!r:.60}."
            )
        tensor = Tensor(declared.name, array.dtype, array.shape)
        context.hold(tensor, array, supply, "its size depends on the data")


def _brackets(call: ProgramCall, memory: Mapping[str, Span]) -> dict[Region, Mode]:
    """The regions that must be handed to the backend for each run, and back after it."""
    if not any(span.region.bracketed for span in memory.values()):
        return {}
    modes: dict[Region, Mode] = {}
    for step in call.program.steps:
        for name in step.reads:
            modes.setdefault(memory[name].region, "r")
        for name in (*step.writes, *step.scratch):
            modes[memory[name].region] = "rw"
    return {region: mode for region, mode in modes.items() if region.bracketed}


@uninterrupted
def _in_turn(
    run: Run, brackets: Mapping[Region, Mode], turn: AbstractContextManager[object] | None
) -> Mapping[str, Array] | None:
    with ExitStack() as stack:
        if turn is not None:
            stack.enter_context(turn)
        if brackets:
            stack.enter_context(bracket(brackets))
        return interruptibly(run)
