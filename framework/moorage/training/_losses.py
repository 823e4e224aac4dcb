"""The losses: what targets they take, and the nodes of their value and gradient."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from moorage.errors import InputError, UnsupportedError
from moorage.graph.values import Array, Tensor
from moorage.training._tape import Tape


class Loss(Protocol):
    """A loss function, as nodes of a training step."""

    def targets(self, tape: Tape, output: Tensor) -> Tensor:
        """The input that holds the targets for this output."""

    def record(self, tape: Tape, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss, and its gradient at the output."""

    def check(self, given: Array, output: Tensor) -> None:
        """Refuse targets of the right shape whose values or dtype are wrong."""


class CrossEntropy:
    """The cross-entropy of a softmax.

    The output holds logits, with the classes along axis 1; the targets are class numbers.
    """

    def targets(self, tape: Tape, output: Tensor) -> Tensor:
        if len(output.dims) < 2:
            raise UnsupportedError(
                f"Cross-entropy needs logits of shape [batch, classes, ...], "
                f"but {output.name!r} has the shape {list(output.dims)}."
            )
        return tape.input("labels", np.int64, (output.dims[0], *output.dims[2:]))

    def record(self, tape: Tape, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        count, classes, *places = output.dims
        numbers = np.arange(classes, dtype=np.int64).reshape(-1, *(1,) * len(places))
        chosen = tape("Equal", tape.reshape(targets, (count, 1, *places)), numbers)
        logs, share = tape("LogSoftmax", output, axis=1), 1 / math.prod(targets.dims)
        loss = tape.scale(tape.sum_to(tape("Where", chosen, logs, 0.0), ()), -share)
        error = tape("Sub", tape("Exp", logs), tape("Where", chosen, 1.0, 0.0))
        return loss, tape.scale(error, share)

    def check(self, given: Array, output: Tensor) -> None:
        classes = output.dims[1]
        if given.dtype.kind not in "iu":
            raise InputError(f"Labels are the numbers of classes: integers, not {given.dtype}.")
        if (wrong := given[(given < 0) | (given >= classes)]).size:
            raise InputError(
                f"Label {wrong[0]} is out of range: the model has {classes} classes, "
                f"numbered 0 to {classes - 1}."
            )


class MeanSquared:
    """The mean squared error. The targets have the output's shape."""

    def targets(self, tape: Tape, output: Tensor) -> Tensor:
        return tape.input("targets", np.float32, output.dims)

    def record(self, tape: Tape, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        error, share = tape("Sub", output, targets), 1 / math.prod(output.dims)
        loss = tape.scale(tape.sum_to(tape("Mul", error, error), ()), share)
        return loss, tape.scale(error, 2 * share)

    def check(self, given: Array, output: Tensor) -> None:
        if given.dtype.kind not in "biuf":
            raise InputError(f"Targets are real numbers, not {given.dtype}.")


LOSSES: Mapping[str, Loss] = {"cross_entropy": CrossEntropy(), "mse": MeanSquared()}
