"""The middle of a backend that generates code: fusion, layouts, loop nests and tasks."""

from moorage.graph.formula import Function
from moorage.graph.meaning import Window
from moorage.plugins.compiler._cache import CodeCache
from moorage.plugins.compiler._claims import Anchor, Claim, Compiled, Launch, Packing, Status
from moorage.plugins.compiler._compiler import Compiler
from moorage.plugins.compiler._generalising import generalise
from moorage.plugins.compiler._matching import anchors
from moorage.plugins.compiler._nest import (
    Address,
    Apply,
    Argument,
    Counter,
    Fold,
    Given,
    Guard,
    Instruction,
    Nest,
    Number,
    Parameter,
    Read,
)
from moorage.plugins.compiler._panels import PanelLayout
from moorage.plugins.compiler._storage import Storage
from moorage.plugins.compiler._tasks import (
    Attention,
    Convolution,
    Epilogue,
    LayerNorm,
    MatMul,
    Pool,
    Softmax,
    Task,
    View,
)

__all__ = [
    "Address",
    "Anchor",
    "Apply",
    "Argument",
    "Attention",
    "Claim",
    "CodeCache",
    "Compiled",
    "Compiler",
    "Convolution",
    "Counter",
    "Epilogue",
    "Fold",
    "Function",
    "Given",
    "Guard",
    "Instruction",
    "Launch",
    "LayerNorm",
    "MatMul",
    "Nest",
    "Number",
    "Packing",
    "PanelLayout",
    "Parameter",
    "Pool",
    "Read",
    "Softmax",
    "Status",
    "Storage",
    "Task",
    "View",
    "Window",
    "anchors",
    "generalise",
]
