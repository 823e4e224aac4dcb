"""A training step for one batch shape, loaded as a network and bound to the variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from moorage.errors import InputError, UnsupportedError
from moorage.graph.values import Array
from moorage.memory._transfers import Value
from moorage.runtime.network import Network
from moorage.runtime.ports import Port, Ports
from moorage.runtime.profile import Profiler
from moorage.runtime.tasks import RunState
from moorage.training._derive import TrainingStep
from moorage.training._variables import Variables


class Runner:
    def __init__(self, network: Network, step: TrainingStep, variables: Variables) -> None:
        self.network, self._variables = network, variables
        self.output, self.targets = step.output, step.targets
        self._rates, self._loss, self._places = step.rates.name, step.loss.name, step.variables
        self._bounds = list(_index_bounds(step))
        self._ports, self._bound_to = Ports({}), -1
        for name, (weight, _) in step.variables.items():
            for backend in network._executor.compiled.users[name]:
                if backend != variables.backend.id:
                    raise UnsupportedError(
                        f"Weight {weight!r} lives on {variables.backend.id!r}, but one of its "
                        f"nodes can only run on {backend!r}. Put that backend first."
                    )

    def run(
        self,
        inputs: Mapping[str, Array],
        targets: Array,
        rates: tuple[float, ...],
        profiler: Profiler | None = None,
    ) -> float:
        for name, node, length in self._bounds:
            if ((inputs[name] < -length) | (inputs[name] >= length)).any():
                raise InputError(f"Input {name!r} has an index that is out of range for {node}.")
        values: dict[str, Value] = {
            **inputs,
            self.targets.name: targets.astype(self.targets.dtype, copy=False),
            self._rates: np.array(rates, np.float32),
        }
        with self._variables.held():
            state = RunState(self.network.inputs, values)
            self.network._executor.run(state, self._current_ports(), profiler)
        return float(cast("Array", values[self._loss]))

    def _current_ports(self) -> Ports:
        variables = self._variables
        if self._bound_to != variables.moves:
            tensors, ports = {**self.network.inputs, **self.network.outputs}, {}
            for name, place in self._places.items():
                span = variables.span(*place)
                ports[name] = Port(tensors[name], span, {variables.backend.id: span.region})
            self._ports, self._bound_to = Ports(ports), variables.moves
        return self._ports


def _index_bounds(step: TrainingStep) -> Iterator[tuple[str, str, int]]:
    """Inputs that are indices. A run would report a bad one only after the weights had moved."""
    fed = {tensor.name for tensor in step.graph.inputs}
    for node in step.graph.nodes:
        if (node.domain, node.op) == ("", "Gather"):
            table, indices = node.reads
            if indices.name in fed:
                yield indices.name, str(node), table.dims[node.attributes.get("axis", 0)]
