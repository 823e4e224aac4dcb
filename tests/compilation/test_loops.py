"""Recurrent layers, Loop and Scan, as one planned body that repeats."""

import numpy as np
import onnx.parser
import pytest

import moorage
from moorage.errors import InputError
from moorage.memory import Track
from moorage_cpu import HostAllocator
from tests.support.models import Builder, assert_close, oracle, random_feeds

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BACKENDS = ["cpu", "cl"]


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime() as runtime:
        yield runtime


def layer(op, given="", hidden=5, outputs=None, dtype=np.float32, **attributes):
    """`given` has b for a bias, l for lengths, s for states, p for peepholes, w for fed weights."""
    graph = Builder()
    ways, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    turn = -1 if attributes.get("layout") else 1

    def weight(name, *shape):
        return (
            graph.input(name, shape, dtype) if "w" in given else graph.weight(*shape, dtype=dtype)
        )

    def state(name):
        return (
            graph.input(name, (*(ways, "batch")[::turn], hidden), dtype) if "s" in given else None
        )

    inputs = [
        graph.input("x", (*("steps", "batch")[::turn], 3), dtype),
        weight("w", ways, width, 3),
        weight("r", ways, width, hidden),
        weight("b", ways, 2 * width) if "b" in given else None,
        graph.input("lengths", ("batch",), np.int32) if "l" in given else None,
        state("h"),
    ]
    if op == "LSTM":
        inputs += [state("c"), weight("p", ways, 3 * hidden) if "p" in given else None]
    count = 2 + (op == "LSTM")
    results = graph.node(op, *inputs, outputs=count, name="layer", hidden_size=hidden, **attributes)
    return graph.model(*(results[at] for at in outputs or range(count)))


def layer_feeds(model, steps, batch):
    feeds = random_feeds(model, steps=steps, batch=batch)
    return feeds | {"lengths": feeds["lengths"] % (steps + 1)} if "lengths" in feeds else feeds


LAYERS = {
    "lstm": lambda: layer("LSTM", "bs"),
    "gru": lambda: layer("GRU", "b", direction="bidirectional", linear_before_reset=1),
    "lstm with everything": lambda: layer("LSTM", "blsp", direction="bidirectional", clip=0.7),
    "lstm's last state": lambda: layer("LSTM", outputs=[2], input_forget=1),
    "gru that resets first": lambda: layer("GRU", "bsl", direction="reverse"),
    "gru with fed weights": lambda: layer("GRU", "bw"),
    "rnn": lambda: layer(
        "RNN",
        "bs",
        direction="bidirectional",
        activations=["ScaledTanh", "LeakyRelu"],
        activation_alpha=[0.9, 0.2],
        activation_beta=[0.5, 0.0],
    ),
}


@pytest.mark.parametrize(
    ("backend", "name"), [*(("cpu", name) for name in LAYERS), ("cl", "lstm"), ("cl", "gru")]
)
def test_a_layer_has_one_program_for_every_length(runtime, backend, name):
    model = LAYERS[name]()
    with runtime.load(model, backends=[backend], strict=True) as network:
        for steps, batch in [(7, 3), (1, 1), (40, 2), (2, 9)]:
            feeds = layer_feeds(model, steps, batch)
            assert_close(network.run(feeds), oracle(model, feeds))
        assert network.report().delayed_runs == 1
        assert [(each.node, each.backend) for each in network.report().placement] == [
            ("layer", backend)
        ]


@pytest.mark.parametrize(
    ("model", "steps", "tolerance"),
    [
        (lambda: layer("LSTM", "bsl", layout=1, direction="bidirectional"), 4, 1e-5),
        (lambda: layer("GRU", "bs", dtype=np.float64), 4, 1e-12),
        (lambda: layer("RNN", "b", dtype=np.float16, activations=["Affine"]), 4, 2e-3),
        (lambda: layer("LSTM", "bs"), 0, 0),
    ],
)
def test_what_onnxruntime_lacks_agrees_with_the_formulas(runtime, model, steps, tolerance):
    feeds = layer_feeds(model := model(), steps, 2)
    with pytest.warns(moorage.errors.FallbackWarning):
        expected = runtime.load(model, backends=["reference"]).run(feeds)
    assert_close(runtime.load(model, backends=["cpu"]).run(feeds), expected, tolerance)


def test_a_layer_on_cl_may_keep_its_products_in_half_precision(runtime):
    feeds = layer_feeds(model := LAYERS["lstm"](), 6, 2)
    network = runtime.load(model, backends=["cl"], options={"cl": {"precision": "float16"}})
    assert_close(network.run(feeds), oracle(model, feeds), 5e-3)


def test_a_layer_may_be_longer_than_one_that_is_unrolled(runtime):
    model = layer("GRU", "b", outputs=[1], linear_before_reset=1)
    feeds = layer_feeds(model, 40_000, 1)
    assert_close(runtime.load(model, backends=["cpu"]).run(feeds), oracle(model, feeds))


def test_a_wrong_length_or_state_is_refused_by_name(runtime):
    model = layer("LSTM", "sl")
    network, feeds = runtime.load(model, backends=["cpu"]), layer_feeds(model, 4, 2)
    for wrong in (5, -1):
        with pytest.raises(InputError, match="layer/sequence_lens"):
            network.run(feeds | {"lengths": np.array([1, wrong], np.int32)})
    with pytest.raises(InputError, match="layer/initial_h"):
        network.run(feeds | {"h": feeds["h"][:, :1]})


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\n{text}')


COUNTED = """
    counted (int64 trips, bool go, float[n, 4] x, float[4, 4] w)
        => (float[n, 4] y, float[t, n, 4] ys) {
        y, ys = Loop(trips, go, x) <body = turn (int64 i, bool c, float[n, 4] h)
                                           => (bool d, float[n, 4] g, float[n, 4] s) {
            d = Identity(c)
            p = MatMul(h, w)
            f = Cast <to = 1> (i)
            q = Add(p, f)
            g = Sin(q)
            s = Sub(g, h)
        }>
    }
"""
WHILE = """
    doubling (float[2] x, float limit) => (float[2] y{outputs})
        <int64 most = {{{most}}}, bool go = {{1}}> {{
        y{results} = Loop(most, go, x) <body = turn (int64 i, bool c, float[2] h)
                                           => (bool d, float[2] g{stacked}) {{
            g = Add(h, h)
            top = ReduceMax <keepdims = 0> (g)
            d = Less(top, limit)
            s = Neg(g)
        }}>
    }}
"""
SWAPPING = """
    swapping (int64 trips, float[3, 3] a, float[3, 3] b, float[3, 3] c)
        => (float[3, 3] x, float[3, 3] y, float[3, 3] z, int64[t, 2] sizes) <bool go = {1}> {
        x, y, z, sizes = Loop(trips, go, a, b, c) <body = turn (
            int64 i, bool k, float[3, 3] p, float[3, 3] q, float[3, 3] r
        ) => (bool d, float[3, 3] p2, float[3, 3] q2, float[3, 3] r2, int64[2] s) {
            d = Identity(k)
            p2 = Identity(q)
            q2 = Add(p, r)
            r2 = Transpose(r)
            s = Shape(q2)
        }>
    }
"""
NESTED = """
    nested (int64 trips, float[n, 2] x, float[2] b) => (float[2] y) <bool go = {1}> {
        outer = Relu(x)
        y = Loop(trips, go, b) <body = turn (int64 i, bool c, float[2] h) => (bool d, float[2] g) {
            d = Identity(c)
            last, all = Scan(h, outer) <num_scan_inputs = 1, body = row (float[2] s, float[2] r)
                                                               => (float[2] t, float[2] u) {
                v = Add(s, r)
                t = Sin(v)
                u = Mul(s, r)
            }>
            mean = ReduceMean <axes = [0], keepdims = 0> (all)
            g = Add(last, mean)
        }>
    }
"""
SCAN = """
    scan (float[n, 2] first, float[n, t, 2] x, float[t, n, 2] z)
        => (float[n, 2] y, float[n, 2, t] ys) {
        y, ys = Scan(first, x, z) <
            num_scan_inputs = 2, scan_input_axes = [-2, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = row (float[n, 2] s, float[n, 2] a, float[n, 2] b)
                    => (float[n, 2] u, float[n, 2] v) {
                p = Mul(s, a)
                u = Add(p, b)
                size = Shape(u)
                count = ReduceProd <keepdims = 0> (size)
                scale = Cast <to = 1> (count)
                v = Div(u, scale)
            }
        >
    }
"""
LISTED = """
    listed (int64 trips, float[n, 3] x) => (float[n, t, 3] ys, float[n, 3, t] zs) <bool go = {1}> {
        none = SequenceEmpty()
        hs, last, gs = Loop(trips, go, none, x, none) <body = turn (
            int64 i, bool c, seq(float[n, 3]) a, float[n, 3] h, seq(float[n, 3]) b
        ) => (bool d, seq(float[n, 3]) a2, float[n, 3] g, seq(float[n, 3]) b2) {
            d = Identity(c)
            g = Cos(h)
            a2 = SequenceInsert(a, h)
            b2 = SequenceInsert(b, g)
        }>
        ys = ConcatFromSequence <axis = 1, new_axis = 1> (hs)
        zs = ConcatFromSequence <axis = -1, new_axis = 1> (gs)
    }
"""
BRANCHING = """
    branching (int64 trips, float[2] x, float[4, 2] rows) => (float[2] y)
        <bool go = {1}, int64 four = {4}> {
        y = Loop(trips, go, x) <body = turn (int64 i, bool c, float[2] h) => (bool d, float[2] g) {
            d = Identity(c)
            within = Less(i, four)
            g = If(within) <
                then_branch = early () => (float[2] a) { row = Gather(rows, i)  a = Add(h, row) },
                else_branch = late () => (float[2] b) { b = Cos(h) }
            >
        }>
    }
"""


def doubling(most, stacks=False):
    parts = {"outputs": ", float[t, 2] ys", "results": ", ys", "stacked": ", float[2] s"}
    return parsed(WHILE.format(most=most, **(parts if stacks else dict.fromkeys(parts, ""))))


def loop_feeds(model, size):
    feeds = random_feeds(model, n=size + 1, t=2 * size + 1)
    settings = {"trips": np.array(3 * size), "go": np.array(size != 2)}
    settings |= {"limit": np.array(10.0**size, np.float32), "w": feeds.get("w", np.zeros(())) / 4}
    feeds |= {name: value for name, value in settings.items() if name in feeds}
    return feeds | {"x": np.abs(feeds["x"])} if "limit" in feeds else feeds


LOOPS = {
    "counted": lambda: parsed(COUNTED),
    "while": lambda: doubling(2**63 - 1),
    "while, with room for every turn": lambda: doubling(12, stacks=True),
    "while, counted first": lambda: doubling(2**63 - 1, stacks=True),
    "swapping": lambda: parsed(SWAPPING),
    "nested": lambda: parsed(NESTED),
    "appending to lists": lambda: parsed(LISTED),
    "branching": lambda: parsed(BRANCHING),
    "scan": lambda: parsed(SCAN),
}


@pytest.mark.parametrize(
    ("backend", "name"), [*(("cpu", name) for name in LOOPS), ("cl", "while"), ("cl", "nested")]
)
def test_a_loop_runs_on_the_backend_itself(runtime, backend, name):
    model = LOOPS[name]()
    with runtime.load(model, backends=[backend]) as network:
        for size in (3, 1, 5, 4):
            feeds = loop_feeds(model, size)
            assert_close(network.run(feeds), oracle(model, feeds))
        assert network.report().delayed_runs <= 1
        assert network.profile(feeds).seconds > 0


@pytest.mark.parametrize("size", [0, 2])
def test_a_loop_of_no_turns_gives_what_it_started_with(runtime, size):
    feeds = loop_feeds(model := parsed(COUNTED), size)
    outputs = runtime.load(model, backends=["cpu"]).run(feeds)
    assert_close(outputs, {"y": feeds["x"], "ys": np.zeros((0, size + 1, 4), np.float32)})


def test_weights_that_are_fed_are_packed_once_for_all_turns(runtime):
    model = layer("RNN", "w")
    steps = runtime.load(model, backends=["cpu"]).profile(layer_feeds(model, 4, 9)).steps
    labels = [step.label for step in steps]
    assert sum("Pack" in label for label in labels[: labels.index("Loop repeat")]) == 2


def test_a_warm_loop_takes_nothing_from_the_allocator(runtime):
    tracked, model = Track(HostAllocator()), parsed(NESTED)
    network = runtime.load(model, backends=["cpu"], allocators={"cpu": tracked}, strict=True)
    network.run(feeds := loop_feeds(model, 3))
    before = tracked.stats.allocations
    network.run(feeds | {"trips": np.array(500)})
    assert tracked.stats.allocations == before


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_that_never_ends_fails(runtime, backend):
    options = {backend: {"max_turns": 20}}
    network = runtime.load(doubling(2**63 - 1), backends=[backend], options=options)
    x = np.ones(2, np.float32)
    with pytest.raises(InputError, match=r"after 20 turns.*max_turns"):
        network.run({"x": x, "limit": np.array(2.0**20 + 1, np.float32)})
    assert network.run({"x": x, "limit": np.array(2.0**20, np.float32)})["y"][0] == 2**20


def test_a_trip_count_past_the_limit_fails_at_once(runtime):
    feeds = loop_feeds(model := parsed(NESTED), 1)
    with pytest.raises(InputError, match="max_turns"):
        runtime.load(model, backends=["cpu"]).run(feeds | {"trips": np.array(2**62)})


def test_scanned_inputs_must_be_equally_long(runtime):
    feeds = loop_feeds(model := parsed(SCAN), 2)
    with pytest.raises(InputError, match="scans lengths of 5 and 4"):
        runtime.load(model, backends=["cpu"]).run(feeds | {"z": feeds["z"][1:]})


def test_a_loop_whose_values_grow_is_left_to_the_reference(runtime):
    model = parsed("""
        growing (int64 trips, float[1] x) => (float[n] y) <bool go = {1}> {
            y = Loop(trips, go, x) <body = turn (int64 i, bool c, float[m] h)
                                           => (bool d, float[k] g) {
                d = Identity(c)
                size = Shape(h)
                more = Cast <to = 1> (size)
                g = Concat <axis = 0> (h, more)
            }>
        }
    """)
    with pytest.warns(moorage.errors.FallbackWarning):
        network = runtime.load(model, backends=["cpu", "reference"])
    assert network.run({"trips": np.array(3), "x": np.zeros(1, np.float32)})["y"].tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_file_holds_a_loop(runtime, backend, tmp_path):
    feeds = loop_feeds(model := doubling(2**63 - 1), 3)
    runtime.compile(model, tmp_path / "loop.moorage", backends=[backend])
    network = runtime.load_compiled(tmp_path / "loop.moorage", strict=True)
    assert_close(network.run(feeds), oracle(model, feeds))


def test_a_loop_may_have_nothing_but_a_trip_count(runtime):
    model = parsed("""
        squares (int64 trips) => (int64[n] y) {
            y = Loop(trips, "") <body = turn (int64 i, bool c) => (bool d, int64 s) {
                d = Identity(c)
                s = Mul(i, i)
            }>
        }
    """)
    outputs = runtime.load(model, backends=["cpu"]).run({"trips": np.array(4)})
    assert outputs["y"].tolist() == [0, 1, 4, 9]
