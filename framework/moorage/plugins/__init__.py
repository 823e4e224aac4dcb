"""Everything that a backend's author needs."""

from moorage._files import atomic_write
from moorage._progress import progress
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins._backend import Backend, Rejected, Run
from moorage.plugins._capabilities import Capabilities
from moorage.plugins._options import Option
from moorage.plugins._program import Constant, Copy, Prepared, Program, Step

__all__ = [
    "Backend",
    "Capabilities",
    "Constant",
    "Copy",
    "Node",
    "Option",
    "Prepared",
    "Program",
    "Rejected",
    "Run",
    "Step",
    "Subgraph",
    "Tensor",
    "atomic_write",
    "progress",
]
