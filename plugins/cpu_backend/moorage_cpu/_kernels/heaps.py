"""What the kernels that rank share: floats as integer keys, a binary heap, and walking a mask."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moorage_cpu._jit.builder import Variable
from moorage_cpu._jit.values import BOOL, INT32, INT64, Pointer, Value

_POSITIONS = 0xFFFFFFFF


def rank(x: Value) -> Value:
    """An int32 that sorts as the float32 does. Both zeros are equal, and a NaN is largest."""
    bits = (x + 0.0).convert("bitcast", INT32)
    return x.k.select(x.equals(x), bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)


def key(ranked: Value, position: Value) -> Value:
    """An int64 that is larger for a higher rank, and of equal ranks for an earlier position."""
    return ranked.convert("sext", INT64) << 32 | _POSITIONS - position


def position_of(key: Value) -> Value:
    return ~key & _POSITIONS


def bits_of(mask: Value) -> Value:
    """An int64 with a bit for each lane."""
    k, kind = mask.k, f"i{mask.lanes}"
    packed = k.define(f"bitcast {mask} to {kind}", kind)
    return (
        Value(k, packed, INT64) if kind == "i64" else k.emit(f"zext {kind} {packed} to i64", INT64)
    )


@contextmanager
def true_lanes(mask: Value) -> Iterator[Value]:
    """Loop over their numbers, from the lowest."""
    k, left = mask.k, Variable(bits_of(mask))
    with k.repeat() as leave_if:
        leave_if((bits := left.value).equals(0))
        left.value = bits & (bits - 1)
        yield k.call("llvm.cttz.i64", bits, bits, k.number(True, BOOL))


@dataclass(frozen=True, slots=True)
class Heap:
    """int64 that lie `stride` apart, with the least at the top."""

    start: Pointer
    stride: Value | int = 1

    def __getitem__(self, place: Value | int) -> Value:
        return self.start[self.stride * place]

    def __setitem__(self, place: Value, item: Value) -> None:
        self.start[self.stride * place] = item

    def arrange(self, size: Value) -> None:
        """Make a heap of items that are in any order."""
        with self.start.k.loop(0, size >> 1) as step:
            place = (size >> 1) - 1 - step
            self.sink(self[place], size, place)

    def sink(self, item: Value, size: Value, start: Value | int = 0) -> None:
        """Put an item in the place of the one at `start`, and let it find its level."""
        k = self.start.k
        place = Variable(k.number(start))
        with k.repeat() as leave_if:
            leave_if((left := place.value * 2 + 1) >= size)
            right = k.min(left + 1, size - 1)
            first, second = self[left], self[right]
            leave_if(item <= (lesser := k.min(first, second)))
            self[place.value] = lesser
            place.value = left + (second < first).convert("zext", INT64)
        self[place.value] = item

    def pop(self, size: Value) -> Value:
        """Take the top away, and leave a heap of one less."""
        top = self[0]
        self.sink(self[size - 1], size - 1)
        return top
