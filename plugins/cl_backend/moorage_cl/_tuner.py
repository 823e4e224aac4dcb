"""Choosing the tiles of products by timing them, in place of the rule."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyopencl as cl

from moorage.plugins import progress
from moorage.plugins.sizes import Evaluator, evaluated
from moorage_cl import _tuning_file
from moorage_cl._binding import Operand, Request, Work, bind_kernels
from moorage_cl._device import driver_errors
from moorage_cl._dispatch import NARROW_INDICES, groups_for, is_open
from moorage_cl._library import KernelLibrary
from moorage_cl._menus import Tiling
from moorage_cl._queues import time_kernels
from moorage_cl._ranking import ranked
from moorage_cl._tiles import AnyTile, Sizes
from moorage_cl._tuning_file import Choice

_TRIED = {"rapid": 3, "normal": 8, "exhaustive": None}  # of the tiles, in the rule's order
_REPEATS = 4


class Tuner:
    """The choices of one tuning file, or of none, for one device."""

    def __init__(
        self, library: KernelLibrary, path: Path | None, choices: Mapping[str, Choice] | None = None
    ) -> None:
        self._library, self._device, self._path = library, library.device, path
        self._name = f"{self._device.name} | {self._device.driver}"
        self._choices = _tuning_file.read(path, self._name) if path else dict(choices or {})
        self._lock = threading.Lock()  # two timings at once would spoil each other

    def tile(self, name: str, cores: str) -> AnyTile | None:
        """The best one known for a product. A file cannot add to those that the device can run."""
        choice = self._choices.get(name)
        usable = ranked(Sizes(1, 1, 1, 1), self._device.limits, cores)
        return next((tile for tile in usable if choice and tile == choice.tile), None)

    def matching(self, tiling: Tiling) -> dict[str, AnyTile]:
        """The known tiles of all the products that this one may be, by their names."""
        pattern = tiling.name.format(*(r"\d+" if is_open(n) else int(n) for n in tiling.key))
        if is_open(*tiling.key):
            names = [name for name in tuple(self._choices) if re.fullmatch(pattern, name)]
        else:
            names = [pattern] if pattern in self._choices else []
        return {name: tile for name in names if (tile := self.tile(name, tiling.cores))}

    def tune(self, products: Mapping[str, Work], symbols: Sequence[int], level: str) -> None:
        """Time those that this level has not timed yet."""
        with self._lock:
            known = self._choices
            wanted = [n for n in products if n not in known or not known[n].covers(level)]
            if not wanted:
                return
            try:
                for done, name in enumerate(wanted):
                    progress("Tuning OpenCL kernels", done, len(wanted))
                    known[name] = self._quickest(evaluated(products[name], symbols), level)
                progress("Tuning OpenCL kernels", len(wanted), len(wanted))
            finally:  # an interrupted tuning keeps what it has found
                if self._path:
                    _tuning_file.merge(self._path, self._name, known)

    def _quickest(self, product: Work, level: str) -> Choice:
        tiling = product.tiling
        assert tiling
        tiles = ranked(tiling.sizes, self._device.limits, tiling.cores)[: _TRIED[level]]
        work = product._replace(operands=[self._stand_in(each) for each in product.operands])
        words, wide = np.array(work.words, np.int64), max(work.sizes) >= NARROW_INDICES
        kernels = bind_kernels([Request(work, words, tile, wide) for tile in tiles], self._library)
        for kernel in kernels:
            kernel.resize(groups_for(work.dispatch.extent, kernel.share))
        seconds = np.reshape(time_kernels(kernels * _REPEATS, self._device), (_REPEATS, -1))
        return Choice(tuple(tiles[seconds.min(axis=0).argmin()]), level)

    def _stand_in(self, operand: Operand) -> Operand:
        """The real memory may not be touched yet, and may be protected."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        with driver_errors("allocate memory for tuning"):
            zeros = cl.Buffer(self._device.context, flags, hostbuf=np.zeros(operand.size, np.uint8))
        return operand._replace(buffer=zeros, offset=0)


class TunedTiles:
    """What a tuner has to say about the products among one program's works."""

    def __init__(self, tuner: Tuner, works: Sequence[Work], level: str) -> None:
        self._tuner, self._works, self._level = tuner, works, level
        tilings = {at: work.tiling for at, work in enumerate(works) if work.tiling}
        self._known = {at: tuner.matching(tiling) for at, tiling in tilings.items()}
        self._tilings = {at: t for at, t in tilings.items() if self._known[at] or level != "none"}
        self._keys = Evaluator(n for tiling in self._tilings.values() for n in tiling.key)

    def possible(self, at: int) -> list[AnyTile]:
        """The tiles that are known for any shape of one product."""
        return list(self._known.get(at, {}).values())

    def chosen(
        self, symbols: Sequence[int], active: Iterable[int]
    ) -> Iterator[tuple[int, AnyTile]]:
        """The works that have a tuned tile for this shape, after any timing that it needs."""
        if not self._tilings:
            return
        numbers, names, launched = map(int, self._keys(symbols)), {}, set(active)
        for at, tiling in self._tilings.items():
            name = tiling.name.format(*[next(numbers) for _ in tiling.key])
            if at in launched:
                names[at] = name
        timing = self._level != "none"
        if timing:
            timeable = (at for at in names if self._tilings[at].timeable)
            self._tuner.tune({names[at]: self._works[at] for at in timeable}, symbols, self._level)
        for at, name in names.items():
            cores = self._tilings[at].cores
            if tile := self._tuner.tile(name, cores) if timing else self._known[at].get(name):
                yield at, tile
