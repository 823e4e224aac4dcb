"""A whole backend from one NumPy function for each operator."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from moorage.errors import UnsupportedError
from moorage.graph.values import Array, Node, Subgraph, Tensor
from moorage.memory import Span
from moorage.plugins._backend import Backend, Run
from moorage.plugins._program import Constant, Prepared, Program, Step


class NumPyBackend(Backend):
    """Runs each node as `operators[node.op](*inputs, out=output, **attributes)`, in host memory.

    The arrays are the framework's own memory, so a function writes its result into `out`, as a
    ufunc does; for several outputs, `out` is a tuple. An input that is left out is None. A node
    whose inputs or attributes do not fit the function's signature goes to another backend.

    A function that needs room to work in declares it with `scratch`. A temporary array is memory
    that no allocator sees: a backend that makes any must report `managed_memory=False`.
    """

    operators: Mapping[str, Callable[..., object]]
    """By the operator's name; outside ONNX's own domain, by `"domain.Name"`."""
    dtypes: Collection[str] = ("float32",)
    """The element types that a node's tensors may have. Constant shapes and axes are exempt."""

    def scratch(self, node: Node) -> int | None:
        """The bytes that a sized node's function gets as the uint8 array `scratch=`, if any."""
        return None

    def why_not(self, node: Node) -> str | None:
        if _key(node) not in self.operators:
            return f"it has no {_key(node)}"
        computed = [tensor for tensor in node.reads if not _is_parameter(tensor)]
        for tensor in (*computed, *node.writes):
            if tensor.dtype is None or tensor.dtype.name not in self.dtypes:
                return f"{tensor.name!r} is {tensor.dtype}, not {' or '.join(sorted(self.dtypes))}"
        return _signature_mismatch(self.operators[_key(node)], node)

    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        constants = tuple(
            Constant(name=t.name, source=t.name, shape=t.dims, dtype=np.dtype(t.dtype))
            for t in subgraph.constants
        )
        return Prepared(constants=constants, data=subgraph.nodes)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        steps = []
        buffers: dict[str, int] = {}
        for node in (node.with_tensors(tensors) for node in prepared.data):
            buffers |= _sizes(self.id, node)
            size = self.scratch(node)
            scratch = {} if size is None else {f"{node.name} (scratch)": size}
            buffers |= scratch
            steps.append(
                Step(
                    label=node.op,
                    nodes=(node.name,),
                    reads=tuple(tensor.name for tensor in node.reads),
                    writes=tuple(tensor.name for tensor in node.writes),
                    scratch=tuple(scratch),
                    data=node,
                )
            )
        for constant in prepared.constants:
            buffers.pop(constant.name, None)
        return Program(steps=tuple(steps), buffers=buffers)

    def bind(self, program: Program, memory: Mapping[str, Span]) -> Run:
        calls = [self._call(step, memory) for step in program.steps]

        def run() -> None:
            with np.errstate(all="ignore"):  # infinities and NaNs are results, as on any device
                for call in calls:
                    call()

        return run

    def _call(self, step: Step, memory: Mapping[str, Span]) -> Callable[[], object]:
        node: Node = step.data
        inputs = [_array(tensor, memory) for tensor in node.inputs]
        outputs = tuple(_array(tensor, memory) for tensor in node.outputs)
        named = {**node.attributes, "out": outputs if len(outputs) > 1 else outputs[0]}
        for name in step.scratch:
            named["scratch"] = memory[name].array((memory[name].size,), np.uint8)
        return partial(self.operators[_key(node)], *inputs, **named)


def _key(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _is_parameter(tensor: Tensor) -> bool:
    """A shape, or a list of axes."""
    return tensor.constant and tensor.dtype == np.int64 and len(tensor.dims) <= 1


def _signature_mismatch(function: Callable[..., object], node: Node) -> str | None:
    if isinstance(function, np.ufunc):
        if node.attributes or len(node.inputs) != function.nin:
            return f"its {node.op} takes {function.nin} inputs and no attributes"
        return None
    try:
        inspect.signature(function).bind_partial(*node.inputs, out=None, **node.attributes)
    except TypeError as error:
        return f"its {node.op} does not fit this node: {error}"
    return None


def _sizes(backend: str, node: Node) -> dict[str, int]:
    tensors = (*node.reads, *node.writes)
    if not all(tensor.sized for tensor in tensors):
        raise UnsupportedError(
            f"Backend {backend!r} cannot run {node}, whose shapes depend on the data."
        )
    return {tensor.name: tensor.nbytes for tensor in tensors}


def _array(tensor: Tensor | None, memory: Mapping[str, Span]) -> Array | None:
    return (
        None if tensor is None else memory[tensor.name].array(tensor.dims, np.dtype(tensor.dtype))
    )
