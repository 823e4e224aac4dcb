"""The training step as a template, which the runtime has written out for each batch shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moorage.compilation.compiled import Arrangement, StateTensor
from moorage.compilation.templates import InputShapes, Instance, Template
from moorage.errors import InputError, ModelError
from moorage.graph.values import Array, Subgraph, Tensor
from moorage.memory._tensors import as_array
from moorage.training._derive import LAYER_SCOPE, derive
from moorage.training._losses import Loss
from moorage.training._model import TrainedModel
from moorage.training._optimisers import Optimiser
from moorage.training._variables import TRAINABLE


@dataclass(frozen=True)
class StepInterface:
    """What the step for one batch shape takes besides the model's inputs, and what it gives."""

    loss: Loss
    output: Tensor
    """The model's."""
    targets: Tensor
    rates: str
    result: str
    bounds: tuple[tuple[str, str, int], ...]
    """Each input that holds indices, with the node that reads it and the length that they index."""

    def feeds(
        self, inputs: Mapping[str, Array], targets: Any, rates: Sequence[float]
    ) -> dict[str, Array]:
        """All is checked here, as a run would report a bad index only after the weights moved."""
        given = as_array(targets, "The batch's targets", None)
        if given.shape != self.targets.dims:
            raise InputError(
                f"The targets have the shape {list(given.shape)}, but for these inputs "
                f"the loss takes {list(self.targets.dims)}."
            )
        self.loss.check(given, self.output)
        for name, node, length in self.bounds:
            if ((inputs[name] < -length) | (inputs[name] >= length)).any():
                raise InputError(f"Input {name!r} has an index that is out of range for {node}.")
        return {
            **inputs,
            self.targets.name: given.astype(self.targets.dtype, copy=False),
            self.rates: np.array(rates, np.float32),
        }


def template(
    model: TrainedModel,
    loss: Loss,
    optimiser: Optimiser,
    regions: Mapping[str, Sequence[StateTensor]],
) -> Template[StepInterface]:
    state = tuple(tensor for region in regions.values() for tensor in region)

    def instance(shapes: InputShapes) -> Instance[StepInterface]:
        try:
            forward = model.sized(shapes)
        except ModelError as error:
            raise InputError(f"These inputs do not fit the model. {error}") from None
        made = derive(forward, model.weights, list(regions.values()), loss, optimiser)
        bounds = tuple(_index_bounds(made.graph))
        step = StepInterface(
            loss, made.output, made.targets, made.rates.name, made.loss.name, bounds
        )
        arrangement = Arrangement(state=state, pools=made.pools, scratch_pool=LAYER_SCOPE)
        return Instance(made.graph, arrangement, step)

    return Template(model.name, instance, TRAINABLE, regions, [w.name for w in model.weights])


def _index_bounds(graph: Subgraph) -> Iterator[tuple[str, str, int]]:
    fed = {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        if (node.domain, node.op) == ("", "Gather"):
            table, indices = node.reads
            if indices.name in fed:
                yield indices.name, str(node), table.dims[node.attributes.get("axis", 0)]
