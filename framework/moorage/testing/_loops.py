"""Checks of a generator whose programs depend on their data: for loops, and for counts."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import onnx.parser

from moorage.testing._attribute_cases import scan
from moorage.testing._case import Case
from moorage.testing._model_builder import ModelBuilder
from moorage.testing._operators import sweep_streams
from moorage.testing._subject import Trial
from moorage.testing._verdict import NotChecked

_HEAD = '<ir_version: 8, opset_import: ["" : 17]>'
_NESTED = """
nested (float[3] x, int64 outer, int64 inner) => (float[3] y) <bool yes = {1}> {
    y = Loop (outer, yes, x) <body = rows (int64 i, bool c, float[3] a) => (bool d, float[3] b) {
        d = Identity (c)
        e = Loop (inner, yes, a) <body = row (int64 j, bool f, float[3] g) => (bool h, float[3] k) {
            h = Identity (f)
            step = Cast <to = 1> (j)
            k = Add (g, step)
        }>
        b = Sub (x, e)
    }>
}"""
_WHILE = """
doubling (float[1] x, int64 most, bool start) => (float[1] y) <float limit = {100}> {
    y = Loop (most, start, x) <body = turn (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
        b = Add (a, a)
        total = ReduceSum <keepdims = 0> (b)
        d = Less (total, limit)
    }>
}"""


def loops(trial: Trial) -> str:
    """A loop runs as often as it should: never, once, in another, or until a condition fails."""
    if not trial.capabilities.loops:
        raise NotChecked("Not claimed.")
    return sweep_streams(trial, _streams())


def counts(trial: Trial) -> str:
    """A result whose size is a count is right when that is some, none, all, and some again."""
    if not trial.capabilities.counts:
        raise NotChecked("Not claimed.")
    limits = (0.5, 9.0, -9.0, 0.0)
    return sweep_streams(trial, [list(map(make, limits)) for make in (_selected, _suppressed)])


@cache
def _selected(limit: float) -> Case:
    net = ModelBuilder()
    x, flags = net.input(67, 5), net.input(67)
    least = net.fed(np.array(limit, np.float32))
    rows = net.node("Compress", x, net.node("Greater", flags, least), axis=0)
    places = net.node("NonZero", net.node("Greater", x, least))
    return net.case("NonZero and Compress", [places, net.node("Neg", rows)])


@cache
def _suppressed(limit: float) -> Case:
    net, random = ModelBuilder(), np.random.default_rng(0)
    corners = random.uniform(0, 20, (2, 40, 2))
    boxes = np.concatenate([corners, corners + random.uniform(4, 12, corners.shape)], 2)
    given = (net.fed(boxes.astype(np.float32)), net.input(2, 3, 40), net.stored([11]))
    net.node(
        "NonMaxSuppression",
        *given,
        net.stored(np.array([0.3], "f")),
        net.fed(np.array([limit], "f")),
    )
    return net.case("NonMaxSuppression of several images and classes")


@cache
def _streams() -> list[Sequence[Case]]:
    layers = [_layer(length) for length in (5, 1, 12)]
    return [list(_nested()), list(_doubling()), [scan()], layers]


def _nested() -> Iterator[Case]:
    model, x = onnx.parser.parse_model(_HEAD + _NESTED), np.array([1, 2, 3], np.float32)
    for outer, inner in ((3, 4), (0, 2), (2, 0), (1, 1), (5, 3)):
        y = x
        for _ in range(outer):
            y = x - (y + sum(range(inner)))
        inputs = {"x": x, "outer": np.array(outer), "inner": np.array(inner)}
        yield Case("a Loop inside a Loop", model, inputs, (y,), "NumPy")


def _doubling() -> Iterator[Case]:
    model, x = onnx.parser.parse_model(_HEAD + _WHILE), np.array([3], np.float32)
    for most, start, turns in ((50, True, 6), (2, True, 2), (50, False, 0), (50, True, 6)):
        inputs = {"x": x, "most": np.array(most), "start": np.array(start)}
        yield Case("a Loop that ends on a condition", model, inputs, (x * 2**turns,), "NumPy")


def _layer(length: int) -> Case:
    net = ModelBuilder(sizes={"length": length}, symbolic=True)
    operands = (net.input("length", 2, 7), net.weight(2, 36, 7), net.weight(2, 36, 9))
    net.nodes("LSTM", operands, 3, {"hidden_size": 9, "direction": "bidirectional"})
    return net.case("a bidirectional LSTM", oracle="formulas")
