"""The last part of `specialise`: each step's job becomes a menu of kernels, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from moorage.plugins import Program
from moorage.plugins.compiler import Epilogue, Launch, Nest, generalise
from moorage.plugins.sizes import bounds
from moorage_cl._dispatch import is_open
from moorage_cl._menus import Job, Menu
from moorage_cl._nests import NestJob
from moorage_cl._products import Product
from moorage_cl._transformers import RowsJob
from moorage_cl._windows import WindowJob
from moorage_cl._winograd import Transform

if TYPE_CHECKING:
    from moorage_cl._device import Limits


def with_menus(program: Program, limits: Limits) -> Program:
    """Jobs that differ only in the numbers of their nest or epilogue come to share a kernel."""
    steps = {at: step for at, step in enumerate(program.steps) if isinstance(step.data, Launch)}
    jobs = [_job(step.data) for step in steps.values()]
    codes = list(map(_code, jobs))
    general = generalise(filter(None, codes))
    menus = []
    for step, job, code in zip(steps.values(), jobs, codes, strict=True):
        launch: Launch = step.data
        shared, parameters = general.get(code, (None, ())) if code else (None, ())
        menu = (_with_code(job, shared) if shared else job).menu(limits)
        dispatches = tuple(dispatch.with_parameters(parameters) for dispatch in menu.dispatches)
        if launch.arguments and not isinstance(job, NestJob):
            dispatches = tuple(replace(d, when=d.when & launch.arguments[0]) for d in dispatches)
        sizes = [program.buffers.get(name, 0) for name in launch.buffers]
        sizes += (size for dispatch in dispatches for size in dispatch.sizes)
        menus.append(Menu(dispatches, menu.tiling, _reach(sizes)))
    for (at, step), menu in zip(steps.items(), _with_common_constants(menus), strict=True):
        steps[at] = replace(step, data=replace(step.data, kernel=menu, arguments=()))
    return replace(program, steps=tuple(steps.get(at, s) for at, s in enumerate(program.steps)))


def _with_common_constants(menus: list[Menu]) -> list[Menu]:
    """Products that share a kernel compile in the steady numbers on which they all agree."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    for at, menu in enumerate(menus):
        if menu.tiling and (product := menu.dispatches[0]).steady:
            tiles = () if is_open(*menu.tiling.sizes) else menu.tiling.tiles
            form = (*product.macros.items(), *product.fixed.items(), product.whole_vectors)
            families[product.code, form, product.steady, tiles].append(at)
    found = menus.copy()
    for family in families.values():
        products = [menus[at].dispatches[0] for at in family]
        common = [n for n in products[0].steady if len({p.numbers[n] for p in products}) == 1]
        for at, product in zip(family, products, strict=True):
            found[at] = replace(menus[at], dispatches=(product.with_constants(common),))
    return found


def _reach(sizes: Iterable[int]) -> int:
    return max(abs(end) for size in sizes for end in bounds(size))


def _job(launch: Launch) -> Job:
    kernel = launch.kernel
    return NestJob(kernel, launch.arguments) if isinstance(kernel, Nest) else kernel


def _code(job: Job) -> Nest | Epilogue | None:
    match job:
        case NestJob():
            return job.nest
        case Product() | Transform():
            return job.epilogue
        case WindowJob() | RowsJob():
            return job.task.epilogue
    return None


def _with_code(job: Job, code: Any) -> Job:
    match job:
        case NestJob():
            return replace(job, nest=code)
        case Product() | Transform():
            return replace(job, epilogue=code)
        case WindowJob():
            return WindowJob(replace(job.task, epilogue=code))
        case RowsJob():
            return RowsJob(replace(job.task, epilogue=code))
    return job
