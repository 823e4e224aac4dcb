"""Whatever is merged, and wherever the plan puts it, each read sees the bytes that it should."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.compilation.aliasing import Aliases, Move, Needs, Use, alias
from moorage.compilation.compiled import BufferId
from moorage.errors import PlanError
from moorage.planning import Buffer, plan
from tests.support.models import Builder
from tests.support.networks import Case, mlp


@st.composite
def programs(draw):
    sizes, uses, names = {}, [], itertools.count()

    def new(size):
        place = BufferId("b", str(next(names)))
        sizes[place] = size
        return place

    def copy(source, target, size, source_offset=0, target_offset=0):
        move = Move(source, target, size, source_offset, target_offset)
        uses.append(Use((source,), (target,), move=move))

    first = new(4)
    uses.append(Use(writes=(first,)))
    for _ in range(draw(st.integers(1, 12))):
        a, b = (draw(st.sampled_from(list(sizes)[-4:])) for _ in range(2))
        match draw(st.sampled_from(["map", "map", "fresh", "view", "slice", "concat", "scatter"])):
            case "map":
                out = new(sizes[a])
                same = tuple((out, each) for each in (a, b) if sizes[each] == sizes[a])
                uses.append(Use((a, b), (out,), same[: draw(st.integers(1, 2))]))
            case "fresh":
                uses.append(Use((a, b), (new(draw(st.integers(1, 4))),)))
            case "view":
                copy(a, new(sizes[a]), sizes[a])
            case "slice":
                size = draw(st.integers(1, sizes[a]))
                copy(a, new(size), size, draw(st.integers(0, sizes[a] - size)))
            case "concat":
                out = new(sizes[a] + sizes[b])
                copy(a, out, sizes[a])
                copy(b, out, sizes[b], 0, sizes[a])
            case "scatter":
                copy(a, out := new(sizes[a]), sizes[a])
                uses.append(Use((out, b), (out,)))
    outputs = draw(st.sets(st.sampled_from(list(sizes)), min_size=1))
    uses.append(Use(reads=tuple(outputs)))
    return Needs(uses, sizes, {first, *outputs}, {}, draw(st.sampled_from([1, 1, 2])))


def trace(needs, address, dropped=()):
    """What each step reads. A step writes values that no other step does."""
    cells, seen = {}, []

    def span(place, offset=0, size=None):
        start = address(place) + offset
        return range(start, start + (size or needs.sizes[place]))

    for moment, use in enumerate(needs.uses):
        if moment in dropped:
            continue
        if move := use.move:
            values = [cells[at] for at in span(move.source, move.source_offset, move.size)]
            cells.update(zip(span(move.target, move.target_offset, move.size), values, strict=True))
            continue
        seen.append([[cells[at] for at in span(place)] for place in use.reads])
        for written, read in itertools.product(use.writes, use.reads):
            allowed = written == read or (
                (written, read) in use.in_place and span(written) == span(read)
            )
            assert allowed or not set(span(written)) & set(span(read))
        for place in use.writes:
            cells.update((at, (moment, k)) for k, at in enumerate(span(place)))
    return seen


@settings(max_examples=600)
@given(programs(), st.booleans())
def test_merged_buffers_behave_as_separate_ones(needs, pieces):
    aliases = Aliases(needs, pieces=pieces)
    offsets = plan(
        [Buffer(*root, needs.alignment) for root in aliases.roots()], "first-fit"
    ).offsets

    def merged(place):
        root, offset = aliases.locate(place)
        assert offset % needs.alignment == 0
        assert root == place or place not in needs.pinned
        return offsets[root] + offset

    assert trace(needs, merged, aliases.dropped) == trace(needs, lambda p: int(p.name) << 20)
    assert alias(needs).peak(list) <= aliases.peak(list)


def test_views_and_concats_take_no_step_and_no_memory_of_their_own(runtime):
    graph = Builder()
    x = graph.input("x", (16, 16))
    halves = [graph.MatMul(x, graph.weight(16, 16)) for _ in range(2)]
    joined = graph.Reshape(graph.Concat(*halves, axis=0), [16, 32])
    case = Case(graph.model(y=graph.MatMul(joined, graph.weight(32, 16))))
    network = runtime.load(case.model, backends=["cpu"])
    case.check(network)
    assert not [s for s in network.profile(case.feeds).steps if "MatMul" not in s.label]
    assert network.report().memory["cpu"].working_bytes == 3 * 16 * 16 * 4


def test_the_planner_of_a_load_is_used_and_checked(runtime):
    loose, tight = (
        runtime.load(mlp().model, backends=["cpu"], planner=p) for p in ("bump", "auto")
    )
    mlp().check(loose)
    (wasteful,), (best,) = loose.report().arenas, tight.report().arenas
    assert wasteful.plan.size > best.plan.size == best.plan.lower_bound
    with pytest.raises(PlanError):
        runtime.load(mlp().model, backends=["cpu"], planner=lambda bs: {b.id: 0 for b in bs})
