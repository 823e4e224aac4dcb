"""One custom operator: the Snake activation of neural vocoders, x + sin²(alpha x) / alpha."""

import numpy as np

import moorage
from moorage.plugins import Case, Operator

MOORAGE_API_VERSION = 2


def snake(f, x, *, alpha=1.0):
    wave = f.sin(alpha * x)
    return x + wave * wave / alpha


def cases():
    x = np.linspace(-3, 3, 24, dtype=np.float32).reshape(4, 6)
    yield Case([x], [x + np.sin(2 * x) ** 2 / 2], {"alpha": 2.0})


@moorage.hookimpl
def moorage_operators():
    return [Operator("com.example", "Snake", elementwise=snake, cases=cases)]
