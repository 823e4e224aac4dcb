"""The `reference` backend runs what the tuned ones do not, and says that it did."""

import numpy as np
import pytest
from onnx import TensorProto

from moorage.errors import FallbackWarning, InputError, UnsupportedError
from tests.support.models import Builder, assert_close, oracle, random_feeds, single

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")


def agree(runtime, model, feeds, backends=("cpu", "reference")):
    with runtime.load(model, backends=backends) as network:
        assert_close(network.run(feeds), oracle(model, feeds))
        return network.report()


def test_it_warns_and_reports_its_weights_and_its_own_scratch(runtime):
    graph = Builder()
    model = graph.model(y=graph.MatMul(graph.input("x", (2, 64)), graph.weight(64, 64)))
    with pytest.warns(FallbackWarning):
        memory = agree(runtime, model, random_feeds(model), ["reference"]).memory["reference"]
    assert memory.weight_bytes >= 64 * 64 * 4
    assert not memory.managed


def test_an_old_softmax_keeps_its_old_meaning(runtime):
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    agree(runtime, *single("Softmax", x, opset=11), ["reference"])


@pytest.mark.parametrize("threshold", [0.0, 99.0])
def test_a_size_that_depends_on_the_data_reaches_a_tuned_backend(runtime, backend, threshold):
    graph = Builder()
    x = graph.input("x", (20,))
    model = graph.model(y=graph.Exp(graph.Unique(graph.Min(x, threshold))))
    report = agree(runtime, model, random_feeds(model), [backend, "reference"])
    assert [placed.op for placed in report.fallbacks] == ["Unique"]
    assert report.unplanned


def test_detections_are_suppressed(runtime):
    graph = Builder()
    boxes, scores = graph.input("boxes", (1, 30, 4)), graph.input("scores", (1, 2, 30))
    model = graph.model(y=graph.NonMaxSuppression(boxes, graph.Sigmoid(scores), [5], [0.1], [0.4]))
    agree(runtime, model, random_feeds(model))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", [[], [[99]], [[7], [0.2]], [[99], [0.4], [0.5]]], ids=len)
def test_suppression_among_tied_flipped_and_flat_boxes(runtime, centred, limits):
    random = np.random.default_rng(0)
    boxes = random.integers(0, 6, (2, 60, 4)).astype(np.float32)
    scores = random.integers(-2, 5, (2, 3, 60)).astype(np.float32) / 4
    agree(
        runtime,
        *single("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred),
        ["reference"],
    )


def test_sequences_and_strings_may_pass_between_nodes(runtime):
    graph = Builder()
    x = graph.input("x", (4, 3), np.int64)
    pieces = graph.SequenceErase(graph.SplitToSequence(x, [1, 2, 1]), 0)
    words = graph.Cast(graph.Neg(graph.SequenceAt(pieces, 0)), to=TensorProto.STRING)
    model = graph.model(
        graph.Cast(words, to=TensorProto.INT64), graph.ConcatFromSequence(pieces, axis=0)
    )
    agree(runtime, model, random_feeds(model))


def doubling(trips, limit):
    """A loop that doubles its value while that is under `limit`, and stacks each turn's."""
    graph = Builder()
    body = graph.branch()
    body.input("turn", (), np.int64)
    body.input("going", (), bool)
    doubled = body.Mul(body.input("value", (2, 2)), graph.constant(2.0))
    going = body.Less(body.ReduceMax(doubled, keepdims=0), limit)
    outputs = body.graph(going, doubled, body.Neg(doubled))
    return graph.model(*graph.Loop(trips, True, graph.input("x", (2, 2)), body=outputs, outputs=2))


@pytest.mark.parametrize(("trips", "limit"), [(3, 1e9), (None, 100.0), (50, 100.0)])
def test_a_loop_ends_by_its_count_or_its_condition(runtime, trips, limit):
    agree(runtime, doubling(trips, limit), {"x": np.ones((2, 2), np.float32)})


def test_a_loop_that_never_ends_is_an_error(runtime):
    with (
        runtime.load(doubling(None, 1.0), options={"reference": {"max_turns": 20}}) as network,
        pytest.raises(InputError, match="after 20 turns"),
    ):
        network.run({"x": np.zeros((2, 2), np.float32)})


def test_a_scan_goes_along_any_axis_in_either_direction(runtime):
    graph = Builder()
    body = graph.branch()
    total = body.Add(body.input("total", (2,)), body.input("column", (2,)))
    results = graph.Scan(
        graph.input("start", (2,)),
        graph.input("x", (2, 5)),
        body=body.graph(total, body.Neg(total)),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_input_directions=[1],
        scan_output_axes=[1],
        scan_output_directions=[1],
        outputs=2,
    )
    model = graph.model(*results)
    agree(runtime, model, random_feeds(model))


def test_a_failure_of_the_evaluator_names_the_node(runtime):
    graph = Builder()
    pieces = graph.SplitToSequence(graph.input("x", (2, 3)))
    model = graph.model(y=graph.SequenceAt(pieces, graph.input("i", (), np.int64), name="pick"))
    with runtime.load(model) as network, pytest.raises(InputError, match="SequenceAt node 'pick'"):
        network.run({"x": np.ones((2, 3), np.float32), "i": np.array(7)})


def test_an_operator_that_nobody_has_is_refused_by_name(runtime):
    graph = Builder()
    model = graph.model(y=graph.Identity(graph.Warp(graph.input("x", (2,)), domain="example")))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    with pytest.raises(UnsupportedError, match="Warp"):
        runtime.load(model)
