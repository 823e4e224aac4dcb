"""Everything that a plugin's author needs."""

from typing import TYPE_CHECKING

from moorage._files import atomic_write
from moorage._lazy import import_on_use
from moorage._progress import count_compiled, progress
from moorage.formats.foreign import ModelFile, ModelFormat
from moorage.graph.definitions import Case, Operator
from moorage.graph.values import Node, Subgraph, Tensor
from moorage.plugins._backend import Backend, Machine, Rejected, Run
from moorage.plugins._capabilities import Capabilities
from moorage.plugins._hooks import API_VERSION, NetworkInfo
from moorage.plugins._options import Option
from moorage.plugins._program import Constant, Copy, Prepared, Program, Step

if TYPE_CHECKING:
    from moorage.formats.expansion import Expansion
    from moorage.graph.custom import Formulas
    from moorage.graph.meaning import evaluate, undefined
    from moorage.plugins._numpy_backend import NumPyBackend

__all__ = [
    "API_VERSION",
    "Backend",
    "Capabilities",
    "Case",
    "Constant",
    "Copy",
    "Expansion",
    "Formulas",
    "Machine",
    "ModelFile",
    "ModelFormat",
    "NetworkInfo",
    "Node",
    "NumPyBackend",
    "Operator",
    "Option",
    "Prepared",
    "Program",
    "Rejected",
    "Run",
    "Step",
    "Subgraph",
    "Tensor",
    "atomic_write",
    "count_compiled",
    "evaluate",
    "progress",
    "undefined",
]

# Every runtime imports this package, and few need the meaning of every operator.
_MODULES = {
    "Expansion": "moorage.formats.expansion",
    "Formulas": "moorage.graph.custom",
    "NumPyBackend": "moorage.plugins._numpy_backend",
    "evaluate": "moorage.graph.meaning",
    "undefined": "moorage.graph.meaning",
}
import_on_use(globals(), _MODULES)
