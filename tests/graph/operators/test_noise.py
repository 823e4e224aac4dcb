"""The random operators on the backends that compile formulas. SciPy is the oracle."""

import numpy as np
import onnx.parser
import pytest
from scipy import stats

import moorage

COUNT = 20000
each_backend = pytest.mark.parametrize("backend", ["cpu", "cl"])


@pytest.fixture(scope="module")
def runtime():
    with moorage.Runtime() as opened:
        yield opened


def model(ends, body):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {ends} {{{body}}}')


def splitmix64(seed, count):
    for step in range(1, count + 1):
        z = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@each_backend
def test_a_seed_gives_the_numbers_of_splitmix64_in_every_run(runtime, backend):
    assert next(splitmix64(0, 1)) == 0xE220A8397B1DCDAF  # its well-known first output
    seeded = model("() => (float[3, 7] y)", "y = RandomUniform<shape=[3, 7], seed=0.0>()")
    network = runtime.load(seeded, backends=[backend])
    for _ in range(2):
        assert network.run({})["y"].ravel().tolist() == [
            (bits >> 40) / 2**24 for bits in splitmix64(0, 21)
        ]


@each_backend
@pytest.mark.parametrize(
    ("kind", "node", "expected"),
    [
        ("float", "RandomNormalLike<mean=2.0, scale=3.0, seed=1.0>", stats.norm(2, 3)),
        ("double", "RandomNormalLike<dtype=11, seed=2.0>", stats.norm()),
        ("float", "RandomUniformLike<low=-1.0, high=5.0, seed=3.0>", stats.uniform(-1, 6)),
        ("float16", "RandomUniformLike<dtype=10, seed=4.0>", stats.uniform()),
    ],
)
def test_the_numbers_have_their_distribution(runtime, backend, kind, node, expected):
    drawing = model(f"(float[n] x) => ({kind}[n] y)", f"y = {node}(x)")
    y = runtime.load(drawing, backends=[backend]).run({"x": np.zeros(COUNT, np.float32)})["y"]
    assert stats.kstest(y.astype(float), expected.cdf).pvalue > 0.001
    assert abs(np.corrcoef(y[1:], y[:-1])[0, 1]) < 0.03


@each_backend
def test_bernoulli_and_multinomial_follow_their_chances(runtime, backend):
    choosing = model(
        "(float[n, 4] p) => (bool[n, 4] hit, int64[n, 2] pick)",
        """hit = Bernoulli<dtype=9, seed=1.0>(p)
        logits = Log(p) pick = Multinomial<dtype=7, sample_size=2, seed=2.0>(logits)""",
    )
    chances = np.float32([0, 0.25, 0.75, 1])
    found = runtime.load(choosing, backends=[backend]).run({"p": np.tile(chances, (COUNT, 1))})
    assert found["hit"].mean(0)[[0, 3]].tolist() == [0, 1]
    np.testing.assert_allclose(found["hit"].mean(0), chances, atol=0.01)
    counts = np.bincount(found["pick"].ravel())
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], chances[1:] * COUNT).pvalue > 0.001


@each_backend
def test_without_a_seed_each_node_and_each_run_has_new_numbers(runtime, backend):
    twice = model(
        "(float[64] x) => (float[64] a, float[64] b)",
        "a = RandomNormalLike(x) b = RandomNormalLike(x)",
    )
    network = runtime.load(twice, backends=[backend], strict=True)
    feeds = {"x": np.zeros(64, np.float32)}
    drawn = [array.tobytes() for _ in range(2) for array in network.run(feeds).values()]
    binding = network.bind(feeds)
    for _ in range(2):
        binding.run()
        with binding.outputs["a"].map("r") as a:
            drawn.append(a.tobytes())
    assert len(set(drawn)) == 6


def test_a_random_number_may_decide_a_size_and_a_branch(runtime):
    deciding = model(
        "() => (float[?] y)",
        """u = RandomUniform<shape=[1], low=1.0, high=9.0>()
        size = Cast<to=7>(u) ones = ConstantOfShape(size) five = Constant<value_float=5.0>()
        small = Less(u, five)
        y = If(small) <then_branch = t () => (float[?] p) { p = RandomUniformLike(ones) },
                       else_branch = e () => (float[?] q) { q = RandomNormalLike(ones) }>""",
    )
    network = runtime.load(deciding, backends=["cpu"])
    drawn = [network.run({})["y"] for _ in range(200)]
    assert set(map(len, drawn)) == set(range(1, 9))
    assert len({each.tobytes() for each in drawn}) > 195
    assert network.report().delayed_runs < 10


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_a_key_that_passes_a_stage_of_plain_sizes_makes_no_new_variant(runtime):
    staged = model(
        "(float[n] x) => (float[?] y)",
        """a = Unique(x) b = Neg(a) c = Unique(b) d = Neg(c) e = Unique(d)
        y = RandomNormalLike(e)""",
    )
    network = runtime.load(staged, backends=["cpu", "reference"])
    drawn = {network.run({"x": np.float32([1, 2, 2])})["y"].tobytes() for _ in range(4)}
    assert (len(drawn), network.report().delayed_runs) == (4, 1)


@pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
def test_each_turn_of_a_loop_has_new_numbers(runtime):
    looping = model(
        "(int64 n, bool go) => (float[?, 8] y)",
        """y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[8] r)
        { d = Identity(c) r = RandomUniform<shape=[8]>() }>""",
    )
    assert len(np.unique(runtime.load(looping).run({"n": 5, "go": True})["y"], axis=0)) == 5
