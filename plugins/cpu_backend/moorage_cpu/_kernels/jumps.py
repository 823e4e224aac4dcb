"""The two ends of a loop. Each is a *jump*: a kernel that chooses which step comes next.

In place of an item, a jump is given the address of the next step's number. Its last argument is how
many steps away the loop's other end is.
"""

from dataclasses import dataclass

from moorage.plugins.compiler import Again, Launch, Repeat
from moorage_cpu._jit.board import CLOSES, OPENS
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.values import BYTE, INT64

_COUNT, _TAKEN, _SPAN = range(3)


@dataclass(frozen=True, slots=True)
class Enter:
    """Starts a turn, or leaves the loop. It counts the turns among its own arguments."""

    conditional: bool

    def emit(self, k: Builder) -> None:
        following, taken = k.pointer(k.item, INT64), k.arguments[_TAKEN]
        going = taken < k.arguments[_COUNT]
        if self.conditional:
            going &= ~k.buffer(0, BYTE).load().equals(0)
        k.arguments[_TAKEN] = k.select(going, taken + 1, 0)
        following[0] += k.select(going, 0, k.arguments[_SPAN])


@dataclass(frozen=True, slots=True)
class Return:
    """Goes back to the loop's start."""

    def emit(self, k: Builder) -> None:
        k.pointer(k.item, INT64)[0] -= k.arguments[0] + 1


def jump(end: Repeat | Again) -> Launch:
    if isinstance(end, Again):
        return Launch(kernel=Return(), buffers=(), arguments=(1, CLOSES, 0))
    buffers = () if end.condition is None else (end.condition,)
    arguments = (1, OPENS, 0, end.count, 0)
    return Launch(
        kernel=Enter(bool(buffers)),
        buffers=buffers,
        arguments=arguments,
        offsets=(0,) * len(buffers),
    )
