"""The object that users train with."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from moorage._arguments import mapping_of
from moorage._fork import watch_forks
from moorage._interrupts import uninterrupted
from moorage._progress import progress
from moorage.compilation.compiled import Arrangement
from moorage.compilation.signature import Signature
from moorage.errors import InputError, ModelError, StateError, UnsupportedError, unknown
from moorage.formats.load import as_onnx
from moorage.graph.values import Array
from moorage.memory._tensors import as_array
from moorage.planning import Strategy
from moorage.runtime.backends import Options
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.report import BackendMemory, Report
from moorage.runtime.request import LoadRequest
from moorage.runtime.runtime import Runtime
from moorage.training import _checkpoints
from moorage.training._derive import DISPOSABLE, LAYER_SCOPE, derive
from moorage.training._losses import LOSSES
from moorage.training._model import Model
from moorage.training._optimisers import SGD, Adam
from moorage.training._runner import Runner
from moorage.training._variables import TRAINABLE, Variables

if TYPE_CHECKING:
    import onnx

_ACTIVATIONS = "activations"
_PLANNERS = {TRAINABLE: "bump", DISPOSABLE: "auto", LAYER_SCOPE: "auto", _ACTIVATIONS: "auto"}
_KEPT_SHAPES = 4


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
        options: Options | None = None,
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise InputError(f"A trainer needs a moorage.Runtime first, not {runtime!r:.60}.")
        if not isinstance(loss, str) or loss not in LOSSES:
            raise unknown("loss", loss, LOSSES)
        if not isinstance(optimizer, SGD | Adam):
            raise InputError(f"`optimizer` is an SGD(...) or an Adam(...), not {optimizer!r:.60}.")
        self._runtime, self._loss, self._optimiser = runtime, LOSSES[loss], optimizer
        self._options, self._planners = options, _planners(runtime, planners)
        self._backends = _backends(runtime, backends)
        self._model = Model(as_onnx(model, runtime._formats()), output, trainable)
        self._runners: dict[tuple[tuple[int, ...], ...], Runner] = {}
        """By the shapes of the inputs, the latest last."""
        self._steps = 0
        self._after_fork()
        watch_forks(self)
        self._settle()
        with ExitStack() as undo:
            undo.callback(self.close)
            self._fill()
            self._reserve(shapes)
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
        with self._turn():
            arrays = self._checked(inputs)
            runner = self._runner({name: array.shape for name, array in arrays.items()})
            given = as_array(targets, "The batch's targets", None)
            if given.shape != runner.targets.dims:
                raise InputError(
                    f"The targets have the shape {list(given.shape)}, but for these inputs "
                    f"the loss takes {list(runner.targets.dims)}."
                )
            self._loss.check(given, runner.output)
            loss = runner.run(arrays, given, self._optimiser._rates(self._steps + 1))
            self._steps += 1
            return loss

    def weights(self) -> dict[str, Array]:
        """A copy of each weight that is trained, by name."""
        with self._turn(), self._variables.held():
            return {name: self._variables.read(name, 0) for name in self._variables.weights}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model as it came, with its present weights, as one ONNX file."""
        self._model.export(_checked_path(path), self.weights())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint: the weights, the optimiser's variables and the number of steps."""
        with self._turn():
            _checkpoints.save(
                _checked_path(path), self._variables, self._model.identity, self._steps
            )

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint. The optimiser's settings, such as `lr`, stay as they are."""
        with self._turn():
            self._steps = _checkpoints.restore(_checked_path(path), self._variables, self._model)

    def report(self) -> Report:
        """Placement and memory for the latest batch shape. Each manager is one of `arenas`."""
        with self._turn():
            backend = self._variables.backend
            report = self._latest.network.report() if self._latest else self._empty_report(backend)
            memory = report.memory[backend.id]
            memory = replace(memory, weight_bytes=memory.weight_bytes + self._variables.nbytes)
            arenas = (replace(arena, pool=arena.pool or _ACTIVATIONS) for arena in report.arenas)
            return replace(
                report,
                memory={**report.memory, backend.id: memory},
                arenas=(self._variables.describe(), *arenas),
            )

    def close(self) -> None:
        """Free all its memory. A second call does nothing."""
        with self._lock:
            while self._latest:
                self._latest.network.unload()
                self._runners.popitem()
            self._variables.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"on {self._variables.backend.id}" if self._variables.leases else "closed"
        return f"<Trainer of {self._model.name!r}, {self._steps} steps, {state}>"

    @property
    def _latest(self) -> Runner | None:
        return next(reversed(self._runners.values()), None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            backend = self._variables.backend
            if not self._variables.leases:
                raise StateError(f"The trainer of {self._model.name!r} is closed.")
            if self._runtime._backends.all().get(backend.id) is not backend:
                raise StateError(
                    f"Backend {backend.id!r} was deregistered, and took the training along."
                )
            yield

    @uninterrupted
    def _settle(self) -> None:
        regions = ("weights", *self._optimiser._update().variables)
        planner, model = self._planners[TRAINABLE], self._model
        with self._runtime._networks.changing("make a trainer"):
            self._variables = Variables(
                self._backends[0], model.weights, regions, planner, model.name
            )
            self._runtime._networks.residents.add(self._variables)

    def _fill(self) -> None:
        stored, variables = self._model.initial(), self._variables
        with variables.held():
            for done, weight in enumerate(self._model.weights, 1):
                variables.write(weight.name, 0, stored[weight.name].value())
                for region in range(1, len(variables.regions)):
                    variables.write(weight.name, region, np.zeros(weight.shape, np.float32))
                progress("Storing trainable weights", done, len(self._model.weights))

    def _reserve(self, shapes: Mapping[str, Sequence[int]] | None) -> None:
        if known := self._model.input_shapes(shapes):
            self._runner(known)

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        signature, arrays = self._model.signature, {}
        signature.completed(inputs)
        for name in signature.inputs:
            array = signature.array(name, inputs[name])
            arrays[name] = array.astype(signature.sized(name, array).dtype, copy=False)
        return arrays

    def _runner(self, shapes: Mapping[str, tuple[int, ...]]) -> Runner:
        key = tuple(shapes.values())
        self._runners[key] = self._runners.pop(key) if key in self._runners else self._load(shapes)
        if len(self._runners) > _KEPT_SHAPES:
            self._runners.pop(next(iter(self._runners))).network.unload()
        return self._runners[key]

    def _load(self, shapes: Mapping[str, tuple[int, ...]]) -> Runner:
        try:
            forward = self._model.sized(shapes)
        except ModelError as error:
            raise InputError(f"These inputs do not fit the model. {error}") from None
        step = derive(forward, self._model.weights, self._loss, self._optimiser)
        planners = {**self._planners, "": self._planners[_ACTIVATIONS]}
        request = LoadRequest(
            name=self._model.name,
            signature=Signature.of(step.graph),
            arrangement=Arrangement(step.ties, frozenset(step.variables), step.pools, LAYER_SCOPE),
            planners=planners,
            backends=[backend.id for backend in self._backends],
            options=self._options,
            share_memory_with=self._latest.network if self._latest else None,
        )
        network = self._runtime._networks.load(step.graph, request)
        with ExitStack() as undo:
            undo.callback(network.unload)
            runner = Runner(network, step, self._variables)
            undo.pop_all()
        return runner

    def _empty_report(self, backend: OpenBackend) -> Report:
        supply, managed = backend.supply, backend.capabilities.managed_memory
        memory = BackendMemory(supply.ledger.name, supply.source.name, 0, 0, managed)
        return Report(self._model.name, False, (), (), {backend.id: memory}, (), (), ())

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def _planners(runtime: Runtime, given: Mapping[str, str | Strategy] | None) -> dict[str, Strategy]:
    chosen = {**_PLANNERS, **mapping_of("planners", given)}
    for manager in chosen.keys() - _PLANNERS.keys():
        raise unknown("memory manager", manager, _PLANNERS)
    return {manager: runtime._backends.planner(choice) for manager, choice in chosen.items()}


def _backends(runtime: Runtime, backends: Sequence[str] | None) -> list[OpenBackend]:
    """The backends that are available. Those before the first that can train are left out."""
    listed = runtime._backends.candidates(backends)
    available = [backend for backend in listed if backend.available]
    for position, backend in enumerate(available):
        if backend.capabilities.non_const_weights:
            return available[position:]
    names = ", ".join(repr(backend.id) for backend in available)
    raise UnsupportedError(f"Training needs the capability non_const_weights, which {names} lacks.")


def _checked_path(path: object) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path is a string or a Path, not {path!r:.60}.")
    return path
