"""The check of an author's own models."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moorage._arguments import items_of
from moorage.errors import FileError, InputError
from moorage.graph.values import Array, Tensor
from moorage.runtime.network import Network
from moorage.testing._case import compare
from moorage.testing._memory import swapped
from moorage.testing._subject import OwnModel, Trial
from moorage.testing._verdict import NotChecked, during, expect

_OPEN_SIZE = 32


def parse_models(given: Sequence[Any]) -> tuple[OwnModel, ...]:
    """Each is a model as `Runtime.load` takes it, or a pair of one and its inputs."""
    if (items := items_of(given)) is None:
        raise InputError(f"`models` is a list, not {given!r:.60}.")
    parsed = []
    for number, item in enumerate(items, 1):
        model, inputs = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"The inputs of model {number} are a dict, not {inputs!r:.60}.")
        name = f"model {number}"
        if isinstance(model, str | os.PathLike):
            if not (path := Path(model)).is_file():
                raise FileError(f"There is no model file {str(path)!r}.")
            name += f", {path.name}"
        parsed.append(OwnModel(name, model, inputs))
    return tuple(parsed)


def models(trial: Trial) -> str:
    """The backend's share of each model gives what other backends do, before a swap and after."""
    if not trial.subject.models:
        raise NotChecked("None was given.")
    shares: list[str] = []
    with trial.subject.started(trial.journal, alone=False) as with_others:
        others = [info for info in with_others.runtime.find() if info.id != trial.id]
        if not others:
            trial.journal.note(gap="There is no other backend to compare the models with.")
            raise NotChecked("There is no other backend to compare with.")
        # A last resort is made to be right, where the others are made to be fast.
        plain = [info.id for info in sorted(others, key=lambda i: not i.capabilities.fallback)]
        with_others.attempt(
            trial.subject.models, lambda own: shares.append(_check(with_others, own, plain))
        )
    return "; ".join(shares)


def _check(trial: Trial, own: OwnModel, others: Sequence[str]) -> str:
    with during(f"On {others[0]!r}, to compare with"):
        oracle = trial.runtime.load(own.model, backends=others)
        inputs = own.inputs or {name: _random(t) for name, t in oracle.inputs.items()}
        expected = oracle.run(inputs)
        oracle.unload()
    placed: list[str | None] = []

    def verify(network: Network) -> None:
        placed[:] = [node.backend for node in network.report().placement if node.backend]
        expect(trial.id in placed, "the backend takes none of its nodes.")
        for name, output in network.run(inputs).items():
            if isinstance(output, np.ndarray):
                compare(f"output {name!r}", output, expected[name], f"backend {others[0]!r}")

    swapped(trial, lambda: trial.runtime.load(own.model, backends=[trial.id, *others]), verify)
    return f"{own.name}: {placed.count(trial.id)} of {len(placed)} nodes"


def _random(tensor: Tensor) -> Array:
    """An open batch is 1. Integers are ones, which suit both a token and a mask."""
    if tensor.shape is None:
        raise InputError(f"Input {tensor.name!r} has no known rank. Give the model's inputs.")
    dims = [d if type(d) is int else _OPEN_SIZE if at else 1 for at, d in enumerate(tensor.shape)]
    floating = tensor.dtype is not None and tensor.dtype.kind not in "biu"
    values = np.random.default_rng(0).random(dims) if floating else np.ones(dims)
    return np.asarray(values, tensor.dtype)
