"""Pointwise nodes as one expression, and that expression as an epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from moorage.graph.formula import Expr, Load
from moorage.graph.meaning import pointwise
from moorage.graph.operators.quantisation import quantised
from moorage.graph.operators.terms import FLOAT32, INT32, DType, Term, const
from moorage.graph.values import Dim, Node, Tensor
from moorage.plugins.compiler._data_flow import scalar
from moorage.plugins.compiler._flatten import Assembler
from moorage.plugins.compiler._nest import Apply, Given, Instruction
from moorage.plugins.compiler._quantisers import Quantiser, dequantised, requantised
from moorage.plugins.compiler._tasks import Epilogue, Extra

RESULT = Load("result", (), FLOAT32)
"""In a chain that follows a tuned kernel, what that kernel computed."""
SUMS = Load(RESULT.tensor, (), INT32)
"""The same, where the kernel multiplies integers."""


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    return cast("np.dtype[Any]", tensor.dtype)


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor that is broadcast to a chain's shape, once `trailing` axes are put after its own."""

    tensor: Tensor
    trailing: int = 0

    @property
    def key(self) -> str:
        return f"{self.trailing}:{self.tensor.name}"

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        return None if self.tensor.shape is None else self.tensor.shape + (1,) * self.trailing


@dataclass(frozen=True, slots=True, eq=False)
class Chain:
    """An expression whose loads have no index. Each names `RESULT`, or an operand by its key."""

    value: Expr = RESULT
    operands: tuple[Operand, ...] = ()


class ChainBuilder:
    """A chain in the making."""

    def __init__(self, operands: Sequence[Operand] = ()) -> None:
        self._operands = {operand.key: operand for operand in operands}
        self._values: dict[str, Expr] = {}

    def read(self, tensor: Tensor, trailing: int = 0) -> Term:
        if tensor.name in self._values:
            return Term(self._values[tensor.name])
        if (value := scalar(tensor)) is not None:
            return const(value, dtype_of(tensor))
        operand = Operand(tensor, trailing)
        self._operands.setdefault(operand.key, operand)
        return Term(Load(operand.key, (), dtype_of(tensor)))

    def define(self, tensor: Tensor, value: Expr) -> None:
        self._values[tensor.name] = value

    def chain(self, value: Term) -> Chain:
        return Chain(value.expr, tuple(self._operands.values()))


def is_chainable(node: Node) -> bool:
    """Whether a chain can hold this node."""
    return bool(pointwise(node) or Quantiser.of(node))


def chained(
    nodes: Sequence[Node], after: tuple[Tensor, Chain] | None = None, *, integers: bool = False
) -> Chain:
    """The value of the last of these pointwise nodes.

    `after` gives an input's own chain, and `integers` says that its kernel read 8-bit levels.
    """
    links = ChainBuilder(after[1].operands if after else ())
    if after:
        links.define(after[0], after[1].value)
    for node in nodes:
        if combine := pointwise(node):
            value = combine([links.read(t).expr if t else None for t in node.inputs])
        else:
            value = _converted(node, links, integers=integers).expr
        links.define(next(node.writes), value)
    return links.chain(Term(value))


def _converted(quantiser: Node, links: ChainBuilder, *, integers: bool) -> Term:
    source, scale, *given = map(links.read, quantiser.reads)
    zero, dtype = given[0] if given else const(0, INT32), dtype_of(next(quantiser.writes))
    if quantiser.op == "DequantizeLinear":
        return dequantised(source, scale, zero)
    if integers:
        return requantised(source, scale, zero, dtype)
    return quantised(source / scale, zero, dtype)


def narrower(small: Sequence[Dim] | None, large: Sequence[Dim] | None) -> bool:
    """Whether the first shape is likely to be stretched when it is broadcast to the second."""
    if small is None or large is None:
        return False
    padded = (1,) * (len(large) - len(small)) + tuple(small)
    return any(own == 1 and other != 1 for own, other in zip(padded, large, strict=False))


def extra(operand: Operand, shape: Sequence[Dim], channel: int) -> Extra | None:
    """How an epilogue would read an operand, for an output of this shape."""
    if operand.shape is None or len(operand.shape) > len(shape):
        return None
    padded = (1,) * (len(shape) - len(operand.shape)) + operand.shape
    varying = [axis for axis, dim in enumerate(padded) if dim != 1]
    if not varying:
        return "scalar"
    if varying == [channel % len(shape)]:
        return "channel"
    return None if narrower(padded, shape) else "full"


def epilogue(
    chain: Chain, extras: Sequence[Extra | None], dtypes: Collection[str] = ()
) -> Epilogue | None:
    """None if the chain is more than an epilogue may be, with these types beside float32."""
    kinds = tuple(filter(None, extras))
    assembler = _EpilogueAssembler(chain)
    result = assembler.value(chain.value)
    inner = {value.dtype.name for value in assembler.body} - {"bool"}
    ends = {result.dtype.name, *(str(operand.tensor.dtype) for operand in chain.operands)}
    if len(kinds) < len(extras) or not inner | ends <= {"float32", *dtypes}:
        return None
    return Epilogue(extras=kinds, body=tuple(assembler.body), result=result.id)


class _EpilogueAssembler(Assembler):
    """Turns a chain into the instructions of an epilogue."""

    def __init__(self, chain: Chain) -> None:
        super().__init__()
        self._positions = {operand.key: place for place, operand in enumerate(chain.operands)}

    def leaf(self, expr: Expr) -> Instruction:
        key = cast("Load", expr).tensor
        return self.shared(key, Given, expr.dtype, (), operand=self._positions.get(key))


def retyped(epilogue: Epilogue, extras: Sequence[DType], output: DType) -> Epilogue:
    """The same, with casts where an extra or the output is stored in another type."""
    body: list[Instruction] = []
    ids, result = itertools.count(len(epilogue.body)), epilogue.result
    for line in epilogue.body:
        operand = line.operand if isinstance(line, Given) else None
        if operand is None or extras[operand] == line.dtype:
            body.append(line)
        else:
            given = Given(id=next(ids), dtype=extras[operand], operand=operand)
            body += given, Apply(id=line.id, dtype=line.dtype, function="cast", args=(given.id,))
    if output != epilogue.dtype:
        body.append(Apply(id=next(ids), dtype=output, function="cast", args=(result,)))
        result = body[-1].id
    same = len(body) == len(epilogue.body)
    return epilogue if same else Epilogue(extras=epilogue.extras, body=tuple(body), result=result)


def identity_epilogue(raw: Load) -> Epilogue:
    """The epilogue that stores what its kernel computed."""
    return Epilogue(extras=(), body=(Given(id=0, dtype=raw.dtype, operand=None),), result=0)
