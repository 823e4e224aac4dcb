"""The object that users train with."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from moorage import Report, Runtime
from moorage._arguments import checked_path, mapping_of
from moorage._fork import watch_forks
from moorage._progress import progress
from moorage.errors import InputError, StateError, unknown
from moorage.formats.load import as_onnx
from moorage.graph.values import Array
from moorage.planning import Strategy
from moorage.training import _checkpoints
from moorage.training._derive import DISPOSABLE, LAYER_SCOPE
from moorage.training._losses import LOSSES
from moorage.training._model import TrainedModel
from moorage.training._optimisers import SGD, Adam
from moorage.training._steps import template
from moorage.training._variables import TRAINABLE, Variables, state_tensors

if TYPE_CHECKING:
    import onnx

_ACTIVATIONS = "activations"
_PLANNERS = {TRAINABLE: "bump", DISPOSABLE: "auto", LAYER_SCOPE: "auto", _ACTIVATIONS: "auto"}


class Trainer:
    """Trains the float32 weights of an ONNX model, on the first of `backends`.

    `loss` is "cross_entropy" or "mse". `trainable` names weights, with `*` as a wildcard; by
    default, all of them learn. `shapes` reserves memory now for one batch shape, and any other is
    planned when it first comes. `planners` has a strategy for any of "trainable", "disposable",
    "layer_scope" and "activations". Threads that share a trainer take turns.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto,
        *,
        loss: str,
        optimizer: SGD | Adam,
        backends: Sequence[str] | None = None,
        trainable: Iterable[str] | None = None,
        output: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        planners: Mapping[str, str | Strategy] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise InputError(f"A trainer needs a moorage.Runtime first, not {runtime!r:.60}.")
        if not isinstance(loss, str) or loss not in LOSSES:
            raise unknown("loss", loss, LOSSES)
        if not isinstance(optimizer, SGD | Adam):
            raise InputError(f"`optimizer` is an SGD(...) or an Adam(...), not {optimizer!r:.60}.")
        managers = _planners(planners)
        self._model = TrainedModel(as_onnx(model, runtime._formats()), output, trainable)
        self._optimiser, self._steps, weights = optimizer, 0, self._model.weights
        regions = state_tensors(weights, optimizer._update().variables, self._model.names)
        steps = template(self._model, LOSSES[loss], optimizer, regions)
        self._family = runtime._family(steps, backends, managers, options)
        self._variables = Variables(self._family, weights, regions)
        self._after_fork()
        watch_forks(self)
        with ExitStack() as undo:
            undo.callback(self.close)
            self._fill()
            if known := self._model.input_shapes(shapes):
                self._family.network_for(known)
            self._model.leave_file()
            undo.pop_all()

    @property
    def steps(self) -> int:
        """How many have been taken, those before a checkpoint included."""
        return self._steps

    @property
    def lr(self) -> float:
        """The learning rate. It may be set between steps."""
        return self._optimiser.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._optimiser = replace(self._optimiser, lr=value)

    def step(self, inputs: Mapping[str, Any], targets: Any) -> float:
        """Learn from one batch, and return its mean loss before the update."""
        with self._locked():
            arrays = self._checked(inputs)
            shaped = self._family.network_for({name: array.shape for name, array in arrays.items()})
            feeds = shaped.note.feeds(arrays, targets, self._optimiser._rates(self._steps + 1))
            loss = float(self._family.run(shaped, feeds)[shaped.note.result])
            self._steps += 1
            return loss

    def weights(self) -> dict[str, Array]:
        """A copy of each weight that is trained, by name."""
        with self._locked():
            return {name: self._variables.read(name, 0) for name in self._variables.weights}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it came, with its present weights, as one ONNX file."""
        self._model.export(checked_path(path), self.weights())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the weights, the optimiser's variables and the number of steps."""
        with self._locked():
            _checkpoints.save(
                checked_path(path), self._variables, self._model.identity, self._steps
            )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint. The optimiser's settings, such as `lr`, stay as they are."""
        with self._locked():
            self._steps = _checkpoints.restore(checked_path(path), self._variables, self._model)

    def report(self) -> Report:
        """Placement and memory for the latest batch shape. Each manager is one of `arenas`."""
        with self._locked():
            report = self._family.report()
            arenas = (replace(arena, pool=arena.pool or _ACTIVATIONS) for arena in report.arenas)
            return replace(report, arenas=tuple(arenas))

    def close(self) -> None:
        """Free all its memory. A second call does nothing."""
        with self._lock:
            self._family.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"on {backend}" if (backend := self._family.backend) else "closed"
        return f"<Trainer of {self._model.name!r}, {self._steps} steps, {state}>"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            if self._family.backend is None:
                raise StateError(f"The trainer of {self._model.name!r} is closed.")
            self._family.check()
            yield

    def _fill(self) -> None:
        stored = self._model.initial()
        for done, weight in enumerate(self._model.weights, 1):
            self._variables.write(weight.name, 0, stored[weight.name].value())
            progress("Storing trainable weights", done, len(self._model.weights))

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        signature, arrays = self._model.signature, {}
        signature.completed(inputs)
        for name in signature.inputs:
            array = signature.array(name, inputs[name])
            arrays[name] = array.astype(signature.sized(name, array).dtype, copy=False)
        return arrays

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def _planners(given: Mapping[str, str | Strategy] | None) -> dict[str, str | Strategy]:
    """By pool. The activations are the one that has no name."""
    chosen = {**_PLANNERS, **mapping_of("planners", given)}
    for manager in chosen.keys() - _PLANNERS.keys():
        raise unknown("memory manager", manager, _PLANNERS)
    return {**chosen, "": chosen[_ACTIVATIONS]}
