"""Gradients and optimisers, against PyTorch, on models that PyTorch exported."""

import importlib.util
import io
import random
import warnings

import numpy as np
import pytest

from moorage.training import SGD, Adam, Trainer, _windows
from tests.support import require
from tests.support.generator import generator_plugin
from tests.support.models import assert_close

require(importlib.util.find_spec("torch"), "PyTorch")

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

LOSSES = {"cross_entropy": functional.cross_entropy, "mse": functional.mse_loss}


class Wired(nn.Module):
    """`wiring` takes the input and the parts."""

    def __init__(self, wiring, *parts):
        super().__init__()
        self.wiring, self.parts = wiring, nn.ParameterList(parts)

    def forward(self, x):
        return self.wiring(x, *self.parts)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def frozen_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def mlp():
    return nn.Sequential(nn.Linear(7, 19), nn.Tanh(), nn.Linear(19, 9), nn.ReLU(), nn.Linear(9, 4))


def cnn():
    first = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    second = [nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.Sigmoid(), nn.AvgPool2d(2)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(24, 4))


def residual():
    first = [nn.Conv2d(5, 17, 3, 2, 1, bias=False), frozen_norm(17), nn.ReLU()]
    branch = nn.Sequential(*first, nn.Conv2d(17, 17, 3, padding=1), frozen_norm(17))
    block = Wired(lambda x, f, skip: (f(x) + skip(x)).relu(), branch, nn.Conv2d(5, 17, 1, 2))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(17, 4)]
    return nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), frozen_norm(5), block, *head)


NETWORKS = {"mlp": (mlp, (7,)), "cnn": (cnn, (3, 9, 9)), "residual": (residual, (3, 9, 8))}
OPTIMISERS = {
    "sgd": (SGD(0.05), lambda weights: torch.optim.SGD(weights, 0.05)),
    "momentum": (SGD(0.02, 0.9), lambda weights: torch.optim.SGD(weights, 0.02, 0.9)),
    "adam": (Adam(0.003), lambda weights: torch.optim.Adam(weights, 0.003)),
}


def exported(module, example, opset=17):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (example,),
            file,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            do_constant_folding=False,
            opset_version=opset,
            dynamo=False,
        )
    return file.getvalue()


def targets_for(loss, output):
    if loss == "mse":
        return torch.randn(output.shape)
    return torch.randint(output.shape[1], (len(output), *output.shape[2:]))


def check_gradients(runtime, backend, module, x, loss="mse", opset=17):
    """A long step of plain descent shows each gradient above the weights' rounding."""
    rate, names = 1024.0, [name for name, _ in module.named_parameters()]
    model, output = exported(module, x, opset), module(x)
    expected = LOSSES[loss](output, targets := targets_for(loss, output))
    expected.backward()
    settings = {"loss": loss, "optimizer": SGD(rate), "backends": [backend], "trainable": names}
    with Trainer(runtime, model, **settings) as trainer:
        before = trainer.weights()
        found = trainer.step({"x": x.numpy()}, targets.numpy())
        after = trainer.weights()
    assert found == pytest.approx(expected.item(), 1e-4)
    gradients = {name: (before[name] - after[name]) / np.float32(rate) for name in names}
    assert_close(gradients, {name: each.grad.numpy() for name, each in module.named_parameters()})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def numpy_runtime(runtime):
    """Nests and tasks on NumPy, so that a rule's test compiles nothing."""
    runtime.register(generator_plugin(strided_weights=True), "numpy")
    return runtime


@pytest.mark.parametrize("network", NETWORKS)
def test_gradients_agree(shared_runtime, backend, network):
    build, shape = NETWORKS[network]
    check_gradients(shared_runtime, backend, build(), torch.randn(5, *shape), "cross_entropy")


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.full_on_cl
def test_weights_agree_after_ten_steps(shared_runtime, backend, network, optimiser):
    (build, shape), (ours, make_theirs) = NETWORKS[network], OPTIMISERS[optimiser]
    module = build()
    model, theirs = exported(module, torch.randn(1, *shape)), make_theirs(module.parameters())
    settings = {"loss": "cross_entropy", "optimizer": ours, "backends": [backend]}
    with Trainer(shared_runtime, model, **settings) as trainer:
        for _ in range(10):
            x, labels = torch.randn(5, *shape), torch.randint(4, (5,))
            theirs.zero_grad()
            (loss := functional.cross_entropy(module(x), labels)).backward()
            theirs.step()
            found = trainer.step({"x": x.numpy()}, labels.numpy())
            assert found == pytest.approx(loss.item(), 1e-4)
        expected = {name: each.detach().numpy() for name, each in module.named_parameters()}
        # Adam divides by a gradient's size, and so magnifies the rounding of one near 0.
        assert_close(trainer.weights(), expected, 1e-3 if optimiser == "adam" else 1e-5)


FUNCTIONS = {
    "abs": torch.abs,
    "clip": lambda x: x.clamp(-0.5, 1.0),
    "relu6": lambda x: functional.relu6(4 * x),
    "elu": lambda x: functional.elu(x, 0.7),
    "exp and log": lambda x: (x.exp() + 1).log().sqrt(),
    "gelu": functional.gelu,
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "erf": torch.erf,
    "hard sigmoid": lambda x: functional.hardsigmoid(3 * x),
    "hard swish": lambda x: functional.hardswish(3 * x),
    "leaky relu": lambda x: functional.leaky_relu(x, 0.2),
    "mish": functional.mish,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "powers": lambda x: -(x**3) / (x * x + 1),
    "softmax": lambda x: x.softmax(1) * x.log_softmax(-1),
    "concat": lambda x: torch.cat([x, x.tanh(), x], 1),
    "reshapes": lambda x: x.permute(0, 3, 1, 2).reshape(len(x), 5, -1).unsqueeze(1),
    "reductions": lambda x: x.mean((2, 3)) - x.sum(1).sum(),
    "pad": lambda x: functional.pad(x, (1, 2, -1, 1), value=3.0),
    "attention": lambda x: (x @ x.transpose(2, 3) / 2).softmax(-1) @ x,
    "squeeze and excite": lambda x: x * functional.adaptive_avg_pool2d(x, 1).sigmoid(),
    "slices": lambda x: x[:, 1:, 1::2, -4:-1:3] * x[:, :2, :3, 2:3],
    "flip": lambda x: x.flip(1, 3)[..., ::2],
    "picked twice": lambda x: x[:, :, torch.tensor([[5, 0], [-1, 2]])] * x[1, 2, 3],
    "nearest": lambda x: functional.interpolate(x, scale_factor=2.0),
    "bilinear": lambda x: functional.interpolate(x, (9, 3), mode="bilinear"),
    "bicubic": lambda x: functional.interpolate(x, (6, 8), mode="bicubic", align_corners=True),
    "global max": lambda x: functional.max_pool2d(x, (6, 5)),
    "dilated max": lambda x: functional.max_pool2d(x.relu(), 2, (2, 1), 1, (2, 3)),
    "ceiling max": lambda x: functional.max_pool2d(x, 3, 2, ceil_mode=True),
    "average": lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "padded average": lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_rule(numpy_runtime, name):
    module = Wired(lambda x, a, b: FUNCTIONS[name](x * a - b), weight(3, 6, 5), weight(5))
    check_gradients(numpy_runtime, "numpy", module, torch.randn(2, 3, 6, 5), opset=20)


LAYERS = {
    "layer norm": lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 2)),
    "prelu": lambda: nn.Sequential(nn.Linear(4, 6), nn.PReLU(3)),
    "one weight used thrice": lambda: Wired(
        lambda x, w: ((x @ w).tanh() @ w.T) * w.sum(0), weight(4, 4)
    ),
    "vectors": lambda: Wired(lambda x, v, w: v @ (x * w) + (x @ w).sum(), weight(3), weight(4)),
    "batched weights": lambda: Wired(lambda x, w: w @ x, weight(2, 1, 5, 3)),
    "scales in a chain": lambda: Wired(lambda x, a, b, c: x * a * b * c, *map(weight, (4, 4, 4))),
    "1-d transposed": lambda: nn.Sequential(nn.Conv1d(3, 4, 1), nn.ConvTranspose1d(4, 2, 4, 2, 1)),
    "1-d convolution": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.Conv1d(4, 2, 3, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_weight(numpy_runtime, name):
    check_gradients(numpy_runtime, "numpy", LAYERS[name](), torch.randn(2, 3, 4))


def test_cross_entropy_for_each_pixel(numpy_runtime):
    module = nn.Conv2d(3, 4, 1)
    check_gradients(numpy_runtime, "numpy", module, torch.randn(2, 3, 4, 5), "cross_entropy")


def random_convolution(seed):
    chance = random.Random(seed)
    kernel, stride, dilation, padding = (
        [chance.randint(low, high) for _ in range(2)]
        for low, high in [(1, 3), (1, 4), (1, 3), (0, 3)]
    )
    groups = chance.choice([1, 1, 2, 4])
    layer = nn.Conv2d(4, 4 * chance.randint(1, 2), kernel, stride, padding, dilation, groups)
    return nn.Sequential(nn.Conv2d(2, 4, 1), layer), torch.randn(3, 2, chance.randint(7, 9), 7)


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(numpy_runtime, seed, monkeypatch):
    monkeypatch.setattr(_windows, "_PATCH_BYTES", 2000)
    check_gradients(numpy_runtime, "numpy", *random_convolution(seed))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_on_real_kernels(shared_runtime, backend, seed):
    check_gradients(shared_runtime, backend, *random_convolution(seed))


@pytest.mark.parametrize("seed", range(12))
def test_random_transposed_convolutions(numpy_runtime, seed):
    chance = random.Random(seed)
    kernel, stride, dilation, padding = (
        [chance.randint(low, high) for _ in range(2)]
        for low, high in [(1, 4), (1, 3), (1, 2), (0, 1)]
    )
    extra, groups = [chance.randrange(step) for step in stride], chance.choice([1, 2])
    layer = nn.ConvTranspose2d(4, 6, kernel, stride, padding, extra, groups, dilation=dilation)
    module = nn.Sequential(nn.Conv2d(2, 4, 1), layer)
    check_gradients(numpy_runtime, "numpy", module, torch.randn(3, 2, 5, 4))


def test_a_decoder_of_images_on_real_kernels(shared_runtime):
    def wiring(x, first, up):
        y = first(x)
        return (up(y) + functional.interpolate(y, scale_factor=2.0, mode="bilinear"))[:, 1:, ::2, 3]

    module = Wired(wiring, nn.Conv2d(2, 4, 1), nn.ConvTranspose2d(4, 4, 2, 2))
    check_gradients(shared_runtime, "cpu", module, torch.randn(3, 2, 5, 4))
