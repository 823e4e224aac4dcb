"""ONNX's standard interface for backends, `onnx.backend`, by which its test runner drives one."""

from __future__ import annotations

import functools
import unittest
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from moorage import Network, Runtime
from moorage.errors import InputError, UnsupportedError

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_runtime = functools.cache(Runtime)
_RUNNERS_OWN = frozenset({"atol", "rtol"})
"""The test runner passes its tolerances to `prepare`."""


class _DeclinedError(UnsupportedError, unittest.SkipTest):
    """What Moorage does not support, which the test runner counts as skipped."""


class _Prepared(base.BackendRep):
    """A loaded model, as `onnx.backend` expects one."""

    def __init__(self, network: Network, outputs: Sequence[str]) -> None:
        self.network, self._outputs = network, outputs
        self._results = base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array."""
        results = self.network.run(_by_name(list(self.network.inputs), inputs))
        return self._results(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """Moorage as an ONNX backend.

    Keyword arguments are those of `Runtime.load`. The device "CPU" is where the arrays are.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether some backend takes each node."""
        try:
            placed = _runtime().survey(model, backends=kwargs.get("backends"))
        except UnsupportedError:
            return False
        return cls.supports_device(device) and all(node.backend for node in placed)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise _DeclinedError(f"The device is 'CPU', not {device!r}. Choose with `backends=`.")
        arguments = {name: value for name, value in kwargs.items() if name not in _RUNNERS_OWN}
        try:
            network = _runtime().load(model, **arguments)
        except UnsupportedError as error:
            raise _DeclinedError(str(error)) from None
        listed = model.graph.output if isinstance(model, onnx.ModelProto) else None
        return _Prepared(network, [each.name for each in listed or network.outputs.values()])

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The node alone, in the opset `opset_version` or else in the newest."""
        given = _by_name([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(value) for name, value in given.items()}
        taken = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        made = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, taken, made)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"The model takes the {len(names)} inputs {names}, not {len(values)}.")
    return dict(zip(names, values, strict=True))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
