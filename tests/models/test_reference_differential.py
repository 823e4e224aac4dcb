"""`reference` gives what onnxruntime gives, for each version of each operator.

The draws vary attributes, element types and shapes, empty ones included. Where the two differ the
standard decides: `differential/known.py` names each such case, with its reason.
"""

import numpy as np
import pytest

from tests.models.differential.known import KNOWN, UNCOMPARED
from tests.models.differential.trials import GRAPHS, NODES, VERSIONS, differences, draw
from tests.support.models import Builder, oracle

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")

DRAWN = sorted({*NODES, *GRAPHS})


def compare(runtime, op, count):
    """How many of `count` draws onnxruntime could run, for each version."""
    results = {v: differences(op, v, range(count), runtime, ["reference"]) for v in VERSIONS[op]}
    assert not {opset: faults for opset, (_, faults) in results.items() if faults}
    return {opset: compared for opset, (compared, _) in results.items()}


@pytest.mark.parametrize("op", DRAWN)
def test_a_sample_of_draws(runtime, op):
    assert any(compare(runtime, op, max(1, 6 // len(VERSIONS[op]))).values())


@pytest.mark.full
@pytest.mark.parametrize("op", DRAWN)
def test_every_version_of_every_operator(runtime, op):
    assert min(compare(runtime, op, 100).values()) >= 10


def test_each_operator_is_drawn_or_has_a_reason_not_to_be():
    assert sorted([*DRAWN, *" ".join(UNCOMPARED.values()).split()]) == sorted(VERSIONS)


@pytest.mark.parametrize("name", KNOWN)
def test_each_known_difference_is_met(name):
    ops, applies = KNOWN[name]
    trials = (draw(op, v, seed) for seed in range(100) for op in ops for v in VERSIONS[op])
    assert any(map(applies, trials))


@pytest.mark.parametrize("opset", [15, 22])
@pytest.mark.parametrize("shape", [(), (0, 3), (200, 100)], ids=str)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}),
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0, "dtype": 11}),
        ("RandomUniform", {"low": -1.0, "high": 5.0, "dtype": 11}),
        ("RandomUniformLike", {"low": -1.0, "high": 5.0}),
        ("Bernoulli", {}),
        ("Dropout", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_random_operators_have_the_same_distribution(runtime, op, options, shape, opset):
    def model(opset):
        graph = Builder(opset)
        inputs = [graph.input("x", shape), *([0.3, True] if op == "Dropout" else [])]
        seed = 1 if op == "Dropout" else 1.0
        if op not in ("RandomNormal", "RandomUniform"):
            return graph.model(y=graph.node(op, *inputs, seed=seed, **options))
        result = graph.node(op, seed=seed, **options)
        dims = graph.nodes[0].attribute.add(name="shape", ints=shape)
        dims.type = dims.INTS
        return graph.model(y=result)

    feeds = {"x": np.full(shape, 0.8, np.float32)}
    with runtime.load(model(opset), backends=["reference"]) as network:
        ours, theirs = network.run(feeds)["y"], oracle(model(15), feeds)["y"]
    if op == "Bernoulli":  # The standard gives 1 with the input's probability, and onnxruntime 0.
        theirs = 1 - theirs
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.size > 1:
        moments = [(each.mean(), each.std()) for each in (ours, theirs)]
        np.testing.assert_allclose(*moments, atol=0.05 * theirs.std())
