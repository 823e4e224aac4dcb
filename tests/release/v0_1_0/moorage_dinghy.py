"""A whole Moorage backend: six operators, written in NumPy."""

from types import MappingProxyType

import numpy as np

import moorage
from moorage.plugins import Capabilities, NumPyBackend

MOORAGE_API_VERSION = 1


def relu(x, *, out):
    np.maximum(x, 0, out=out)


def leaky_relu(x, *, out, alpha):
    np.multiply(x, alpha, out=out)
    (np.maximum if alpha <= 1 else np.minimum)(x, out, out=out)


class Dinghy(NumPyBackend):
    id = "dinghy"
    operators = MappingProxyType(
        {
            "Add": np.add,
            "LeakyRelu": leaky_relu,
            "MatMul": np.matmul,
            "Mul": np.multiply,
            "Relu": relu,
            "Tanh": np.tanh,
        }
    )


@moorage.hookimpl
def moorage_backends():
    return [Dinghy()]


@moorage.hookimpl
def moorage_capabilities():
    return Capabilities(async_execution=True, non_const_weights=True)
