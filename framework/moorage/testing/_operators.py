"""Checks that go through every operator that a backend takes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from moorage._progress import progress
from moorage.errors import UnsupportedError
from moorage.testing import _own_cases, _rig
from moorage.testing._case import Case
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, during, expect, explain

_LISTED = 10


def operators(trial: Trial) -> str:
    """Each operator that the backend takes gives the results of `onnx.reference`."""
    return _for_each("Checking operators", trial, trial.verify)


def bounds(trial: Trial) -> str:
    """A run writes only to what it declares, and reads nothing that it has not written."""

    def guarded(case: Case) -> None:
        rig = rig_of(trial, case)
        with rig.bound() as bound:
            rig.verify(bound)
            rig.verify(bound)

    return _for_each("Checking bounds", trial, guarded)


def shapes(trial: Trial) -> str:
    """One network with a symbolic dimension is right for each size, in any order."""
    case = next(trial.taken(_own_cases.chains(symbolic=True)), None)
    if case is None:
        raise NotChecked("The backend takes none of the kit's models with a symbolic dimension.")
    network = trial.load(case)
    sizes = (3, 1, 37, 3)
    for seed, rows in enumerate(sizes):
        inputs = {name: np.array(x[:rows]) for name, x in case.shuffled(seed).inputs.items()}
        with during(f"{case.name}, with batches of {sizes[: seed + 1]} in turn"):
            replace(case, inputs=inputs).verify(network.run(inputs))
    return f"{case.name}, with batches of {', '.join(map(str, sizes))}"


def rig_of(trial: Trial, case: Case) -> _rig.Rig:
    if case.graph is None or not _rig.fits(case.graph):
        raise NotChecked(f"The shapes of {case.name} depend on its data.")
    return _rig.Rig(trial.opened, case, case.graph)


def _for_each(task: str, trial: Trial, check: Callable[[Case], None]) -> str:
    cases, faults, passed, done = trial.cases(), [], [], 0
    for done, case in enumerate(trial.in_time(cases), 1):
        try:
            check(case)
            passed.append(case)
        except (NotChecked, UnsupportedError):
            pass  # a clear refusal, even a late one, gives no wrong answer
        except Exception as error:
            faults.append(f"{case.name}: {explain(error)}")
        progress(task, done, len(cases))
    if faults:
        more = [f"and {len(faults) - _LISTED} more"] if len(faults) > _LISTED else []
        heading = f"{len(faults)} of {done} cases fail."
        raise ConformanceError("\n".join([heading, *faults[:_LISTED], *more]))
    expect(passed, f"The backend accepted {done} cases, and then ran none.")
    ops = {node.op_type for case in passed for node in case.model.graph.node}
    notes = {
        "refused, or not of fixed shape": done - len(passed),
        "NOT REACHED in the time limit": len(cases) - done,
    }
    rest = "".join(f"; {count} {note}" for note, count in notes.items() if count)
    return f"{len(passed)} cases of {len(ops)} operators{rest}"
