"""One kernel for many jobs that differ only in the numbers of their nest or epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from moorage.plugins.compiler import Epilogue, Nest, generalise
from moorage_cl._dispatch import Dispatch, Job
from moorage_cl._nests import NestJob
from moorage_cl._products import Product
from moorage_cl._transformers import Rows
from moorage_cl._windows import Sliding
from moorage_cl._winograd import Transform

if TYPE_CHECKING:
    from moorage_cl._device import Limits


@dataclass(frozen=True, slots=True)
class _General:
    job: Job
    parameters: tuple[int, ...]

    def dispatch(self, limits: Limits) -> Dispatch:
        return self.job.dispatch(limits).given(self.parameters)


def generalised(jobs: Sequence[Job]) -> list[Job]:
    codes = list(map(_code, jobs))
    general = generalise(filter(None, codes))
    return [
        _with_code(job, *general[code]) if code in general else job
        for job, code in zip(jobs, codes, strict=True)
    ]


def _code(job: Job) -> Nest | Epilogue | None:
    match job:
        case NestJob():
            return job.nest
        case Product() | Transform():
            return job.epilogue
        case Sliding() | Rows():
            return job.task.epilogue
    return None


def _with_code(job: Job, code: Any, parameters: tuple[int, ...]) -> Job:
    match job:
        case NestJob():
            job = replace(job, nest=code)
        case Product() | Transform():
            job = replace(job, epilogue=code)
        case Sliding():
            job = Sliding(replace(job.task, epilogue=code))
        case Rows():
            job = Rows(replace(job.task, epilogue=code))
    return _General(job, parameters)
