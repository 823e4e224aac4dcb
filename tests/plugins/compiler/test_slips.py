"""A code generator's slip gets an error that names its method."""

import numpy as np
import pytest

import moorage
from moorage.errors import PluginError
from moorage.plugins import compiler as c
from moorage.testing import check_backend
from tests.support.backends import HostPlugin
from tests.support.generator import NumPyGenerator, generator_plugin
from tests.support.models import Builder

PACKED = c.Claim(packing=c.Packing((12,), "note"))
SLIPS = {
    "task_dtypes has dtype": {"task_dtypes": {np.dtype("int8")}},
    "task_features has 'rmss'": {"task_features": {"rmss"}},
    "claim returned True for a MatMul": {"claim": lambda *_: True},
    "Give one only if `anchor.constant`": {"claim": lambda *_: PACKED},
    "needs a method `pack_weights`": {"pack_weights": c.Compiler.pack_weights},
    "its `launches` must be written": {"launches": c.Compiler.launches},
    "launches returned no launch that has the task's output": {"launches": lambda *_: []},
    "launches returned a Launch, not a list": {
        "launches": lambda *_: c.Launch(kernel=0, buffers=("output",))
    },
    "`bind` of backend 'numpy' returned None": {"bind": lambda *_: None},
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_named(message):
    graph = Builder()
    hidden = graph.MatMul(graph.input("x", (2, 3)), graph.weight(3, 4))
    model = graph.model(y=graph.MatMul(hidden, graph.input("z", (4, 5))))
    with moorage.Runtime(plugins=[]) as runtime:
        runtime.register(HostPlugin(type("Slipping", (NumPyGenerator,), SLIPS[message])))
        with pytest.raises(PluginError, match=message):
            runtime.load(model)


def test_the_check_says_which_tasks_reached_tuned_kernels():
    plugin = generator_plugin(kinds=(c.Pool,))
    (result,) = check_backend("numpy", plugin=plugin, only=["shapes"], time_limit=0).results
    assert "tuned" not in result.detail
    plugin = generator_plugin(kinds=(c.MatMul,))
    (result,) = check_backend("numpy", plugin=plugin, only=["shapes"], time_limit=0).results
    assert result.detail.endswith("tasks for its tuned kernels: MatMul 6")
