"""No kernel touches a byte outside a caller's tensors. If one does, the child process crashes."""

import ctypes
import mmap

import numpy as np
import pytest

from tests.support.forks import in_child
from tests.support.models import Builder, assert_close, oracle, random_feeds
from tests.support.narrow import Blocks


def fenced(array, at_end):
    """A copy that touches a page which cannot be read or written."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def image(graph, channels, dtype="f4"):
    """Channels-last in the caller's memory, so that no copy comes before the kernel."""
    return graph.Transpose(graph.input("x", (1, 9, 9, channels), dtype), perm=[0, 3, 1, 2])


def pixels(graph, y):
    return graph.Transpose(y, perm=[0, 2, 3, 1])


def attention(g):
    q, k, v = (g.input(name, (1, 2, 7, 5)) for name in "qkv")
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    return g.MatMul(g.Softmax(g.Add(scores, g.input("mask", (1, 2, 7, 7)))), v)


def one_row(g):
    x = g.Gemm(g.input("x", (1, 21)), g.input("keys", (19, 21)), transB=1)
    return g.MatMul(x, g.input("values", (19, 70)))


def integer_layer(g, x, channels, group=1):
    """It ends in bytes, so that those are stored at an edge too."""
    weights = g.random.integers(0, 60, (5, channels // group, 3, 3), np.uint8)
    zero = np.uint8(2)
    y = g.QLinearConv(x, 1.0, zero, weights, 1.0, zero, 64.0, zero, group=group, pads=PADS)
    return pixels(g, y)


def integer_product(g, depth):
    weights = g.random.integers(-64, 64, (depth, 19), np.int8)
    return g.MatMulInteger(g.input("x", (7, depth), "u1"), weights)


def narrow_product(g, rows, accuracy_level=0):
    return Blocks(g, 37, 19).multiply(g.input("x", (rows, 37)), accuracy_level)


PADS = [1, 1, 1, 1]
GRAPHS = {
    "elementwise": lambda g: g.Add(g.input("x", (3, 7)), g.input("z", (7,))),
    "transpose": lambda g: g.Transpose(g.input("x", (3, 7))),
    "spaced bytes": lambda g: g.Cast(g.Slice(g.input("x", (94,), "u1"), [0], [94], [0], [3]), to=1),
    "gathered bytes": lambda g: g.Transpose(g.input("x", (33, 19), "u1")),
    "wide fold": lambda g: g.ReduceMax(g.input("x", (3, 71)), axes=[0]),
    "fold": lambda g: g.ReduceMax(g.input("x", (3, 7)), axes=[1]),
    "product": lambda g: g.Gemm(g.input("a", (7, 5)), g.input("b", (5, 19)), g.input("c", (19,))),
    "transposed": lambda g: g.Gemm(g.input("a", (5, 7)), g.input("b", (19, 5)), transA=1, transB=1),
    "stem": lambda g: g.Conv(g.input("x", (1, 3, 9, 9)), g.input("w", (5, 3, 3, 3))),
    "windows": lambda g: pixels(g, g.Conv(image(g, 17), g.weight(5, 17, 3, 3), pads=PADS)),
    "depthwise": lambda g: pixels(g, g.Conv(image(g, 5), g.weight(5, 1, 3, 3), group=5, pads=PADS)),
    "pool": lambda g: pixels(g, g.MaxPool(image(g, 5), kernel_shape=[3, 3], pads=PADS)),
    "softmax": lambda g: g.Softmax(g.input("x", (3, 7))),
    "layer norm": lambda g: g.LayerNormalization(g.input("x", (3, 7)), g.input("scale", (7,))),
    "attention": attention,
    "one row": one_row,
    "narrow row": lambda g: narrow_product(g, 1),
    "narrow rows": lambda g: narrow_product(g, 7),
    "rounded rows": lambda g: narrow_product(g, 7, 4),
    "integer stem": lambda g: integer_layer(g, g.input("x", (1, 3, 9, 9), "u1"), 3),
    "integer windows": lambda g: integer_layer(g, image(g, 17, "u1"), 17),
    "integer depthwise": lambda g: integer_layer(g, image(g, 5, "u1"), 5, group=5),
    "integer pool": lambda g: pixels(g, g.MaxPool(image(g, 5, "u1"), kernel_shape=[3, 3])),
    "integer rows in place": lambda g: integer_product(g, 12),
    "integer rows copied": lambda g: integer_product(g, 13),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_tensors_may_touch_unmapped_pages(runtime, name):
    graph = Builder()
    model = graph.model(y=GRAPHS[name](graph))
    feeds = random_feeds(model)
    expected = oracle(model, feeds)["y"]

    def check():
        for at_end in (False, True):
            y = fenced(np.zeros_like(expected), at_end)
            inputs = {name: fenced(array, at_end) for name, array in feeds.items()}
            network.bind(inputs, {"y": y}, copy=False).run()
            assert_close(y, expected)

    with runtime.load(model, backends=["cpu"]) as network:
        in_child(check)
