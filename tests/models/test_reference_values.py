"""Values worked out from the standard, on each list of backends that ends with `reference`."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from moorage.errors import InputError
from tests.support import require
from tests.support.models import Builder, assert_close, single

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")

F32 = np.float32


@pytest.fixture(params=["reference", "cpu,reference", "cl,reference", "default"])
def run(request, runtime):
    require("cl" in runtime.backends or "cl" not in request.param, "an OpenCL driver")
    backends = None if request.param == "default" else request.param.split(",")

    def run(model, feeds):
        with runtime.load(model, backends=backends) as network:
            return list(network.run(feeds).values())

    return run


@pytest.mark.parametrize(("opset", "expected"), [(10, [3, 5]), (11, [3, 5]), (16, [2.5, 4.5])])
def test_roi_align_takes_off_half_a_pixel_only_from_opset_16(run, opset, expected):
    columns = np.tile(np.arange(8, dtype=F32), (1, 1, 8, 1))
    node = single("RoiAlign", columns, F32([[2, 2, 6, 6]]), [0], output_width=2, opset=opset)
    assert_close(run(*node)[0], F32([[[expected]]]))


def on_one_two_three(run, op, *arguments):
    graph = Builder()
    items = graph.SplitToSequence(graph.input("x", (3,)))
    result = graph.node(op, items, *arguments[:-1], graph.input("i", np.shape(arguments[-1]), int))
    y = result if op == "SequenceAt" else graph.ConcatFromSequence(result, axis=0)
    return run(graph.model(y=y), {"x": F32([1, 2, 3]), "i": np.array(arguments[-1])})[0].tolist()


def test_positions_in_a_sequence(run):
    assert on_one_two_three(run, "SequenceInsert", [4.0], 3) == [1, 2, 3, 4]
    assert on_one_two_three(run, "SequenceInsert", [4.0], [-3]) == [4, 1, 2, 3]
    assert on_one_two_three(run, "SequenceAt", [1]) == [2]
    assert on_one_two_three(run, "SequenceErase", [-1]) == [1, 2]
    with pytest.raises(InputError, match="position 4 is outside a sequence of 3"):
        on_one_two_three(run, "SequenceInsert", [4.0], 4)


def loop_body(graph):
    body = graph.branch()
    body.input("turn", (), np.int64)
    return body, body.Identity(body.input("going", (), bool))


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([0, 2, 2, 3], [[1, 2], [0, 0], [4, 5]]), ([0], np.empty((0, 2)))],
    ids=["an empty bag", "no bags"],
)
def test_the_means_of_bags(run, offsets, expected):
    graph = Builder()
    rows, ends = graph.input("rows", ("n", 2)), graph.input("offsets", ("m",), np.int64)
    body, going = loop_body(graph)
    start, end = (body.Gather(ends, body.Add("turn", [step])) for step in (0, 1))
    mean = body.ReduceMean(body.Slice(rows, start, end, [0]), axes=[0], keepdims=0)
    y = graph.Loop(graph.Sub(graph.Size(ends), 1), True, body=body.graph(going, mean))
    feeds = {"rows": np.arange(6, dtype=F32).reshape(3, 2), "offsets": np.array(offsets)}
    assert_close(run(graph.model(y=y), feeds)[0], F32(expected))


@pytest.mark.parametrize(("trips", "condition"), [(0, True), (3, False)])
def test_a_loop_of_no_turns_keeps_the_shape_of_its_scan_output(run, trips, condition):
    graph = Builder()
    body, going = loop_body(graph)
    state = body.Neg(body.input("state", (4,)))
    inputs = graph.input("trips", (), np.int64), condition, graph.input("x", (4,))
    last, stack = graph.Loop(*inputs, body=body.graph(going, state, body.Abs(state)), outputs=2)
    model = graph.model(stack, graph.Concat(stack, graph.Unsqueeze(last, [0]), axis=0))
    stack, joined = run(model, {"trips": np.array(trips), "x": np.ones(4, F32)})
    assert (stack.shape, joined.tolist()) == ((0, 4), [[1] * 4])


def test_a_scan_of_nothing_keeps_the_shapes_of_its_outputs(run):
    graph = Builder()
    body = graph.branch()
    total = body.Add(body.input("total", (2,)), body.input("item", (2,)))
    outputs = body.graph(total, body.Concat(total, total, axis=0))
    inputs = graph.input("start", (2,)), graph.input("items", ("n", 2))
    results = graph.Scan(*inputs, body=outputs, num_scan_inputs=1, scan_output_axes=[1], outputs=2)
    total, stack = run(graph.model(*results), {"start": F32([1, 2]), "items": np.ones((0, 2), F32)})
    assert (total.tolist(), stack.shape) == ([1, 2], (4, 0))


@pytest.mark.parametrize(
    ("op", "inputs", "options", "shapes"),
    [
        ("Unique", [np.ones((0, 3), F32)], {"outputs": 2, "axis": 0}, [(0, 3), (0,)]),
        ("Unique", [np.ones((2, 0), F32)], {"outputs": 4, "sorted": 0}, [(0,)] * 4),
        ("NonZero", [np.ones((2, 0, 3), F32)], {}, [(3, 0)]),
        ("Compress", [np.ones((2, 3), F32), np.zeros(2, bool)], {"axis": 0}, [(0, 3)]),
        ("DFT", [np.ones((0, 4, 1), F32)], {}, [(0, 4, 2)]),
        (
            "FeatureVectorizer",
            [np.ones((0, 3), F32)],
            {"domain": "ai.onnx.ml", "inputdimensions": [3]},
            [(0, 3)],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_empty_results_keep_their_shapes(run, op, inputs, options, shapes):
    assert [result.shape for result in run(*single(op, *inputs, **options))] == shapes


def test_keepdims_is_ignored_beside_a_size(run):
    graph = Builder()
    pieces = graph.SplitToSequence(graph.input("x", (2, 3)), 1, keepdims=0)
    model = graph.model(y=graph.SequenceAt(pieces, 0))
    assert run(model, {"x": np.ones((2, 3), F32)})[0].shape == (1, 3)


def test_rows_of_strings_are_gathered_whole(run):
    graph = Builder()
    table = np.array([["1", "2"], ["3", "4"]], object)
    y = graph.Cast(graph.Gather(table, graph.input("i", (), np.int64)), to=TensorProto.INT64)
    assert run(graph.model(y=y), {"i": np.array(1)})[0].tolist() == [3, 4]


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_long_mean_down_the_columns_does_not_drift(runtime, dtype):
    graph = Builder()
    mean = graph.ReduceMean(graph.Cast(graph.input("x", (10**6, 2)), to=dtype), axes=[0])
    model = graph.model(y=graph.Cast(mean, to=TensorProto.FLOAT))
    with runtime.load(model, backends=["reference"]) as network:
        y = network.run({"x": np.full((10**6, 2), 0.6015625, F32)})["y"]
    assert y.tolist() == [[0.6015625] * 2]


@pytest.mark.parametrize(
    ("transform", "expected"), [("LOGISTIC", 0.72611498), ("PROBIT", 1.95996398), ("SOFTMAX", 1)]
)
def test_a_single_score_is_transformed(run, transform, expected):
    options = {"coefficients": [0.975], "post_transform": transform, "domain": "ai.onnx.ml"}
    assert_close(run(*single("LinearRegressor", F32([[1]]), **options))[0], F32([[expected]]))


def test_a_tree_picks_the_top_of_two_classes_and_routes_a_missing_value(run):
    stump = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_NEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0, 0, 0, 0],
        "class_nodeids": [1, 1, 2, 2],
        "class_ids": [0, 1, 0, 1],
        "class_weights": [0.75, 0.25, 0.25, 0.75],
        "classlabels_int64s": [3, 5],
    }
    x = F32([[1], [0], [np.nan]])
    labels, _ = run(*single("TreeEnsembleClassifier", x, domain="ai.onnx.ml", outputs=2, **stump))
    assert labels.tolist() == [3, 5, 5]


@pytest.mark.parametrize(("transform", "expected"), [(1, [0.75, 0.25]), (2, [0.75, 0.5])])
def test_an_ensemble_numbers_softmax_before_logistic(run, transform, expected):
    leaf = {f"nodes_{way}nodeids": [0] for way in ("true", "false")}
    leaf |= {f"nodes_{way}leafs": [1] for way in ("true", "false")}
    arrays = {
        "nodes_modes": np.uint8([0]),
        "nodes_splits": F32([0]),
        "leaf_weights": np.log(F32([3])),
    }
    leaf |= {name: numpy_helper.from_array(array) for name, array in arrays.items()}
    leaf |= {"tree_roots": [0], "nodes_featureids": [0], "leaf_targetids": [0], "n_targets": 2}
    model, feeds = single(
        "TreeEnsemble", F32([[1]]), domain="ai.onnx.ml", post_transform=transform, **leaf
    )
    model.opset_import[1].version = 5
    assert_close(run(model, feeds)[0], F32([expected]))


@pytest.mark.parametrize(("largest", "expected"), [(1, [1, 0, 3, 2]), (0, [2, 0, 3, 1])])
def test_top_k_keeps_ties_in_order_and_counts_nan_as_largest(run, largest, expected):
    node = single("TopK", F32([2, np.nan, 1, 2]), [4], largest=largest, outputs=2)
    assert run(*node)[1].tolist() == expected
