"""Checking the question before a strategy sees it, and the answer before anybody uses it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from moorage.errors import InputError, PlanError
from moorage.planning._buffers import Buffer, Offsets, events, whole_number


def checked_buffers(buffers: Iterable[Buffer]) -> list[Buffer]:
    if not isinstance(buffers, Iterable):
        raise InputError(f"Expected a list of buffers, not {type(buffers).__name__}.")
    listed = list(buffers)
    for buffer in listed:
        if not isinstance(buffer, Buffer):
            raise InputError(f"Expected a Buffer(id, lower, upper, size), not {buffer!r}.")
    try:
        uses = Counter([buffer.id for buffer in listed])
    except TypeError as error:
        raise InputError(f"A buffer's id must be hashable, like a string: {error}.") from None
    if len(uses) < len(listed):
        name, times = uses.most_common(1)[0]
        raise InputError(f"Duplicate id {name!r}: {times} buffers have it. Give each its own.")
    return listed


def checked_offsets(buffers: Sequence[Buffer], answer: object, strategy: str) -> Offsets:
    """A copy of the strategy's answer, once it is known to be a plan."""
    try:
        if not isinstance(answer, Mapping):
            raise InputError(f"It must map ids to offsets, and is a {type(answer).__name__}.")
        offsets = {buffer.id: _offset(buffer, answer) for buffer in buffers}
        _refuse_collisions(buffers, offsets)
    except InputError as error:
        raise PlanError(f"The strategy {strategy!r} returned an invalid plan. {error}") from None
    return offsets


def _offset(buffer: Buffer, answer: Mapping[object, object]) -> int:
    offset = answer.get(buffer.id)
    if offset is None:
        raise InputError(f"Buffer {buffer.id!r} has no offset.")
    if type(offset) is not int:
        offset = whole_number(offset, f"The offset of buffer {buffer.id!r}")
    if offset < 0:
        raise InputError(f"Buffer {buffer.id!r} has a negative offset, {offset}.")
    if offset % buffer.alignment:
        raise InputError(
            f"Buffer {buffer.id!r} is at {offset}, off its alignment of {buffer.alignment}."
        )
    return offset


def _refuse_collisions(buffers: Sequence[Buffer], offsets: Offsets) -> None:
    starts: list[int] = []
    live: list[Buffer] = []
    for is_claim, index in events(buffers):
        buffer = buffers[index]
        start = offsets[buffer.id]
        position = bisect_left(starts, start)
        if not is_claim:
            del starts[position], live[position]
            continue
        if position and starts[position - 1] + live[position - 1].size > start:
            raise _collision(live[position - 1], buffer)
        if position < len(starts) and start + buffer.size > starts[position]:
            raise _collision(live[position], buffer)
        starts.insert(position, start)
        live.insert(position, buffer)


def _collision(one: Buffer, other: Buffer) -> InputError:
    return InputError(f"Buffers {one.id!r} and {other.id!r} overlap at step {other.lower}.")
