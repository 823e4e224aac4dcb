"""`IOBinding`: inputs and outputs that are named before a run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray

from moorage import Binding, MoorageError
from moorage.errors import InputError, UnsupportedError, unknown
from moorage.ort import _errors
from moorage.ort._options import RunOptions
from moorage.ort._runner import Runner, check_not_terminated
from moorage.ort._values import OrtValue, array_at, check_device


class _Session(Protocol):
    """A session, as far as a binding needs to know it."""

    _runner: Runner


class IOBinding:
    """Tensors by name, for `run_with_iobinding`. A run reads the inputs as they are then.

    `Network.bind` costs more than a copy, and many libraries bind anew for each run. So a run
    copies, until the same tensors come a second time and every output has its memory.
    """

    def __init__(self, session: _Session) -> None:
        header = session._runner.header
        self._input_names = {each.name for each in (*header.inputs, *header.overridable)}
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        """None where each run makes a new tensor."""
        self._made: dict[str, OrtValue] = {}
        self._changed()

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: int | DTypeLike,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._input_names:
            raise _errors.RuntimeException(str(unknown("input", name, self._input_names)))
        self._inputs[name] = _checked(ortvalue)
        self._changed()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: int | DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run makes the output, in whatever shape it has."""
        check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError("An output with a `buffer_ptr` needs its `element_type` and `shape`.")
        else:
            self._outputs[name] = OrtValue(array_at(buffer_ptr, shape, element_type))
        self._changed()

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = _checked(ortvalue)
        self._changed()

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        values = (own or self._made.get(name) for name, own in self._outputs.items())
        return [value for value in values if value is not None]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._changed()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._made = {}
        self._changed()

    def synchronize_inputs(self) -> None:
        """Host memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """A run has waited for its device when it returns."""

    def _changed(self) -> None:
        self._binding: Binding | None = None
        self._runs = 0

    def _run(self, runner: Runner, options: RunOptions | None) -> None:
        try:
            check_not_terminated(options)
            if self._runs == 1 and all(self._outputs.values()):
                self._bind(runner)
            if self._binding is None:
                self._run_and_copy(runner)
            else:
                self._binding.run()
            self._runs += 1
        except MoorageError as error:
            raise _errors.RuntimeException(str(error)) from error.__cause__

    def _bind(self, runner: Runner) -> None:
        """Tensors that `bind` refuses, such as an output that overlaps an input, stay copied."""
        outputs = {name: value.numpy() for name, value in self._outputs.items() if value}
        with suppress(InputError, UnsupportedError):
            self._binding = runner.network.bind(runner.converted(self._inputs), outputs)

    def _run_and_copy(self, runner: Runner) -> None:
        if not self._outputs:
            raise InputError("No output is bound. Call bind_output() for at least one.")
        names = list(self._outputs)
        results = dict(zip(names, runner.run(names, self._inputs, None), strict=True))
        targets = {name: value.numpy() for name, value in self._outputs.items() if value}
        for name, target in targets.items():
            _check_fits(name, OrtValue(results[name]).numpy(), target)
        for name, target in targets.items():
            target[...] = results.pop(name)
        self._made = {name: OrtValue(result) for name, result in results.items()}


def _checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"An OrtValue is needed here, not {type(value).__name__}.")
    return value


def _check_fits(name: str, result: NDArray[Any], target: NDArray[Any]) -> None:
    if (result.dtype, result.shape) != (target.dtype, target.shape):
        raise InputError(
            f"Output {name!r} is {result.dtype}{list(result.shape)}, "
            f"but the tensor bound to it is {target.dtype}{list(target.shape)}."
        )
    if not target.flags.writeable:
        raise InputError(f"Output {name!r} lies in read-only memory.")
