"""Choosing the tiles of products by timing them, in place of the rule."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyopencl as cl

from moorage.plugins import progress
from moorage_cl import _tuning_file
from moorage_cl._binding import Operand, Work, bind_kernels, time_kernels
from moorage_cl._device import driver_errors
from moorage_cl._library import Library
from moorage_cl._products import Product
from moorage_cl._tiles import ranked
from moorage_cl._tuning_file import Choice

_TRIED = {"rapid": 3, "normal": 8, "exhaustive": None}  # of the tiles, in the rule's order
_REPEATS = 4


class Tuner:
    """The choices of one tuning file, or of none, for one device."""

    def __init__(self, library: Library, path: Path | None) -> None:
        self._library, self._device, self._path = library, library.device, path
        self._name = f"{self._device.name} | {self._device.driver}"
        self._choices = _tuning_file.read(path, self._name) if path else {}
        self._lock = threading.Lock()  # two timings at once would spoil each other

    def tuned(self, works: Sequence[Work], level: str) -> list[Work]:
        """The same work with the best tiles known, after timing what this level has not yet."""
        if level != "none":
            with self._lock:
                self._tune(works, level)
        return [self._with_choice(work) for work in works]

    def _tune(self, works: Sequence[Work], level: str) -> None:
        products = {
            job.signature: (job, operands)
            for job, operands in works
            if isinstance(job, Product) and not job.backwards  # that would leave its stand-ins
        }
        known = {name for name, choice in self._choices.items() if choice.covers(level)}
        wanted = [name for name in products if name not in known]
        if not wanted:
            return
        try:
            for done, name in enumerate(wanted):
                progress("Tuning OpenCL kernels", done, len(wanted))
                self._choices[name] = self._quickest(*products[name], level)
            progress("Tuning OpenCL kernels", len(wanted), len(wanted))
        finally:  # an interrupted tuning keeps what it has found
            if self._path:
                _tuning_file.merge(self._path, self._name, self._choices)

    def _quickest(self, product: Product, operands: Sequence[Operand], level: str) -> Choice:
        tiles = ranked(product.sizes, self._device.limits)[: _TRIED[level]]
        stand_ins = [self._stand_in(operand) for operand in operands]
        works = [Work(replace(product, tile=tile), stand_ins) for tile in tiles]
        kernels = bind_kernels(works, self._library, self._device.limits)
        seconds = np.reshape(time_kernels(kernels * _REPEATS, self._device), (_REPEATS, -1))
        return Choice(tuple(tiles[seconds.min(axis=0).argmin()]), level)

    def _stand_in(self, operand: Operand) -> Operand:
        """The real memory may not be touched yet, and may be protected."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        with driver_errors("allocate memory for tuning"):
            zeros = cl.Buffer(self._device.context, flags, hostbuf=np.zeros(operand.size, np.uint8))
        return operand._replace(buffer=zeros, offset=0)

    def _with_choice(self, work: Work) -> Work:
        job = work.job
        if isinstance(job, Product) and (choice := self._choices.get(job.signature)):
            for tile in ranked(job.sizes, self._device.limits):  # a file cannot add to these
                if tile == choice.tile:
                    return work._replace(job=replace(job, tile=tile))
        return work
