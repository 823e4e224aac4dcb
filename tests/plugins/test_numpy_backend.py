import numpy as np
import pytest

import moorage
from moorage.errors import UnsupportedError
from moorage.plugins import NumPyBackend
from tests.support.backends import HostPlugin
from tests.support.models import Builder, assert_close, oracle, random_feeds, single


def softsign(x, *, out, scratch):
    size = np.abs(x, out=scratch.view(x.dtype).reshape(x.shape))
    size += 1
    np.divide(x, size, out=out)


def split(x, *, out, axis):
    for part, piece in zip(out, np.split(x, len(out), axis), strict=True):
        part[...] = piece


def clip(x, low=None, high=None, *, out):
    np.clip(x, low, high, out=out)


class Sample(NumPyBackend):
    id = "sample"

    def __init__(self):
        self.operators = {"Softsign": softsign, "Split": split, "Clip": clip, "Elu": np.exp}

    def scratch(self, node):
        return node.inputs[0].nbytes if node.op == "Softsign" else None


@pytest.fixture
def runtime():
    with moorage.Runtime(plugins=[]) as runtime:
        runtime.register(HostPlugin(Sample), "sample")
        yield runtime


def test_functions_get_attributes_absent_inputs_several_outputs_and_scratch(runtime):
    graph = Builder()
    left, right = graph.Split(graph.input("x", ("batch", 6)), axis=1, outputs=2)
    model = graph.model(a=graph.Softsign(left), b=graph.Clip(right, None, 0.25))
    network = runtime.load(model)
    for batch in (1, 5, 0):
        feeds = random_feeds(model, batch=batch)
        assert_close(network.run(feeds), oracle(model, feeds))


def test_scratch_is_planned_memory(runtime):
    model, _ = single("Softsign", np.ones(1 << 16, np.float32))
    (arena,) = runtime.load(model).report().arenas
    sizes = [buffer.size for buffer in arena.buffers if "scratch" in str(buffer.id)]
    assert sizes == [4 << 16]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (single("Tanh", np.ones(2, np.float32)), "it has no Tanh"),
        (single("Softsign", np.ones(2, np.float64)), "is float64, not float32"),
        (single("Elu", np.ones(2, np.float32)), "takes 1 inputs and no attributes"),
        (single("Split", np.ones(2, np.float32), [1, 1], outputs=2), "does not fit this node"),
    ],
)
def test_a_node_that_a_function_would_get_wrong_is_refused(runtime, case, reason):
    with pytest.raises(UnsupportedError, match=reason):
        runtime.load(case[0])
