"""A better order lowers the peak of live bytes, and a worse one is never chosen."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.graph.passes.order import lower_peak
from moorage.graph.values import Node, Subgraph, Tensor


def graph_of(steps):
    """Step `i` is the steps that it reads, and the bytes that it writes. The last is the output."""
    tensors = [Tensor(f"t{i}", np.dtype("uint8"), (size,)) for i, (_, size) in enumerate(steps)]
    nodes = (
        Node(f"n{i}", "Concat", tuple(tensors[j] for j in reads), (tensors[i],))
        for i, (reads, _) in enumerate(steps)
    )
    return Subgraph(tuple(nodes), (), (tensors[-1],))


def peak(nodes, outputs):
    def live(now):
        later = {*outputs, *nodes[now].writes, *(t for node in nodes[now:] for t in node.reads)}
        return sum(t.nbytes for node in nodes[: now + 1] for t in node.writes if t in later)

    return max(map(live, range(len(nodes))))


def orders(nodes, done=()):
    if len(done) == len(nodes):
        yield done
    written = {tensor for node in done for tensor in node.writes}
    for node in nodes:
        if node not in done and written.issuperset(node.reads):
            yield from orders(nodes, (*done, node))


def test_wide_branches_are_finished_one_at_a_time():
    graph = graph_of([((), 100)] * 3 + [((i,), 1) for i in range(3)] + [((3, 4, 5), 1)])
    assert peak(graph.nodes, graph.outputs) == 301
    assert peak(lower_peak(graph).nodes, graph.outputs) == 103


@st.composite
def graphs(draw):
    count = draw(st.integers(1, 6))
    reads = [draw(st.lists(st.integers(0, i - 1), max_size=3)) if i else [] for i in range(count)]
    return graph_of([(each, draw(st.integers(0, 50))) for each in reads])


@given(graphs())
@settings(max_examples=150, derandomize=True, deadline=None)
def test_a_small_graph_gets_the_best_valid_order_and_keeps_its_own_on_a_tie(graph):
    valid = list(orders(graph.nodes))
    best = min(peak(order, graph.outputs) for order in valid)
    found = lower_peak(graph)
    assert found.nodes in valid
    assert peak(found.nodes, graph.outputs) == best
    assert (found is graph) == (peak(graph.nodes, graph.outputs) == best)
