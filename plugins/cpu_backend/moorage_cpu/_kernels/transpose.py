"""Turns a square of memory over its diagonal, in registers: several times faster than gathers."""

from collections.abc import Sequence

from moorage_cpu._jit.values import Pointer, Value


def load_columns(start: Pointer, pitch: Value, rows: Value, columns: Value) -> list[Value]:
    """The columns of a square as wide as a vector, of which only some rows and columns exist.

    The last row stands in for the missing ones, and `rows` may be 0 or less if there is one
    before `start`.
    """
    k, mask = start.k, start.k.first(columns)
    places = (start + k.min(rows - 1, row) * pitch for row in range(k.lanes))
    return transposed([place.load(k.lanes, mask) for place in places])


def store_columns(
    vectors: Sequence[Value], start: Pointer, pitch: Value, rows: Value, columns: Value
) -> None:
    """The reverse of `load_columns`, for at least one row."""
    k, mask = start.k, start.k.first(columns)
    # Missing rows land on the last one, before it is written itself.
    for row, vector in reversed(list(enumerate(transposed(vectors)))):
        (start + k.min(rows - 1, row) * pitch).store(vector, mask)


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """The square's columns. Each round swaps the off-diagonal blocks of one size."""
    square, lanes = list(vectors), len(vectors)
    for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        high = [pick + size for pick in low]
        for row in (row for row in range(lanes) if not row & size):
            a, b = square[row], square[row + size]
            square[row], square[row + size] = a.shuffle(b, low), a.shuffle(b, high)
    return square
