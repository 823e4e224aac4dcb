"""A network that is compiled as it is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from moorage.compilation.compiler import Compilation
from moorage.graph.values import Subgraph
from moorage.runtime.backends import Options
from moorage.runtime.memory import Weights
from moorage.runtime.open_backend import OpenBackend
from moorage.runtime.request import LoadRequest


class FromGraph(Compilation):
    """The `Origin` of an ordinary load."""

    def __init__(
        self,
        graph: Subgraph,
        request: LoadRequest,
        targets: Sequence[OpenBackend],
        options: Options,
    ) -> None:
        super().__init__(graph, request.signature, request.arrangement, targets, options)
        self._backends = {target.id: target for target in targets}

    def fill(self, weights: Mapping[str, Weights]) -> None:
        for name, each in weights.items():
            each.write(self._backends[name], self.constants[name])
        self.drop_weights()
