"""Lifetimes, and which buffers can lie inside one another: views, in-buffer steps and concats."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from moorage.compilation.compiled import BufferId, Lifetime
from moorage.memory._sizes import round_up
from moorage.symbolic import known, typical


class Move(NamedTuple):
    """A step that is only a copy."""

    source: BufferId
    target: BufferId
    size: int
    source_offset: int
    target_offset: int


class Use(NamedTuple):
    """What one moment of a run touches."""

    reads: tuple[BufferId, ...] = ()
    writes: tuple[BufferId, ...] = ()
    in_place: tuple[tuple[BufferId, BufferId], ...] = ()
    move: Move | None = None


@dataclass(frozen=True)
class Needs:
    """A variant's buffers over time."""

    uses: Sequence[Use]
    sizes: Mapping[BufferId, int]
    pinned: Set[BufferId]
    """Never laid inside another, nor overwritten: a caller or a second backend may hold them."""
    ties: Mapping[BufferId, BufferId]
    """Outputs that the graph's author has put into the memory of an input."""
    alignment: int


class Aliases:
    """Merges buffers in one pass through time. Each ends up at an offset in some root buffer.

    It merges only where that is `known` to be right, so it adds no condition on the shapes.
    """

    def __init__(self, needs: Needs, *, pieces: bool) -> None:
        """With `pieces`, a buffer may also be a part of a larger one, not just all of it."""
        self._needs, self._pieces = needs, pieces
        self._parent: dict[BufferId, tuple[BufferId, int]] = {}
        self._life: dict[BufferId, tuple[int, int]] = {}
        self._writers: dict[BufferId, list[int]] = defaultdict(list)
        self.dropped: set[int] = set()
        """The moments whose copy is needless."""
        self._find_lifetimes()
        self._tiled = set(
            filter(self._is_tiled, {use.move.target for use in needs.uses if use.move})
        )
        self._tied: dict[BufferId, list[BufferId]] = defaultdict(list)
        for output, source in needs.ties.items():
            self._tied[source].append(output)
            self._place_inside(output, source, 0)
        for moment, use in enumerate(needs.uses):
            if use.move and (self._view(moment, use.move) or self._gather(moment, use.move)):
                self.dropped.add(moment)
                continue
            for written, read in use.in_place:
                self._overwrite(moment, use, written, read)

    def locate(self, buffer: BufferId) -> tuple[BufferId, int]:
        """The root that a buffer lies in, and its offset there."""
        trail, offset = [], 0
        while (link := self._parent.get(buffer)) is not None:
            trail.append((buffer, offset))
            buffer, offset = link[0], offset + link[1]
        for passed, before in trail:
            self._parent[passed] = buffer, offset - before
        return buffer, offset

    def roots(self) -> Iterator[Lifetime]:
        for buffer, (first, last) in self._life.items():
            size = round_up(self._needs.sizes[buffer], self._needs.alignment)
            yield Lifetime(buffer, first, last + 1, size)

    def peak(self, numbers: Callable[[Sequence[int]], Sequence[int]]) -> int:
        """The most bytes in use at once. `numbers` turns symbolic sizes into plain ones."""
        roots = list(self.roots())
        change: dict[int, int] = defaultdict(int)
        for root, size in zip(roots, numbers([root.size for root in roots]), strict=True):
            change[root.lower] += size
            change[root.upper] -= size
        return max(accumulate(change[moment] for moment in sorted(change)), default=0)

    def _find_lifetimes(self) -> None:
        for moment, use in enumerate(self._needs.uses):
            for buffer in (*use.reads, *use.writes):
                self._life[buffer] = self._life.get(buffer, (moment,))[0], moment
            for buffer in use.writes:
                self._writers[buffer].append(moment)

    def _view(self, moment: int, move: Move) -> bool:
        """Lay a copy's target inside its source: a reshape, or a slice."""
        sizes, (root, offset) = self._needs.sizes, self.locate(move.source)
        if not known(move.size == sizes[move.target]) or not self._may_move(move.target):
            return False
        if self._writers[move.target] != [moment] or not self._is_fully_written(
            move.source, moment
        ):
            return False
        if self._outlives_tie(move.target, root):
            return False
        whole = known(move.size == sizes[move.source])
        if not (whole or self._pieces) or not self._is_aligned(offset + move.source_offset):
            return False
        self._place_inside(move.target, root, offset + move.source_offset)
        return True

    def _gather(self, moment: int, move: Move) -> bool:
        """Lay a copy's source inside its target: a piece of a concat, or a reshaped output."""
        sizes, (root, _) = self._needs.sizes, self.locate(move.source)
        if not known(move.size == sizes[root]) or not self._may_move(root):
            return False
        if root.backend != move.target.backend or move.target in self._parent:
            return False
        if not self._is_fully_written(move.source, moment) or move.target not in self._tiled:
            return False
        whole = known(move.size == sizes[move.target])
        if not (whole or self._pieces) or not self._is_aligned(move.target_offset):
            return False
        self._place_inside(root, move.target, move.target_offset)
        return True

    def _overwrite(self, moment: int, use: Use, written: BufferId, read: BufferId) -> None:
        """Let a step write over a buffer that nothing needs afterwards."""
        sizes, (root, _) = self._needs.sizes, self.locate(read)
        if written in self._parent or self._life[written][0] != moment:
            return
        if not self._may_move(root) or root == written or root.backend != written.backend:
            return
        alike = known(sizes[root] == sizes[read]) and known(sizes[read] == sizes[written])
        if self._life[root][1] != moment or not alike:
            return
        others = (p for p in (*use.reads, *use.writes) if (written, p) not in use.in_place)
        if all(self.locate(buffer)[0] != root for buffer in others):
            self._place_inside(root, written, 0)

    def _is_aligned(self, offset: int) -> bool:
        return known(offset % self._needs.alignment == 0)

    def _may_move(self, buffer: BufferId) -> bool:
        return buffer not in self._needs.pinned and buffer not in self._parent

    def _is_fully_written(self, buffer: BufferId, moment: int) -> bool:
        writers = self._writers[buffer]
        return not writers or writers[-1] < moment

    def _outlives_tie(self, view: BufferId, root: BufferId) -> bool:
        """Whether a view would still be read once a tied output has been written over its root."""
        return any(self._life[view][1] >= self._writers[out][0] for out in self._tied.get(root, ()))

    def _is_tiled(self, buffer: BufferId) -> bool:
        """Whether only copies write the buffer, and no byte of it twice."""
        moves = [self._needs.uses[moment].move for moment in self._writers[buffer]]
        pieces = [(m.target_offset, m.target_offset + m.size) for m in moves if m]
        pieces.sort(key=lambda piece: tuple(map(typical, piece)))
        return len(pieces) == len(moves) and all(known(a[1] <= b[0]) for a, b in pairwise(pieces))

    def _place_inside(self, root: BufferId, inside: BufferId, offset: int) -> None:
        self._parent[root] = inside, offset
        (first, last), (other_first, other_last) = self._life.pop(root), self._life[inside]
        self._life[inside] = min(first, other_first), max(last, other_last)


def alias(needs: Needs, numbers: Callable[[Sequence[int]], Sequence[int]] = list) -> Aliases:
    """Pieces save copies, but keep the whole alive for longer: use them unless the peak rises."""
    merged = Aliases(needs, pieces=True)
    moves = (use.move for use in needs.uses if use.move)
    if all(known(needs.sizes[move.source] == needs.sizes[move.target]) for move in moves):
        return merged
    return min(merged, Aliases(needs, pieces=False), key=lambda each: each.peak(numbers))
