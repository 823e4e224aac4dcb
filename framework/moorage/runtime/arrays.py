"""Runs that take a caller's arrays, and give fresh ones back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from moorage.compilation.compiled import Variant
from moorage.compilation.signature import with_labels
from moorage.errors import MoorageError, OutOfMemoryError, ProtectedError
from moorage.graph.values import Array, Tensor
from moorage.memory import TensorHandle
from moorage.memory._in_use import while_in_use
from moorage.memory._transfers import Value
from moorage.runtime.connector import check_protection
from moorage.runtime.executor import Executor
from moorage.runtime.ports import Ports
from moorage.runtime.tasks import RunContext

if TYPE_CHECKING:
    from moorage.runtime.profile import Profiler

Runner: TypeAlias = Callable[[RunContext, Ports, "Profiler | None"], Variant]
"""Runs once, with or without a state, and returns the last variant."""


class ArrayRuns:
    """Checks the inputs of a network's runs, and collects their outputs."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self.signature = executor, executor.signature
        self._latest: dict[str, Tensor] = {}
        """Each input as it was last accepted. Another array like it needs no check."""

    def run(
        self,
        inputs: Mapping[str, Any],
        run: Runner,
        profiler: Profiler | None,
        outputs: Sequence[str] | None = None,
    ) -> dict[str, Array]:
        executor, signature = self._executor, self.signature
        executor.loaded()
        if executor.protected:
            raise ProtectedError(
                f"Network {executor.name!r} is protected, so no result can come back as an array. "
                "Use bind(), and pass the outputs on with export_fd()."
            )
        inputs = signature.completed(signature.spread(inputs))
        wanted = None if outputs is None else signature.chosen(outputs)
        sized: dict[str, Tensor] = {}
        values: dict[str, Any] = {}
        handles = []
        try:
            for name in signature.inputs:
                value, tensor = inputs[name], self._latest.get(name)
                if tensor is None or not _is_like(value, tensor):
                    if isinstance(value, TensorHandle):
                        handles.append(value)
                    tensor, value = self._input(name, value)
                    self._latest[name] = tensor
                sized[name], values[name] = tensor, value
            arguments = RunContext(sized, values, wanted=wanted), executor.unbound, profiler
            last = while_in_use(handles, run, *arguments) if handles else run(*arguments)
        except MemoryError as error:
            if isinstance(error, MoorageError):
                raise
            raise OutOfMemoryError(
                f"The host has no room for the arrays of a run of {executor.name!r}. "
                f"{error}".rstrip()
            ) from None
        names = signature.outputs if wanted is None else wanted
        results = {name: values[last.origin(name)] for name in names}
        for output in signature.labelled:
            if output.name in results:
                results[output.name] = with_labels(output, results[output.name])
        return results

    def _input(self, name: str, given: Any) -> tuple[Tensor, Value]:
        if isinstance(given, TensorHandle):
            check_protection(self._executor, name, given, output=False)
            tensor = self.signature.sized(name, given)
            return tensor, given._held("run with").span(0, tensor.nbytes)
        array = self.signature.array(name, given)
        tensor = self.signature.sized(name, array)
        return tensor, array if array.dtype.isnative else array.astype(tensor.dtype)


def _is_like(value: object, tensor: Tensor) -> bool:
    return type(value) is np.ndarray and value.shape == tensor.shape and value.dtype == tensor.dtype
