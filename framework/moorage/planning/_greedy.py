"""Strategies that place buffers one by one, each in a gap among those placed before it."""

from collections.abc import Hashable, Iterable, Sequence

from moorage.planning._buffers import Buffer


def neighbours(buffers: Sequence[Buffer]) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    for index in sorted(range(len(buffers)), key=lambda i: buffers[i].lower):
        now = buffers[index].lower
        live = [other for other in live if buffers[other].upper > now]
        for other in live:
            found[other].append(index)
        found[index] += live
        live.append(index)
    return found


def place(buffers: Sequence[Buffer], order: Iterable[int]) -> dict[Hashable, int]:
    near = neighbours(buffers)
    spans = [(0, 0)] * len(buffers)
    for index in order:
        size, alignment, offset = buffers[index].size, buffers[index].alignment, 0
        for start, end in sorted([spans[other] for other in near[index]]):
            if offset + size <= start:
                break
            if end > offset:
                offset = end + -end % alignment
        spans[index] = (offset, offset + size)
    return {buffer.id: span[0] for buffer, span in zip(buffers, spans, strict=True)}


def first_fit(buffers: Sequence[Buffer]) -> dict[Hashable, int]:
    return place(buffers, sorted(range(len(buffers)), key=lambda i: buffers[i].lower))


def wic(buffers: Sequence[Buffer]) -> dict[Hashable, int]:
    order = sorted(range(len(buffers)), key=lambda i: (-buffers[i].size, buffers[i].lower))
    return place(buffers, order)
