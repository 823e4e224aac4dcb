"""An adaptor that catches kernels which stray outside their memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from moorage.errors import AllocatorError
from moorage.memory._adaptors import Adaptor, Loan
from moorage.memory._block import HOST_ADDRESSABLE, Allocator, Block
from moorage.memory._host import HostRegion
from moorage.memory._region import Bytes
from moorage.memory._sizes import round_up

_CANARY = 0xA5
_POISON = 0xFF
"""A NaN in every float type, so that reading what was never written spoils the result."""
_MARGIN = 256


class Guard(Adaptor):
    """Puts canaries around each block, and poisons it when it is given out and when it returns."""

    def __init__(self, upstream: Allocator) -> None:
        super().__init__(upstream)
        if self.source not in HOST_ADDRESSABLE:
            raise AllocatorError(
                f"Guard needs memory that the host can address, and {self._upstream.name} gives "
                f"{self.source.name} memory. Guard a host allocator instead."
            )
        self._outer: dict[int, tuple[Block, int]] = {}
        """The block around each one that is out, and how far into it that one starts."""

    def check(self) -> None:
        """Raise `AllocatorError` if something wrote outside a live block. `free` checks too."""
        for loan in self._live():
            around = self._outer.get(id(loan.block))
            if around is None:
                continue
            with _mapped(around[0]) as outer:
                damage = self._damage(loan, outer, around[1])
            if damage and id(loan.block) in self._outer:  # else another thread freed it meanwhile
                raise damage

    def _take(self, size: int, alignment: int) -> Block:
        lead = round_up(_MARGIN, alignment)
        outer = super()._take(lead + size + _MARGIN, alignment)
        try:
            with _mapped(outer) as data:
                data[:] = _CANARY
                data[lead : lead + size] = _POISON
            block = outer._part(lead, size)
        except BaseException:
            self._upstream.free(outer)
            raise
        self._outer[id(block)] = (outer, lead)
        return block

    def _give_back(self, loan: Loan) -> None:
        outer, lead = self._outer.pop(id(loan.block))
        loan.block.close()
        try:
            with _mapped(outer) as data:
                damage = self._damage(loan, data, lead)
                data[:] = _POISON
        finally:
            self._upstream.free(outer)
        if damage:
            raise damage

    def _damage(self, loan: Loan, outer: Bytes, lead: int) -> AllocatorError | None:
        margins = {"before the start": outer[:lead], "past the end": outer[lead + loan.size :]}
        for where, margin in margins.items():
            if changed := int((margin != _CANARY).sum()):
                return AllocatorError(
                    f"{self!r} found {changed} bytes written {where} of the block of {loan.size} "
                    f"bytes for {loan.purpose}."
                )
        return None


@contextmanager
def _mapped(block: Block) -> Iterator[Bytes]:
    region = HostRegion(block)
    mapped = region.map(0, block.size, "rw")
    try:
        yield mapped
    finally:
        region.unmap(0, mapped, "rw")
