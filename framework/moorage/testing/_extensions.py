"""Checks of the parts of the contract that reach a backend only if it declares them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import ml_dtypes
import numpy as np
from onnx import TensorProto

from moorage.errors import InputError, RecompileWarning
from moorage.graph.values import Array
from moorage.plugins import Backend
from moorage.plugins.compiler import Compiler
from moorage.runtime.network import Network
from moorage.testing._case import Case, compare
from moorage.testing._language import indexing
from moorage.testing._memory import swapped
from moorage.testing._model_builder import ModelBuilder
from moorage.testing._networks import in_float16, networks
from moorage.testing._onnx_cases import is_onnx_1_23
from moorage.testing._rig import rig_of
from moorage.testing._subject import Trial
from moorage.testing._verdict import ConformanceError, NotChecked, during


def narrow_types(trial: Trial) -> str:
    """Quantised layers, and weights of 16 bits or fewer, are right and stay within their memory."""
    backend = trial.opened.backend
    declared = chain(
        trial.capabilities.native_dtypes,
        getattr(backend, "task_dtypes", ()),
        getattr(backend, "weight_dtypes", ()),
    )
    if set(declared) <= {"float32"}:
        raise NotChecked(
            "Not claimed: `native_dtypes`, `task_dtypes` and `weight_dtypes` have only float32."
        )

    def check(case: Case) -> None:
        rig = rig_of(trial, case)
        with rig.bound() as bound:
            rig.verify(bound)
        swapped(trial, lambda: trial.load(case), lambda net: case.verify(net.run(case.inputs)))

    return trial.sweep(list(trial.taken(_narrow_cases())), check)


@cache
def _narrow_cases() -> tuple[Case, ...]:
    points = (("uint8", 131), ("int8", -7))
    quantised = (make(*each) for make in (_quantised_network, _quantised_layers) for each in points)
    return (*quantised, _dynamic(), *_integer_products(), *_narrow_weights(), in_float16())


def _levels(dtype: str, *shape: int) -> Array:
    limits = ml_dtypes.iinfo(np.dtype(dtype))  # type: ignore[no-untyped-call]
    return (
        np.random.default_rng(sum(shape)).integers(limits.min, limits.max + 1, shape).astype(dtype)
    )


def _powers_of_two(largest: int, *shape: int) -> Array:
    exponents = largest - np.random.default_rng(0).integers(0, 3, shape)
    return np.exp2(exponents).astype(np.float32)


def _quantised_network(dtype: str, zero: int) -> Case:
    """Its scales are powers of two, so integers and floats give the very same levels."""
    net = ModelBuilder(opset=21)
    point = net.stored(np.array(zero, dtype))

    def rounded(x: str, scale: float) -> str:
        step = net.stored(scale)
        return net.node("DequantizeLinear", net.node("QuantizeLinear", x, step, point), step, point)

    def weights(axis: int, *shape: int) -> str:
        parts = (_levels("int8", *shape), _powers_of_two(-9, shape[axis]))
        return net.node("DequantizeLinear", *map(net.stored, parts), axis=axis)

    x = rounded(net.input(2, 5, 9, 7), 1 / 32)
    x = rounded(
        net.node("Relu", net.node("Conv", x, weights(0, 19, 5, 3, 3), pads=[1] * 4)), 1 / 64
    )
    side = net.node("Conv", x, weights(0, 19, 1, 3, 3), group=19, pads=[1] * 4)
    side = net.node("Conv", rounded(side, 1 / 64), weights(0, 19, 19, 1, 1))
    x = rounded(net.node("Add", rounded(side, 1 / 128), x), 1 / 64)
    x = rounded(net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2]), 1 / 64)
    product = net.node("MatMul", rounded(net.node("Flatten", x), 1 / 64), weights(1, 228, 11))
    return net.case(f"a network quantised to {dtype}", [x, rounded(product, 1 / 16)])


def _quantised_layers(dtype: str, zero: int) -> Case:
    """Each output is the levels that one kernel stores."""
    net = ModelBuilder(opset=21)
    point, none = net.stored(np.array(zero, dtype)), net.stored(np.array(0, np.int8))
    step, wide = net.stored(1 / 32), net.stored(1 / 4)
    # onnx 1.23 adds a result's zero point before it rounds, and an odd one would move the ties.
    result_point = net.stored(np.array(zero // 2 * 2 if is_onnx_1_23() else zero, dtype))

    def levels(*shape: int) -> str:
        return net.fed(_levels(dtype, *shape))

    def real(x: str) -> str:
        return net.node("DequantizeLinear", x, step, point)

    matrix, scale = net.stored(_levels("int8", 19, 21)), net.stored(1 / 128)
    operands = (levels(3, 5, 19), step, point, matrix, scale, none, wide, result_point)
    outputs = [net.node("QLinearMatMul", *operands)]
    filters, scales = net.stored(_levels("int8", 6, 2, 3, 2)), net.stored(_powers_of_two(-7, 6))
    zeros, bias = (
        net.stored(np.arange(6, dtype=np.int8)),
        net.stored(np.arange(-3, 3, dtype=np.int32) * 999),
    )
    operands = (levels(2, 4, 7, 6), step, point, filters, scales, zeros, wide, result_point)
    outputs.append(net.node("QLinearConv", *operands, bias, group=2, strides=[2, 1], pads=[1] * 4))
    product = net.node("MatMul", real(levels(5, 19)), net.node("DequantizeLinear", matrix, scale))
    product = real(net.node("QuantizeLinear", net.node("Relu", product), step, point))
    total = net.node("Add", product, real(levels(5, 21)))
    pooled = net.node("AveragePool", real(levels(2, 5, 6, 4)), kernel_shape=[2, 2])
    outputs += (net.node("QuantizeLinear", x, wide, point) for x in (total, pooled))
    return net.case(f"layers that store {dtype}", outputs)


def _dynamic() -> Case:
    net = ModelBuilder(opset=21)
    x, scale, zero = net.nodes("DynamicQuantizeLinear", [net.input(3, 5, 19)], 3, {})
    sums = net.node("MatMulInteger", x, net.stored(_levels("int8", 19, 21)), zero)
    scales = net.node("Mul", scale, net.stored(_powers_of_two(-7, 21)))
    net.node("Mul", net.node("Cast", sums, to=TensorProto.FLOAT), scales)
    return net.case("a product that is quantised as it runs")


def _integer_products() -> Iterator[Case]:
    """The first row and column are extreme, so that a 16-bit sum of two products would overflow."""
    for dtype, zero in (("uint8", 3), ("int8", -5)):
        net, left, right = ModelBuilder(opset=21), _levels(dtype, 7, 67), _levels("int8", 67, 21)
        left[0], right[:, 0] = np.iinfo(dtype).max, -128
        net.node("MatMulInteger", *net.operands(left, right, np.array(zero, dtype)))
        yield net.case(f"MatMulInteger of {dtype} at its extremes")


def _narrow_weights() -> Iterator[Case]:
    """A table of 37 rows is both looked up and multiplied by, as tied embeddings are."""
    rows, depth = 37, 96
    table = np.random.default_rng(0).normal(0, 0.1, (rows, depth))
    blocks = {"axis": 1, "block_size": 32}
    forms: dict[str, tuple[str, list[Array], dict[str, Any]]] = {
        "float16": ("Cast", [table.astype(np.float16)], {"to": TensorProto.FLOAT}),
        "bfloat16": ("Cast", [table.astype(ml_dtypes.bfloat16)], {"to": TensorProto.FLOAT}),
        "int8": (
            "DequantizeLinear",
            [_levels("int8", rows, depth), _powers_of_two(-8, rows) * np.float32(1.1)],
            {"axis": 0},
        ),
        "int4 blocks": (
            "DequantizeLinear",
            [_levels("int4", rows, depth), _powers_of_two(-4, rows, 3)],
            blocks,
        ),
        "uint4 blocks with zero points": (
            "DequantizeLinear",
            [_levels("uint4", rows, depth), _powers_of_two(-4, rows, 3), _levels("uint4", rows, 3)],
            blocks,
        ),
    }
    for name, (op, parts, attributes) in forms.items():
        net = ModelBuilder(opset=21)
        weights = net.node(op, *map(net.stored, parts), **attributes)
        found = net.node("Gather", weights, net.fed(np.array([36, 0, 17, -2, 5])))
        products = [net.node("Gemm", x, weights, transB=1) for x in (found, net.input(1, depth))]
        yield net.case(f"weights stored as {name}", [found, *products])


def storable(trial: Trial) -> str:
    """A compiled file runs in another runtime, once the one that wrote it has gone."""
    if not trial.capabilities.storable:
        raise NotChecked("Not claimed.")
    holds_code = type(trial.opened.backend).store is not Backend.store
    opened = dict(zip(networks(symbolic=True), networks(3, symbolic=True), strict=True))
    others = (*list(opened)[:2], *indexing()[:1], *_narrow_cases()[::6])
    cases = {case.name: case for case in (trial.probe(), *trial.taken(others))}

    def check(case: Case) -> None:
        dims: Any = {"n": (2, 3), "h": 11, "w": 9} if case in opened else None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "case.moorage")
            with trial.subject.started(trial.journal) as writer, during("In `compile`"):
                writer.runtime.compile(case.model, path, backends=[trial.id], dims=dims)
            with (
                during("From its file"),
                catch_warnings(action="ignore", category=RecompileWarning),
                trial.runtime.load_compiled(path, strict=holds_code) as network,
            ):
                for turn in (case, opened.get(case, case)):
                    turn.verify(network.run(turn.inputs))
                if case in indexing() and isinstance(trial.opened.backend, Compiler):
                    _expect_refused(network, case)

    return trial.sweep(list(cases.values()), check)


def _expect_refused(network: Network, case: Case) -> None:
    data, places = case.inputs
    with suppress(InputError):
        network.run({data: case.inputs[data], places: np.full_like(case.inputs[places], 5)})
        raise ConformanceError("an index that is out of range raised no error.")


def caches_in_place(trial: Trial) -> str:
    """A state's cache is right as it grows, and after it is cut back."""
    if not trial.capabilities.caches_in_place:
        raise NotChecked("Not claimed.")

    def check(first: Case) -> None:
        present = first.model.graph.output[1].name
        with trial.load(first, state={present: "x1"}) as network, network.state(16) as state:
            past = np.zeros((1, 2, 0, 6), np.float32)
            for turn, (kept, new) in enumerate(((0, 3), (3, 1), (4, 1), (2, 5), (7, 1))):
                case = _decoder(kept, new).shuffled(turn)
                case = replace(case, inputs={**case.inputs, "x1": past[:, :, :kept]})
                with during(f"With {new} new tokens after {kept}"):
                    state.truncate(kept)
                    past = case.expected[present]
                    case.verify({**state.run({"x0": case.inputs["x0"]}), present: past})
                    compare("the cache", np.asarray(state.read("x1")), past, "onnx.reference")

    return trial.sweep(list(trial.taken([_decoder(3, 1)])), check)


def _decoder(old: int, new: int) -> Case:
    net = ModelBuilder(sizes={"old": old, "new": new}, symbolic=True)
    x, past = net.input(1, 2, "new", 6), net.input(1, 2, "old", 6)
    present = net.node("Concat", past, net.node("MatMul", x, net.weight(6, 6)), axis=2)
    scores = net.node("MatMul", x, net.node("Transpose", present, perm=[0, 1, 3, 2]))
    mixed = net.node("MatMul", net.node("Softmax", scores), present)
    return net.case("attention over a cache", [mixed, present])
