"""The backend "cpu": vector code, generated for the machine that it runs on."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

from numpy.typing import NDArray

from moorage.errors import InputError
from moorage.memory import MemorySource, Span
from moorage.plugins import Capabilities, Option, Prepared, Program, Subgraph, Tensor
from moorage.plugins.compiler import Anchor, Claim, Compiler, Launch, Task
from moorage_cpu import _claims, _transforms
from moorage_cpu._cores import usable_cores
from moorage_cpu._executable import Executable
from moorage_cpu._jit import targets
from moorage_cpu._jit.library import Library
from moorage_cpu._jit.threads import Team
from moorage_cpu._jobs import with_jobs
from moorage_cpu._kernels.panels import Panels
from moorage_cpu._kernels.winograd import Filters
from moorage_cpu._kernels.work import Machine

_MOST_THREADS = 1024
_SOURCES = frozenset({MemorySource.HOST, MemorySource.DMA_BUF})
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = frozenset({"bool", "float16", "float32", "float64", *_INTEGERS})

_OPTIONS = {
    "threads": Option(
        type=int,
        default=None,
        minimum=1,
        help="Threads for a run, the caller's included. By default, one for each usable core.",
    ),
    "winograd": Option(
        type=bool,
        default=True,
        per_load=True,
        help="Whether weights may grow by a fifth, to make 3×3 convolutions faster.",
    ),
    "target": Option(
        type=str,
        default=None,
        choices=("auto", *(target.name for target in targets.TARGETS)),
        help="The instruction set. By default $MOORAGE_CPU_TARGET, or the best one here.",
    ),
    "cache_dir": Option(
        type=str,
        default=None,
        help="Where compiled kernels are kept; '' keeps none. By default, under the user's cache.",
    ),
}


class CpuBackend(Compiler):
    id = "cpu"
    options = MappingProxyType(_OPTIONS)
    task_dtypes = frozenset({"float32", "int8", "uint8", "int32"})

    def __init__(self) -> None:
        super().__init__()
        self._team: Team | None = None

    def open(self, options: Mapping[str, Any]) -> None:
        threads = options["threads"] or min(usable_cores(), _MOST_THREADS)
        if threads > _MOST_THREADS:
            raise InputError(f"Option cpu.threads must be at most {_MOST_THREADS}, not {threads}.")
        target = targets.choose(options["target"] or os.environ.get("MOORAGE_CPU_TARGET") or "auto")
        self._machine = Machine(target, threads)
        self._library = Library(target, options["cache_dir"])
        self._team = Team(threads, self._library)

    def close(self) -> None:
        if self._team:
            self._team.close()

    def after_fork(self) -> None:
        if self._team:
            self._library.after_fork()
            self._team.after_fork()

    def capabilities(self) -> Capabilities:
        return Capabilities(
            sources=_SOURCES,
            shared_sources=_SOURCES,
            dtypes=_DTYPES,
            native_dtypes=self.task_dtypes - {"int32"},
            async_execution=True,
            non_const_weights=True,
            symbolic_sizes=True,
            caches_in_place=True,
            priority=50,
            extras={"target": self._machine.target.name, "threads": self._machine.threads},
        )

    def prepare(self, subgraph: Subgraph, options: Mapping[str, Any]) -> Prepared:
        transforms = _transforms.choose(subgraph) if options["winograd"] else {}
        return super().prepare(subgraph, {**options, "transforms": transforms})

    def claim(self, anchor: Anchor, options: Mapping[str, Any]) -> Claim:
        return _claims.claim(anchor, self._machine.target, options["transforms"])

    def pack_weights(self, note: Hashable, weights: NDArray[Any]) -> NDArray[Any]:
        return cast("Panels | Filters", note).pack(weights)

    def launches(self, task: Task, options: Mapping[str, Any]) -> Sequence[Launch]:
        return _claims.launches(task, self._machine)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        return with_jobs(super().specialise(prepared, tensors), self._machine)

    def bind(self, program: Program, memory: Mapping[str, Span]) -> Executable:
        return self.bind_symbolic(program, memory)(())

    def bind_symbolic(
        self, program: Program, memory: Mapping[str, Span]
    ) -> Callable[[Sequence[int]], Executable]:
        return Executable(program, memory, self._library, cast("Team", self._team)).resized

    def profile(self, program: Program, memory: Mapping[str, Span]) -> Sequence[float]:
        return self.bind(program, memory).profile()
