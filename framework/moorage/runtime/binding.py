"""A network with its inputs and outputs fixed, to be run many times."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, NoReturn

from moorage._fork import watch_forks
from moorage.errors import UnsupportedError
from moorage.memory import TensorHandle
from moorage.runtime.guard import Reservation, guarded
from moorage.runtime.transfers import Value
from moorage.runtime.wiring import Wiring
from moorage.runtime.workspaces import Workspace

if TYPE_CHECKING:
    from moorage.runtime.network import Network


class Binding:
    """Made by `Network.bind`. It keeps its tensors alive, and survives a swap of allocators."""

    def __init__(self, network: Network, wiring: Wiring) -> None:
        self._network = network  # a network that nothing holds is collected, and forgotten
        self._engine, self._queue, self._wiring = network._engine, network._queue, wiring
        self._workspaces = self._engine.household.workspaces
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
        guarded(self._handles, self._workspaces.lend, self._run_in)

    def submit(self) -> Future[None]:
        """Queue a run. The tensors cannot be mapped until its future is done."""
        reservation = Reservation(self._handles)
        try:
            reservation.begin()
            future = self._queue.submit(
                reservation.use, partial(self._workspaces.lend, self._run_in)
            )
            future.add_done_callback(lambda _: reservation.cancel())
            return future
        except BaseException:
            reservation.cancel()
            raise

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("A binding cannot be pickled or copied. Call bind() again.")

    def __repr__(self) -> str:
        ends = f"{list(self.inputs)} to {list(self.outputs)}"
        return f"<Binding of {self._engine.name!r}, {ends}, {len(self._wiring.copies)} copies>"

    def _run_in(self, workspace: Workspace) -> None:
        engine, wiring = self._engine, self._wiring
        with self._lock:  # two runs at once would write the same outputs
            stage = engine.first(wiring.sized, self._values) if engine.keys else wiring.stage
            engine.run_in(workspace, stage, self._values.copy(), wiring.ports, None)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
