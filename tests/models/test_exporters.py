"""Each exporter has habits of its own."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.support.models import Builder, assert_close, oracle, random_feeds


def torch_model():
    import torch
    from torch import nn

    class Reader(nn.Module):
        """A line of text in: convolutions, a recurrent layer and attention."""

        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(
                nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
                nn.BatchNorm2d(8),
                nn.Hardswish(),
                nn.MaxPool2d(3, 2, ceil_mode=True),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.GroupNorm(2, 8),
            )
            self.memory = nn.LSTM(8, 8, bidirectional=True, batch_first=True)
            self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, image):
            columns = self.stem(image).mean(2).transpose(1, 2)
            return self.attention(self.memory(columns)[0]).log_softmax(-1)

    torch.manual_seed(0)
    return Reader().eval()


@pytest.mark.full
@pytest.mark.parametrize("dynamo", [False, True])
def test_both_pytorch_exporters(runtime, backend, dynamo, tmp_path):
    import torch

    module, path = torch_model(), tmp_path / "reader.onnx"
    example, image = torch.randn(2, 3, 9, 14), torch.randn(3, 3, 9, 14)
    symbolic = {"dynamic_axes": {"image": {0: "batch"}}}
    if dynamo:
        symbolic = {"dynamic_shapes": [{0: "batch"}], "external_data": True}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), path, input_names=["image"], dynamo=dynamo, **symbolic
        )
    with runtime.load(path, backends=[backend]) as network:
        (result,) = network.run({"image": image.numpy()}).values()
    assert_close(result, module(image).detach().numpy())


def like_tf2onnx():
    """Channels last between transposes, padding apart, and shapes computed in int32."""
    graph = Builder(13)
    x = graph.Transpose(graph.input("serving/input:0", ("unk__1", 9, 9, 3)), perm=[0, 3, 1, 2])
    x = graph.Conv(graph.Pad(x, [0, 0, 0, 0, 0, 0, 1, 1]), graph.weight(4, 3, 3, 3), strides=[2, 2])
    x = graph.Add(graph.Transpose(x, perm=[0, 2, 3, 1]), graph.weight(4))
    x = graph.Clip(x, 0.0, 6.0)
    batch = graph.Slice(graph.Cast(graph.Shape(x), to=TensorProto.INT32), [0], [1], [0])
    target = graph.Cast(graph.Concat(batch, np.int32([64]), axis=0), to=TensorProto.INT64)
    x = graph.MatMul(graph.Reshape(x, target), graph.weight(64, 5))
    return graph.model(**{"dense/Softmax:0": graph.Softmax(x)})


def like_paddle2onnx():
    """Weights in Constant nodes, sizes given as -1, and empty tensors for unused inputs."""
    graph = Builder(11)

    def stored(value):
        return graph.Constant(value=numpy_helper.from_array(np.asarray(value, np.float32)))

    x = graph.Conv(
        graph.input("x", (-1, 3, "?", "?")), stored(graph.random.normal(size=(4, 3, 1, 1)))
    )
    x = graph.Add(x, graph.Reshape(stored([1, 2, 3, 4]), [1, 4, 1, 1]))
    x = graph.Div(
        graph.Mul(x, graph.Clip(graph.Add(x, stored([3])), stored(0), stored(6))), stored([6])
    )
    x = graph.Resize(
        x, stored([]), stored([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric"
    )
    return graph.model(
        **{"save_infer_model/scale_0.tmp_1": graph.Identity(graph.Softmax(x, axis=2))}
    )


def test_the_habits_of_tf2onnx(runtime, backend):
    model = like_tf2onnx()
    feeds = random_feeds(model, unk__1=3)
    with runtime.load(model, backends=[backend]) as network:
        assert_close(network.run(feeds), oracle(model, feeds))


def test_the_habits_of_paddle2onnx(runtime, backend):
    model = like_paddle2onnx()
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 4, 7), np.float32)}
    with runtime.load(model, backends=[backend]) as network:
        assert_close(network.run(feeds), oracle(model, feeds))
