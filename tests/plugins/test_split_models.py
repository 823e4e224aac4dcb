"""Public models, shared between a plugin and the built-in `cpu`."""

import numpy as np
import pytest

import moorage
from tests.support import shared_file
from tests.support.backends import device_plugin, example_plugin
from tests.support.models import assert_close, oracle, random_feeds

PLUGINS = {
    "dinghy": lambda: (example_plugin("plugin/moorage_dinghy.py"), {}),
    "onnxruntime": lambda: (
        example_plugin("plugin-onnxruntime/moorage_onnxruntime.py"),
        {"leave": "Relu"},
    ),
    "vault": lambda: (device_plugin(ops={"Add", "Relu", "Sigmoid"}, rejects=["Sigmoid"]), {}),
}


def feeds_for(name, path):
    if name != "silero_vad":
        return random_feeds(path)
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32)
    return {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


@pytest.mark.parametrize("backend", PLUGINS)
@pytest.mark.parametrize(
    "name",
    ["mnist", *(pytest.param(n, marks=pytest.mark.full) for n in ("ultraface", "silero_vad"))],
)
def test_a_split_model_agrees_with_onnxruntime(name, backend):
    path = shared_file(f"models/{name}.onnx")
    feeds = feeds_for(name, path)
    plugin, options = PLUGINS[backend]()
    with moorage.Runtime(plugins=["cpu"]) as runtime:
        runtime.register(plugin, backend, options={backend: options})
        network = runtime.load(path, backends=[backend, "cpu"])
        assert_close(network.run(feeds), oracle(path, feeds))
        assert set(network.backends) == {backend, "cpu"}
