"""`SessionOptions` and `RunOptions`. What has no meaning in Moorage is only kept, to be read."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass, field
from typing import NoReturn

from moorage.ort import _errors


class GraphOptimizationLevel(enum.IntEnum):
    """How far onnxruntime would rewrite a graph. Moorage always does all that it can."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Whether onnxruntime would run nodes side by side. It has no effect here."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """How onnxruntime would order nodes. It has no effect here."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """How to load a model. The thread count and the overrides of sizes take effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise _errors.NotImplemented(
            f"moorage.ort does not support libraries of custom operators, such as {path!r}. "
            "A plugin can define those operators."
        )

    def add_initializer(self, name: str, value: object) -> NoReturn:
        raise _errors.NotImplemented(_WEIGHTS_FROM_OUTSIDE)

    def add_external_initializers(self, names: object, values: object) -> NoReturn:
        raise _errors.NotImplemented(_WEIGHTS_FROM_OUTSIDE)


_WEIGHTS_FROM_OUTSIDE = (
    "moorage.ort does not support weights that are given in the options. "
    "Save them in the model, or feed them as overridable initializers."
)


@dataclass(slots=True, eq=False)
class RunOptions:
    """How to run once. `terminate` refuses the runs that have not yet begun."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self, key)


def _entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._entries:
        kind = type(options).__name__
        raise _errors.RuntimeException(f"{kind} does not have configuration with key: {key}")
    return options._entries[key]
