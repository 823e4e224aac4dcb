"""Checks that go through every operator that a backend takes, and through many shapes."""

from collections.abc import Sequence
from functools import cache
from itertools import islice

from moorage.testing import _own_cases
from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder
from moorage.testing._networks import networks
from moorage.testing._rig import rig_of
from moorage.testing._subject import Trial
from moorage.testing._verdict import NotChecked, during

_BATCHES = (3, 1, 37, 3)
_SIZES = ((2, 5, 7), (1, 1, 1), (3, 12, 4), (1, 19, 17), (2, 5, 7))
_LARGE_ROWS = 2003
"""So many that a run reads the caller's array where it lies, and makes no copy."""


def operators(trial: Trial) -> str:
    """Each operator that the backend takes is right, for each of its attributes."""
    return trial.sweep(trial.cases(), trial.verify)


def bounds(trial: Trial) -> str:
    """A run writes only to what it declares, and reads nothing that it has not written."""

    def guarded(case: Case) -> None:
        rig = rig_of(trial, case)
        with rig.bound() as bound:
            rig.verify(bound)
            rig.verify(bound)

    return trial.sweep(trial.cases(), guarded)


def shapes(trial: Trial) -> str:
    """One network with open sizes is right for each shape, in any order."""
    streams = [
        *_chain(trial, _BATCHES),
        *zip(*(networks(*sizes, symbolic=True) for sizes in _SIZES), strict=True),
    ]
    return sweep_streams(trial, [stream for stream in streams if trial.takes(stream[0])])


def symbolic_sizes(trial: Trial) -> str:
    """One program serves sizes of 0, and inputs so large that a run reads them in place."""
    if not trial.capabilities.symbolic_sizes:
        raise NotChecked("Not claimed.")
    batches = (3, 0, _LARGE_ROWS, _LARGE_ROWS, 5)
    folds = [
        [_fold(op, length) for length in (3, 0, 1, 70, 0)]
        for op in ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin")
    ]
    return sweep_streams(trial, [*_chain(trial, batches), *(f for f in folds if trial.takes(f[0]))])


def _chain(trial: Trial, batches: Sequence[int]) -> list[Sequence[Case]]:
    """The first chain that the backend takes, if any, with each of these batches."""
    streams = zip(*(_own_cases.chains(rows, symbolic=True) for rows in batches), strict=True)
    return list(islice((stream for stream in streams if trial.takes(stream[0])), 1))


@cache
def _fold(op: str, length: int) -> Case:
    net = ModelBuilder(opset=18, sizes={"n": length}, symbolic=True)
    net.node(op, net.input(3, "n"), net.stored([1]))
    return net.case(f"{op} along an open axis", oracle="formulas")


def sweep_streams(trial: Trial, streams: Sequence[Sequence[Case]]) -> str:
    """A stream is one model with inputs of one shape after another."""
    by_name = {stream[0].name: stream for stream in streams}

    def check(first: Case) -> None:
        seen: list[str] = []
        with trial.load(first) as network:
            for turn, case in enumerate(by_name[first.name]):
                fresh = case.shuffled(turn) if _shape(case) in seen else case
                seen.append(_shape(case))
                with during(f"With the shapes {', '.join(seen)} in turn"):
                    fresh.verify(network.run(fresh.inputs))

    return trial.sweep([stream[0] for stream in streams], check)


def _shape(case: Case) -> str:
    """That of the first input, and the value of each scalar."""
    first, *others = case.inputs.values()
    scalars = "".join(f" with {each}" for each in others if not each.ndim)
    return "×".join(map(str, first.shape)) + scalars
