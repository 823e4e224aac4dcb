"""TopK, as a tournament among positions, and sorts of its few best."""

from __future__ import annotations

from collections.abc import Callable

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Operand, Reader, replaced
from moorage.graph.operators.definition import operator
from moorage.graph.operators.terms import Index, Term, call, maximum, nearest, size, where

_DESCENT = 3
"""The rounds that one sort goes back by. More would mean fewer steps, but longer ones."""


@operator("TopK", "N X!?", outputs=2)
def top_k(op: Builder) -> None:
    x = op.input(0)
    axis = op.axis(op.integer("axis", -1), x.rank)
    count = op.static_scalar(1) if op.optional(1) else op.integer("k")
    op.require(0 <= count <= x.shape[axis], "k is out of range")
    ranking, shape = _Ranking(op, axis), replaced(x.shape, axis, count)
    order = ranking.best(_bits(count))
    op.output(x.dtype, shape, lambda index: ranking.value(index, order[index]))
    op.output(INDEX, shape, order.__getitem__, position=1)


def _bits(count: int) -> int:
    return max(count - 1, 0).bit_length()


class _Ranking:
    """The formulas of one TopK. Works on rows of positions, whose lengths are powers of two."""

    def __init__(self, op: Builder, axis: int) -> None:
        self.op, self.x, self.axis = op, op.input(0), axis
        self.length, self.largest = self.x.shape[axis], op.integer("largest", 1)

    def best(self, bits: int) -> Operand:
        """Positions in order, of which the first `2 ** bits` are the best of all.

        Those lie in the blocks of the best winners of any round, so only such blocks are opened.
        """
        total = _bits(self.length)
        last = max(total - bits - _DESCENT, 0)
        winners: list[Reader] = [lambda index: index[self.axis]]
        for played in range(1, last + 1):
            winners.append(self._round(winners[-1], total - played).__getitem__)
        order = self._sorted(winners[last], total - last, last)
        for late in range(last, 0, -_DESCENT):
            early = max(late - _DESCENT, 0)
            opened = self._opened(order, late, winners[early], early)
            order = self._sorted(opened, bits + late - early, early)
        return order

    def value(self, index: Index, position: Term) -> Term:
        return self.x[self._at(index, nearest(position, self.length))]

    def _at(self, index: Index, place: Term) -> Index:
        return replaced(index, self.axis, place)

    def _row(self, label: str, bits: int, element: Reader | None = None) -> Operand:
        shape = replaced(self.x.shape, self.axis, 1 << bits)
        return self.op.temporary(label, INDEX, shape, element)

    def _ahead(self, index: Index, own: Term, rival: Term) -> Term:
        """Whether position `own` sorts before `rival`. A NaN is largest; past the end is last."""
        values = [self.value(index, place) for place in (own, rival)]
        high, low = values if self.largest else values[::-1]
        beats = (high > low) | (high.ne(high) & low.eq(low))
        beyond = maximum(own, rival) >= size(self.length)
        ties = high.eq(low) | (high.ne(high) & low.ne(low)) | beyond
        return (ties & (own < rival)) | (~ties & beats)

    def _round(self, players: Reader, bits: int) -> Operand:
        def winner(index: Index) -> Term:
            own, rival = (players(self._at(index, index[self.axis] * 2 + side)) for side in (0, 1))
            return where(self._ahead(index, own, rival), own, rival)

        return self._row(f"winners{bits}", bits, winner)

    def _opened(self, order: Operand, late: int, winners: Reader, early: int) -> Reader:
        """The winners of round `early` in the blocks of `order`'s, who won round `late`."""
        spread = size(1 << (late - early))

        def candidate(index: Index) -> Term:
            place = index[self.axis]
            block = order[self._at(index, place // spread)] // size(1 << late)
            return winners(self._at(index, block * spread + place % spread))

        return candidate

    def _sorted(self, positions: Reader, bits: int, number: int) -> Operand:
        """By a bitonic network, whose passes all have one formula."""
        source = self._row(f"even{number}", bits, positions)
        target = self._row(f"odd{number}", bits)
        for level in range(bits):
            for gap in range(level, -1, -1):
                self.op.write(target, target.shape, self._exchange(source, 2 << level, 1 << gap))
                source, target = target, source
        return source

    def _exchange(
        self, source: Operand, run: int, distance: int
    ) -> Callable[[Index], tuple[Index, Term]]:
        def assign(index: Index) -> tuple[Index, Term]:
            place, own = index[self.axis], source[index]
            rival = source[self._at(index, call("xor", place, size(distance)))]
            takes_first = (place & size(distance)).eq(0).eq((place & size(run)).eq(0))
            return index, where(self._ahead(index, own, rival).eq(takes_first), own, rival)

        return assign
