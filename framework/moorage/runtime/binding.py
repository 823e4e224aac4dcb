"""A network with its inputs and outputs fixed, to be run many times."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType
from typing import TYPE_CHECKING

from moorage._fork import watch_forks
from moorage.memory import TensorHandle
from moorage.runtime.transfers import Value
from moorage.runtime.wiring import Wiring

if TYPE_CHECKING:
    from moorage.runtime.network import Network


class Binding:
    """Made by `Network.bind`. It keeps its tensors alive, and survives a swap of allocators."""

    def __init__(self, network: Network, wiring: Wiring) -> None:
        self._network = network  # a network that nothing holds is collected, and forgotten
        self._engine, self._queue, self._wiring = network._engine, network._queue, wiring
        self._handles = tuple(dict.fromkeys((*wiring.inputs.values(), *wiring.outputs.values())))
        self._values: dict[str, Value] = {n: wiring.ports.by_name[n].span for n in wiring.inputs}
        self._after_fork()
        watch_forks(self)

    @property
    def inputs(self) -> Mapping[str, TensorHandle]:
        return MappingProxyType(self._wiring.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorHandle]:
        return MappingProxyType(self._wiring.outputs)

    def run(self) -> None:
        """Read the inputs as they are now, write the outputs, and wait for the device."""
        begun = self._begin()
        try:
            self._run()
        finally:
            end_runs(begun)

    def submit(self) -> Future[None]:
        """Queue a run. The tensors cannot be mapped until its future is done."""
        begun = self._begin()

        def work() -> None:
            try:
                self._run()
            finally:
                end_runs(begun)

        try:
            future = self._queue.submit(work)
        except BaseException:
            end_runs(begun)
            raise
        future.add_done_callback(lambda _: end_runs(begun))  # for one that is cancelled
        return future

    def __repr__(self) -> str:
        ends = f"{list(self.inputs)} to {list(self.outputs)}"
        return f"<Binding of {self._engine.name!r}, {ends}, {len(self._wiring.copies)} copies>"

    def _begin(self) -> list[TensorHandle]:
        self._engine.loaded()
        return begin_runs(self._handles)

    def _run(self) -> None:
        engine, wiring = self._engine, self._wiring
        with self._lock:  # two runs at once would write the same outputs
            stage = engine.first(wiring.sized, self._values) if engine.keys else wiring.stage
            engine.run(stage, self._values.copy(), wiring.ports)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def begin_runs(handles: Sequence[TensorHandle]) -> list[TensorHandle]:
    begun: list[TensorHandle] = []
    try:
        for handle in handles:
            handle._begin_run()
            begun.append(handle)
    except BaseException:
        end_runs(begun)
        raise
    return begun


def end_runs(begun: list[TensorHandle]) -> None:
    """Empties the list, so that a second call does nothing."""
    while begun:
        try:
            begun.pop()._end_run()
        except BaseException:
            end_runs(begun)
            raise
