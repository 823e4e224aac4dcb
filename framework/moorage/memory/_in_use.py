"""Keeping a caller's tensors from being mapped or freed while a run uses them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar, TypeVarTuple

from moorage.memory._handle import TensorHandle

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def while_in_use(
    handles: Sequence[TensorHandle],
    work: Callable[[*_Arguments], _Result],
    *arguments: *_Arguments,
) -> _Result:
    """Call `work`. There is no `finally`, since a KeyboardInterrupt could cut that one short."""
    run = object()
    try:
        for handle in handles:
            handle._begin_run(run)
        result = work(*arguments)
        for handle in handles:
            handle._end_run(run)
        return result
    except BaseException:
        _end(handles, run)
        raise


class Reservation:
    """The guard of a run that is queued. Whichever of `use` and `cancel` comes first ends it."""

    def __init__(self, handles: Sequence[TensorHandle]) -> None:
        self._handles = handles
        self._outcome: dict[None, str] = {}

    def begin(self) -> None:
        for handle in self._handles:
            handle._begin_run(self)

    def use(self, work: Callable[[], None]) -> None:
        if self._settle("used"):
            try:
                work()
            finally:
                self._end()

    def cancel(self) -> None:
        if self._settle("cancelled"):
            self._end()

    def _end(self) -> None:
        _end(self._handles, self)
        self._handles = ()  # the future keeps this object, and must not keep the memory

    def _settle(self, outcome: str) -> bool:
        return self._outcome.setdefault(None, outcome) == outcome


def _end(handles: Sequence[TensorHandle], run: object) -> None:
    with ExitStack() as each:  # even if the allocator of one fails to free it
        for handle in handles:
            each.callback(handle._end_run, run)
