"""Keeps weights and results of known size in planned memory, and leaves the rest to NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from moorage.errors import BackendError
from moorage.memory import Span
from moorage.plugins import (
    Backend,
    Capabilities,
    Constant,
    Node,
    Option,
    Prepared,
    Program,
    Run,
    Step,
    Subgraph,
    Tensor,
)

if TYPE_CHECKING:  # every runtime has this backend, and few use its operators
    from moorage_cpu._reference.execution import Values

_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)


class _RunData(NamedTuple):
    """What a run needs to know besides its steps."""

    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    strings: Mapping[str, Any]
    """Constants that are Python objects, which no allocator can hold."""
    max_turns: int


class ReferenceBackend(Backend):
    """The last resort. Its scratch is NumPy's, which no allocator sees."""

    id = "reference"
    options = MappingProxyType(
        {
            "max_turns": Option(
                type=int,
                default=1_000_000,
                minimum=1,
                per_load=True,
                help="The most turns that a Loop may take before its run fails.",
            )
        }
    )

    def capabilities(self) -> Capabilities:
        return Capabilities(
            dtypes=_DTYPES,
            async_execution=True,
            non_const_weights=True,
            managed_memory=False,
            priority=-100,
            fallback=True,
        )

    def why_not(self, node: Node) -> str | None:
        from moorage_cpu._reference.operators import why_not

        return why_not(node)

    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        constants = tuple(
            Constant(name=t.name, source=t.name, shape=t.dims, dtype=t.dtype)
            for t in subgraph.constants
            if t.dtype is not None
        )
        strings = {t.name: t.value() for t in subgraph.constants if t.dtype is None}
        data = _RunData(subgraph.nodes, subgraph.outputs, strings, options["max_turns"])
        return Prepared(constants=constants, data=data)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        data: _RunData = prepared.data
        nodes = [node.with_tensors(tensors) for node in data.nodes]
        stored = {constant.name for constant in prepared.constants}
        touched = (tensor for node in nodes for tensor in (*node.reads, *node.writes))
        return Program(
            steps=tuple(map(_step, nodes)),
            buffers={t.name: t.nbytes for t in touched if t.sized and t.name not in stored},
            reads_back=True,
            data=data._replace(outputs=tuple(tensors[t.name] for t in data.outputs)),
        )

    def bind(self, program: Program, memory: Mapping[str, Span]) -> Run:
        data: _RunData = program.data
        steps = [_BoundStep(step.data, memory, data.max_turns) for step in program.steps]
        unsized = [tensor.name for tensor in data.outputs if not tensor.sized]

        def run() -> Mapping[str, Any] | None:
            values = dict(data.strings)
            with np.errstate(all="ignore"):
                for step in steps:
                    step.run(values)
            return {name: values[name] for name in unsized} or None

        return run


def _step(node: Node) -> Step:
    return Step(
        label=node.op,
        nodes=(node.name,),
        reads=tuple(tensor.name for tensor in node.reads if tensor.sized),
        writes=tuple(tensor.name for tensor in node.writes if tensor.sized),
        data=node,
    )


class _BoundStep:
    """One node with its memory."""

    def __init__(self, node: Node, memory: Mapping[str, Span], max_turns: int) -> None:
        from moorage_cpu._reference.execution import executable

        self._node = node
        self._execute = executable(node, max_turns)
        self._reads = _arrays(node.reads, memory)
        self._writes = _arrays(node.writes, memory)
        for array in self._reads.values():
            array.flags.writeable = False

    def run(self, values: Values) -> None:
        values.update(self._reads)
        self._execute(values)
        for tensor in self._node.writes:
            if tensor.sized:
                self._store(tensor, values.pop(tensor.name))
            else:
                values[tensor.name] = _detached(values[tensor.name])

    def _store(self, tensor: Tensor, result: Any) -> None:
        if result.shape != tensor.dims:
            raise BackendError(
                f"{self._node} gave {tensor.name!r} the shape {result.shape} on backend "
                f"'reference', where its inputs call for {tensor.dims}."
            )
        self._writes[tensor.name][...] = result


def _arrays(tensors: Iterable[Tensor], memory: Mapping[str, Span]) -> Values:
    return {t.name: memory[t.name].array(t.dims, np.dtype(t.dtype)) for t in tensors if t.sized}


def _detached(value: Any) -> Any:
    """A result may be a view of planned memory, which a later step reuses."""
    if isinstance(value, list):
        return [_detached(item) for item in value]
    if isinstance(value, np.ndarray) and not value.flags.owndata:
        return value.copy()
    return value
