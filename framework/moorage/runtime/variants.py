"""Finds the variant that suits a run's tensors, and has one made if there is none."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from moorage._fork import watch_forks
from moorage._interrupts import interruptibly, uninterrupted, waiting_for
from moorage.compilation.compiled import CompiledNetwork, Match, Stage, Variant
from moorage.errors import InputError, StateError
from moorage.graph.values import Tensor

CACHED_VARIANTS = 32
"""How many variants a network keeps besides those of its load. The least recently used one goes."""
_CACHED_MATCHES = 1024


class VariantMaker(Protocol):
    """What specialises a network for inputs that none of its variants suits."""

    def variant(self, stage: Stage, given: Mapping[str, Tensor]) -> Variant:
        """A new one for these inputs. One thread calls it at a time."""


class Variants:
    """One network's variants. Looking takes no lock, so a known shape never waits for a new one."""

    def __init__(self, compiled: CompiledNetwork, specialiser: VariantMaker | None) -> None:
        self.recent: dict[Hashable, Match] = {}
        """By the exact shapes and values that were asked about."""
        self._specialiser = specialiser
        self._reserved = [(each, each.test()) for each in (*compiled.variants, *compiled.spares)]
        self._made: OrderedDict[Variant, Callable[[Sequence[int]], bool]] = OrderedDict()
        self._room = CACHED_VARIANTS + 2 * len(compiled.read_backs)  # a run may need one for each
        self._after_fork()
        watch_forks(self)

    def find(self, key: Hashable, stage: Stage, given: Mapping[str, Tensor]) -> tuple[Match, bool]:
        """The match for a stage's inputs, which `key` sums up, and whether its variant is new."""
        form, symbols = stage.symbols(given)
        variant, new = self._known(form, symbols), False
        if variant is None:
            variant, new = self._make(stage, given)
        if len(self.recent) >= _CACHED_MATCHES:
            self.recent.clear()
        match = self.recent[key] = Match(variant, symbols)
        return match, new

    def close(self) -> None:
        """Let go of what makes variants, which may hold a compiled file open."""
        self._specialiser = None

    def _known(self, form: Hashable, symbols: tuple[int, ...]) -> Variant | None:
        for variant, holds in self._reserved + list(self._made.items()):
            if variant.form == form and holds(symbols):
                try:  # noqa: SIM105
                    self._made.move_to_end(variant)
                except KeyError:
                    pass
                return variant
        return None

    @uninterrupted
    def _make(self, stage: Stage, given: Mapping[str, Tensor]) -> tuple[Variant, bool]:
        with waiting_for(self._lock):
            if variant := self._known(*stage.symbols(given)):  # another thread was first
                return variant, False
            if (specialiser := self._specialiser) is None:
                raise StateError("The network was unloaded while this run was starting.")
            try:
                variant = interruptibly(specialiser.variant, stage, given)
            except InputError as error:  # without what only the compiler needs of it
                raise InputError(str(error)) from None
            self._made[variant] = variant.test()
            if len(self._made) > self._room:
                self._made.popitem(last=False)
                self.recent.clear()
            return variant, True

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
