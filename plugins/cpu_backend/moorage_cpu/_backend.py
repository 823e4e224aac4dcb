"""The backend "cpu": vector code, generated for the machine that it runs on.

The kernels' generators are imported where they are used: a compiled file needs none of them.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, cast

from moorage import plugins
from moorage.errors import InputError, UnsupportedError
from moorage.memory import MemorySource, Span
from moorage.plugins import Capabilities, Option, Prepared, Program, Subgraph, Tensor
from moorage.plugins.compiler import Compiler
from moorage_cpu._cores import usable_cores
from moorage_cpu._executable import Executable
from moorage_cpu._jit import targets
from moorage_cpu._jit.library import KernelLibrary
from moorage_cpu._jit.linker import check_executable
from moorage_cpu._jit.threads import ThreadPool

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from moorage.plugins.compiler import Anchor, Claim, Launch, NodeTask, Task
    from moorage_cpu._kernels.panels import Panels
    from moorage_cpu._kernels.winograd import Filters
    from moorage_cpu._kernels.work import Processor

_MAX_THREADS = 1024
_USUAL_THREADS = (4, 16)
"""Unless it is told how many threads there will be, `compile` makes builds for these as well."""
_SOURCES = frozenset({MemorySource.HOST, MemorySource.DMA_BUF})
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = frozenset({"bool", "float16", "float32", "float64", *_INTEGERS})

_OPTIONS = {
    "threads": Option(
        type=int,
        default=None,
        minimum=1,
        per_build=True,
        help="Threads for a run, the caller's included. By default, one for each usable core.",
    ),
    "winograd": Option(
        type=bool,
        default=True,
        per_load=True,
        help="Whether weights may grow by a fifth, to make 3×3 convolutions faster.",
    ),
    "max_turns": Option(
        type=int,
        default=1_000_000,
        minimum=1,
        per_load=True,
        help="The most turns that a Loop may take before its run fails.",
    ),
    "target": Option(
        type=str,
        default=None,
        choices=("auto", *(target.name for target in targets.TARGETS)),
        per_build=True,
        help="The instruction set. By default $MOORAGE_CPU_TARGET, or the best one here.",
    ),
    "cache_dir": Option(
        type=str,
        default=None,
        help="Where compiled kernels are kept; '' keeps none. By default, under the user's cache.",
    ),
}


class CpuBackend(Compiler):
    """Runs networks on the host's cores, in kernels that LLVM compiles."""

    id = "cpu"
    node_kernels = frozenset({"NonZero", "RoiAlign", "Suppress", "TopK"})
    options = MappingProxyType(_OPTIONS)
    task_dtypes = frozenset({"float32", "int8", "uint8", "int32"})
    weight_dtypes = frozenset({"float32", "float16", "bfloat16", "int8", "int4"})
    task_features = frozenset({"rms", "shared_heads", "half_cache", "zero_for_nan"})

    def __init__(self) -> None:
        super().__init__()
        self._thread_pool: ThreadPool | None = None

    def open(self, options: Mapping[str, Any]) -> None:
        self._target, self._threads = _best_target(options), _threads(options)
        self._folder = options["cache_dir"]
        self._library = KernelLibrary(self._target, self._folder)
        check_executable()
        self._thread_pool = ThreadPool(self._threads)

    @property
    def _processor(self) -> Processor:
        from moorage_cpu._kernels.work import Processor

        return Processor(self._target, self._threads)

    def close(self) -> None:
        if self._thread_pool:
            self._thread_pool.close()

    def after_fork(self) -> None:
        if self._thread_pool:
            self._library.after_fork()
            self._thread_pool.after_fork()

    def capabilities(self) -> Capabilities:
        return Capabilities(
            sources=_SOURCES,
            shared_sources=_SOURCES,
            dtypes=_DTYPES,
            native_dtypes=(self.task_dtypes | self.weight_dtypes) - {"int32"},
            async_execution=True,
            non_const_weights=True,
            symbolic_sizes=True,
            caches_in_place=True,
            storable=True,
            loops=True,
            counts=True,
            priority=50,
            extras={"target": self._target.name, "threads": self._threads},
        )

    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        from moorage_cpu import _winograd_layers

        transforms = (
            _winograd_layers.choose(subgraph, self.weight_dtypes) if options["winograd"] else {}
        )
        return super().prepare(subgraph, {**options, "transforms": transforms})

    def claim(self, anchor: Anchor, options: Mapping[str, Any]) -> Claim:
        from moorage_cpu import _claims

        return _claims.claim(anchor, self._processor.target, options["transforms"])

    def pack_weights(self, note: Hashable, weights: NDArray[Any]) -> NDArray[Any]:
        return cast("Panels | Filters", note).pack(weights)

    def launches(self, task: Task, options: Mapping[str, Any]) -> Sequence[Launch]:
        from moorage_cpu import _claims

        return _claims.launches(task, self._processor)

    def node_launches(self, task: NodeTask) -> Sequence[Launch] | None:
        from moorage_cpu import _claims

        return _claims.NODE_KERNELS[task.op](task, self._processor)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        from moorage_cpu._jobs import with_jobs

        return with_jobs(super().specialise(prepared, tensors), self._processor)

    def bind(self, program: Program, memory: Mapping[str, Span]) -> Executable:
        return self.bind_symbolic(program, memory)(())

    def bind_symbolic(
        self, program: Program, memory: Mapping[str, Span]
    ) -> Callable[[Sequence[int]], Executable]:
        return Executable(
            program, memory, self._library, cast("ThreadPool", self._thread_pool)
        ).resized

    def profile(self, program: Program, memory: Mapping[str, Span]) -> Sequence[float]:
        return self.bind(program, memory).profile()

    def machines(self, options: Mapping[str, Any]) -> Sequence[plugins.Machine]:
        own = options["target"] in (None, "auto")
        target = _best_target(options).name if own else options["target"]
        counts = {_threads(options), *(() if options["threads"] else _USUAL_THREADS)}
        return [{"target": target, "threads": threads} for threads in sorted(counts)]

    def compiler(self, machine: plugins.Machine) -> Self:
        other = copy.copy(self)
        other._target, other._threads = targets.named(machine["target"]), machine["threads"]
        other._library = KernelLibrary(other._target, self._folder)
        return other

    def store(self, prepared: Prepared, program: Program) -> Program:
        from moorage_cpu._jobs import with_code

        return with_code(program, self._library)

    def fit(self, machine: plugins.Machine) -> tuple[int, ...]:
        """The best instruction set, and then the fewest threads that leave none of ours idle."""
        own, supported = self._target, targets.supported()
        allowed = [target.name for target in supported[supported.index(own) :]]
        if machine["target"] not in allowed:
            raise UnsupportedError(
                f"it has code for {machine['target']}, and this processor runs {own.name}"
            )
        spare = machine["threads"] - self._threads
        return -allowed.index(machine["target"]), spare >= 0, -abs(spare)


def _best_target(options: Mapping[str, Any]) -> targets.Target:
    return targets.choose(options["target"] or os.environ.get("MOORAGE_CPU_TARGET") or "auto")


def _threads(options: Mapping[str, Any]) -> int:
    threads: int = options["threads"] or min(usable_cores(), _MAX_THREADS)
    if threads > _MAX_THREADS:
        raise InputError(f"Option cpu.threads must be at most {_MAX_THREADS}, not {threads}.")
    return threads
