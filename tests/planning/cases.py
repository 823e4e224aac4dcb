"""Problems, and oracles that share no code with the planner."""

import itertools
import random

from hypothesis import strategies

from moorage.planning import Buffer

# At most 4 bytes are ever in use, yet no plan has fewer than 5.
ABOVE_THE_BOUND = [
    Buffer(name, *fields)
    for name, fields in zip(
        "abcdefgh",
        [(0, 1, 2), (0, 2, 2), (1, 3, 1), (1, 4, 1), (2, 3, 1), (2, 4, 1), (3, 5, 2), (4, 5, 2)],
        strict=True,
    )
]


def problems(max_size, alignments=(1, 1, 2, 3, 8, 64)):
    fields = strategies.tuples(
        strategies.integers(-2, 8),
        strategies.integers(0, 6),
        strategies.integers(0, 40),
        strategies.sampled_from(alignments),
    )
    return strategies.lists(fields, max_size=max_size).map(
        lambda rows: [
            Buffer(index, lower, lower + span, size, alignment)
            for index, (lower, span, size, alignment) in enumerate(rows)
        ]
    )


def live_together(one, other):
    return max(one.lower, other.lower) < min(one.upper, other.upper)


def assert_valid(buffers, result):
    offsets = result.offsets
    assert list(offsets) == [buffer.id for buffer in buffers]
    for buffer in buffers:
        assert offsets[buffer.id] >= 0
        assert offsets[buffer.id] % buffer.alignment == 0
        assert buffer.lower == buffer.upper or offsets[buffer.id] + buffer.size <= result.size
    for one, other in itertools.combinations(buffers, 2):
        bottom = max(offsets[one.id], offsets[other.id])
        top = min(offsets[one.id] + one.size, offsets[other.id] + other.size)
        assert bottom >= top or not live_together(one, other), (one, other)


def brute_force(buffers):
    """The least size, from dropping the buffers onto each other in every order."""
    solid = [buffer for buffer in buffers if buffer.size and buffer.lower < buffer.upper]
    sizes = []
    for order in itertools.permutations(solid):
        tops = []
        for buffer in order:
            beneath = (top for other, top in zip(order, tops) if live_together(buffer, other))  # noqa: B905
            floor = max(beneath, default=0)
            tops.append(-(-floor // buffer.alignment) * buffer.alignment + buffer.size)
        sizes.append(max(tops, default=0))
    return min(sizes)


def fits(buffers, capacity):
    """Whether any plan does, from trying every offset of every buffer."""
    ordered = sorted(buffers, key=lambda buffer: buffer.lower)
    layouts = {frozenset()}
    for buffer in ordered:
        layouts = {frozenset(s for s in layout if s[2] > buffer.lower) for layout in layouts}
        layouts = {
            layout | {(offset, offset + buffer.size, buffer.upper)}
            for layout in layouts
            for offset in range(0, capacity - buffer.size + 1, buffer.alignment)
            if all(offset >= end or offset + buffer.size <= start for start, end, _ in layout)
        }
    return bool(layouts)


def brimful(seed, capacity, steps, alignments=(1,)):
    """Buffers that fill `capacity` at every step. Whether they can be packed into it is open."""
    chance, buffers = random.Random(seed), []
    for step in range(steps):
        room = capacity - sum(buffer.size for buffer in buffers if buffer.upper > step)
        while room:
            size = chance.randint(1, min(room, capacity // 2))
            upper = step + chance.randint(1, 4)
            buffers.append(Buffer(len(buffers), step, upper, size, chance.choice(alignments)))
            room -= size
    return buffers


def jigsaw(seed, pieces, capacity=1024):
    """A rectangle cut into pieces, which therefore fit `capacity` with no byte to spare."""
    chance, parts = random.Random(seed), [(0, 1000, capacity)]
    while len(parts) < pieces:
        lower, upper, size = parts.pop(chance.randrange(len(parts) // 2 + 1))
        if chance.random() < 0.5 and upper - lower > 1:
            cut = chance.randrange(lower + 1, upper)
            parts += [(lower, cut, size), (cut, upper, size)]
        else:
            cut = chance.randrange(size)
            parts += [(lower, upper, part) for part in (cut, size - cut) if part]
    chance.shuffle(parts)
    return [Buffer(index, *part) for index, part in enumerate(parts)]
