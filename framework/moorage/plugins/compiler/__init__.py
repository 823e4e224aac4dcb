"""The middle of a backend that generates code: fusion, layouts, loop nests and tasks."""

import importlib
from typing import TYPE_CHECKING

from moorage.plugins.compiler._compiler import Compiler

if TYPE_CHECKING:
    from moorage.graph.formula import Function
    from moorage.graph.meaning import Window
    from moorage.plugins.compiler._cache import CodeCache
    from moorage.plugins.compiler._claims import Anchor, Claim, Compiled, Launch, Packing
    from moorage.plugins.compiler._dtypes import formula_dtypes
    from moorage.plugins.compiler._generalising import generalise
    from moorage.plugins.compiler._loop_ends import Again, Repeat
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
    from moorage.plugins.compiler._node_tasks import NodeTask
    from moorage.plugins.compiler._panels import PanelLayout
    from moorage.plugins.compiler._status import Status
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
    "Again",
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
    "NodeTask",
    "Number",
    "Packing",
    "PanelLayout",
    "Parameter",
    "Pool",
    "Read",
    "Repeat",
    "Softmax",
    "Status",
    "Storage",
    "Task",
    "View",
    "Window",
    "anchors",
    "formula_dtypes",
    "generalise",
]

_MODULES = (
    "_status",
    "_loop_ends",
    "_cache",
    "_claims",
    "_nest",
    "_tasks",
    "_generalising",
    "_matching",
    "_node_tasks",
    "_dtypes",
)
"""Where the other names are, the lightest first."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every runtime imports `Compiler`, and one that only loads compiled files no more."""
        for module in _MODULES if name in __all__ else ():
            if name in (found := vars(importlib.import_module(f"{__name__}.{module}"))):
                return globals().setdefault(name, found[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
