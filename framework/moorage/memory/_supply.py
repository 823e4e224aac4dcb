"""One allocator, as one backend uses it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from moorage._interrupts import uninterrupted
from moorage.errors import (
    AllocatorError,
    BackendError,
    MoorageError,
    OutOfMemoryError,
    PluginError,
    UnsupportedError,
)
from moorage.memory._block import HOST_ADDRESSABLE, Block, MemorySource
from moorage.memory._lease import Lease
from moorage.memory._ledger import AllocatorLike, Ledger
from moorage.memory._manager import MemoryManager
from moorage.memory._padding import resized
from moorage.memory._region import HandleFactory, Region
from moorage.memory._sizes import round_up

if TYPE_CHECKING:
    from moorage.planning import Buffer, Plan, Strategy


@dataclass(eq=False)
class Opener:
    """A backend's handle factories, best first."""

    backend: str
    factories: Sequence[HandleFactory]
    alignment: int = 1
    """Host memory that is padded to a multiple of it suits the factories."""

    def open(self, block: Block, *, imported: bool, shadow: bool = True) -> Region:
        """The first region that uses the block in place; failing that, the first shadow copy."""
        reasons, shadowed = [], None
        with ExitStack() as unused:
            for factory in self.factories:
                try:
                    region = self._try(factory, block, imported)
                except UnsupportedError as refusal:
                    reasons.append(f"{factory.name}: {str(refusal).rstrip('.')}")
                    continue
                if region.zero_copy or (shadow and not imported):
                    return region
                reasons.append(f"{factory.name}: the backend would work on a copy")
                if shadow and shadowed is None:
                    shadowed = region
                    unused.callback(region.close)
                else:
                    region.close()
            if shadowed is None:
                raise UnsupportedError("; ".join(reasons) or "it has no handle factory")
            unused.pop_all()
            return shadowed

    def borrow(self, lease: Lease) -> Lease:
        """Another backend's memory, in place."""
        if not lease.region.zero_copy:
            raise UnsupportedError("the tensor lies in its backend's shadow copy of the block")
        in_place = partial(self.open, imported=True, shadow=False)
        return Lease.open(lease.region.block, in_place, lease.share().release)

    def adopt(self, block: Block, *, shadow: bool, used: int | None = None) -> Lease:
        """A caller's memory, for a tensor of `used` bytes.

        A shadow copy ends at `used`, as the rest may be another tensor's.
        """
        if used is None or block.source not in HOST_ADDRESSABLE:
            return self._adopt(block, shadow=shadow)
        padded = resized(block, round_up(used, self.alignment))
        if padded is not None or (shadow and used < block.size):
            for candidate in filter(None, (block, padded)):
                with suppress(UnsupportedError, OutOfMemoryError):
                    return self._adopt(candidate, shadow=False)
        return self._adopt(block._part(0, used) if shadow and used < block.size else block, shadow)

    def _adopt(self, block: Block, shadow: bool) -> Lease:
        own = block._duplicate()
        return Lease.open(own, partial(self.open, imported=True, shadow=shadow), own.close)

    def _try(self, factory: HandleFactory, block: Block, imported: bool) -> Region:
        try:
            return factory.open(block, imported=imported)
        except MoorageError:
            raise
        except Exception as error:
            raise BackendError(
                f"Handle factory {factory.name!r} of backend {self.backend!r} failed to open "
                f"{block!r}: {error!r}."
            ) from error


@dataclass(frozen=True, eq=False)
class Supply:
    """Turns requests for bytes into leases of open regions."""

    ledger: Ledger
    adapted: AllocatorLike
    """The allocator as the backend's hook returned it."""
    manager: MemoryManager
    opener: Opener
    alignment: int
    allocator_plugins: frozenset[str] = frozenset()
    """The plugins that the allocator itself came from, and leaves with."""
    wrapper_plugins: frozenset[str] = frozenset()
    """The plugins whose wrappers had a say in `adapted` or `manager`."""

    @property
    def source(self) -> MemorySource:
        return self.ledger.source

    @property
    def protected(self) -> bool:
        return self.source is MemorySource.DMA_BUF_PROTECTED

    def padded(self, size: int) -> int:
        return round_up(max(size, 1), self.alignment)

    @property
    def uses_default_planning(self) -> bool:
        """Whether the memory manager leaves planning to the strategy that it is given."""
        return type(self.manager).plan is MemoryManager.plan

    def plan(self, buffers: Sequence[Buffer], strategy: str | Strategy) -> Plan:
        """The memory manager's plan, checked."""
        from moorage.planning import plan

        try:
            planned = self.manager.plan(buffers, strategy)
            if self.uses_default_planning:
                return planned
            checked = plan(buffers, lambda solid: {b.id: planned.offsets[b.id] for b in solid})
            return replace(checked, size=max(checked.size, planned.size))
        except MoorageError:
            raise
        except Exception as error:
            raise PluginError(
                f"Memory manager {type(self.manager).__name__} of backend "
                f"{self.opener.backend!r} failed to plan: {error!r}."
            ) from error

    def check_device(self) -> None:
        """Refuse another device's allocator, which only opening one of its blocks can reveal."""
        if self.source is not MemorySource.DEVICE:
            return
        from moorage.memory._adaptors import Adaptor

        supply, base = self, self.ledger.allocator
        if self.adapted is base:  # past the adaptors, so that none counts or keeps the block
            while isinstance(base, Adaptor):
                base = base.upstream
            supply = replace(self, ledger=Ledger.of(base), adapted=base)
        with suppress(OutOfMemoryError):  # it may have room by the time that it is used
            supply.lease(1, "a trial block").release()

    @uninterrupted
    def lease(
        self, size: int, why: str, *, alignment: int = 1, arena: bool = False, public: bool = False
    ) -> Lease:
        """Memory is `public` if a caller gets it, and so may pass its fd on to others."""
        via = self.manager if arena else self.adapted
        why = f"{why} on {self.opener.backend!r}"
        alignment = max(alignment, self.alignment)
        block = self.ledger.allocate(round_up(max(size, 1), alignment), alignment, why, via)
        try:
            opener = partial(self.opener.open, imported=public and block.fd is not None)
            return Lease.open(block, opener, partial(self.ledger.free, block))
        except UnsupportedError as refusal:
            raise AllocatorError(
                f"Backend {self.opener.backend!r} cannot use a block of allocator "
                f"{self.ledger.name} ({refusal})."
            ) from None
