"""Dispatches with their memory, and the kernel objects that do them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from moorage.errors import BackendError
from moorage.memory import Span
from moorage.plugins.sizes import known
from moorage_cl._device import Limits
from moorage_cl._dispatch import Dispatch
from moorage_cl._driver import Kernel
from moorage_cl._library import KernelLibrary
from moorage_cl._memory.regions import MAPPABLE, locate
from moorage_cl._menus import Tiling
from moorage_cl._tiles import AnyTile, usable

VECTOR_BYTES = 16


class Operand(NamedTuple):
    """One buffer of a launch, as the driver knows it."""

    buffer: cl.Buffer
    offset: int
    size: int
    aligned: bool
    """Whether it starts on a vector's boundary, for every shape."""

    @classmethod
    def of(cls, span: Span) -> "Operand":
        buffer, offset = locate(span)
        in_host = span.region.zero_copy and span.region.block.source in MAPPABLE
        starts = (offset, span.address) if in_host else (offset,)  # other buffers start aligned
        return cls(buffer, offset, span.size, all(known(at % VECTOR_BYTES == 0) for at in starts))


class Work(NamedTuple):
    """A dispatch with its buffers."""

    dispatch: Dispatch
    tiling: Tiling | None
    operands: Sequence[Operand]

    @property
    def words(self) -> list[int]:
        """The kernel's last argument."""
        return [*(operand.offset for operand in self.operands), *self.dispatch.numbers.values()]

    @property
    def sizes(self) -> list[int]:
        """All that its indices must reach."""
        return [*self.dispatch.sizes, *(operand.size for operand in self.operands)]


class Request(NamedTuple):
    """What one kernel object is to be built for."""

    work: Work
    words: NDArray[np.int64]
    """Where the values of `work.words` will be."""
    tile: AnyTile | None
    wide: bool
    """Whether its indices have 64 bits."""

    @property
    def dispatch(self) -> Dispatch:
        dispatch, tiling, _ = self.work
        return tiling.applied(dispatch, self.tile) if tiling and self.tile else dispatch


def bind_kernels(requests: Sequence[Request], library: KernelLibrary) -> list[Kernel]:
    """New kernel objects, which nothing else shares. Each still needs a `resize`."""
    limits = library.device.limits
    entries = library.build([_source(request, limits) for request in requests])
    kernels = []
    for request, entry in zip(requests, entries, strict=True):
        dispatch, buffers = request.dispatch, [operand.buffer for operand in request.work.operands]
        table = dispatch.needs_table(limits)
        kernel = Kernel(entry, buffers, request.words, dispatch.group_size, dispatch.share, table)
        if not kernel.fits():
            (kernel,) = bind_kernels([_smaller(request, limits)], library)
        kernels.append(kernel)
    return kernels


def _source(request: Request, limits: Limits) -> str:
    dispatch, aligned = request.dispatch, all(each.aligned for each in request.work.operands)
    return dispatch.source(aligned=aligned, wide=request.wide, table=dispatch.needs_table(limits))


def _smaller(request: Request, limits: Limits) -> Request:
    """In place of one that the driver holds to smaller groups."""
    work, refused = request.work, request.dispatch
    if refused.group_size == 1:
        raise BackendError("The OpenCL device cannot run a kernel even with one work-item a group.")
    if work.tiling is None:
        return request._replace(work=work._replace(dispatch=refused.halved()))
    tiles = usable(limits, work.tiling.cores)
    smaller = [tile for tile in tiles if 2 * tile.group_size <= refused.group_size]
    rows, columns = refused.share
    nearest = min(smaller, key=lambda tile: abs(tile.rows - rows) + abs(tile.columns - columns))
    return request._replace(tile=nearest)
