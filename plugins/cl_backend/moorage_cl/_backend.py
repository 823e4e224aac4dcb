"""The backend "cl". pyopencl and the kernels' generators are imported where they are first used."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from moorage.errors import BackendError, UnsupportedError
from moorage.memory import MemorySource, Span
from moorage.plugins import Capabilities, Machine, Node, Option, Prepared, Program, Run, Tensor
from moorage.plugins.compiler import Compiler
from moorage_cl._tuning_file import LEVELS

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from moorage.plugins.compiler import Anchor, Claim, Launch, NodeTask, Task
    from moorage_cl._device import Device
    from moorage_cl._linker import KernelLinker
    from moorage_cl._memory.device_memory import DeviceMemory

_PRIORITIES = {"gpu": 80, "accelerator": 70, "cpu": 20}  # backend "cpu" has 50
_INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_INTEGERS_THROUGH_DOUBLES = frozenset(
    {"Erf", "Gemm", "Pow", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Shrink"}
)
_OPTIONS = {
    "device": Option(
        type=str,
        default=None,
        help="gpu, cpu, a device's number or part of its name. Default: MOORAGE_CL_DEVICE",
    ),
    "cache_dir": Option(
        type=str, default=None, help="The folder for compiled kernels; '' keeps none"
    ),
    "tuning": Option(
        type=str,
        default="none",
        choices=LEVELS,
        per_load=True,
        help="How many tiles to time for each convolution and matrix product",
    ),
    "tuning_file": Option(
        type=str, default=None, per_load=True, help="Where tuned tiles are read from and added to"
    ),
    "max_turns": Option(
        type=int,
        default=1_000_000,
        minimum=1,
        per_load=True,
        help="The most turns that a Loop may take before its run fails",
    ),
    "winograd": Option(
        type=bool,
        default=True,
        per_load=True,
        help="Use Winograd for large 3x3 convolutions on a GPU",
    ),
    "precision": Option(
        type=str,
        default="float32",
        choices=("float32", "tf32", "float16"),
        per_load=True,
        help="How coarsely the layers of a float32 model may be rounded",
    ),
}


class OpenCLBackend(Compiler):
    """Runs networks on one OpenCL device, in kernels that it generates."""

    id = "cl"
    node_kernels = frozenset({"RoiAlign", "Suppress"})
    options = MappingProxyType(_OPTIONS)
    task_features = frozenset({"rms", "shared_heads", "zero_for_nan"})
    weight_dtypes = frozenset({"float32", "float16", "bfloat16", "int8", "int4"})

    device: Device
    memory: DeviceMemory
    linker: KernelLinker

    def __init__(self) -> None:
        super().__init__()
        self._networks = 0
        self._expected: list[Machine] = []
        self._counting = threading.Lock()

    def open(self, options: Mapping[str, Any]) -> None:
        try:
            from moorage_cl._device import open_device
        except ImportError as error:
            raise BackendError(f"pyopencl cannot be imported ({error}). Reinstall it.") from error
        from moorage_cl._linker import KernelLinker
        from moorage_cl._memory.device_memory import DeviceMemory
        from moorage_cl._trial import check_compiler

        wanted = options.get("device") or os.environ.get("MOORAGE_CL_DEVICE")
        self.device = open_device(wanted, partial(check_compiler, proven=self._expected))
        if self.device.limits.dot:
            self.task_dtypes = frozenset({"float32", "int8", "uint8", "int32"})
        self.memory = DeviceMemory(self.device)
        self.linker = KernelLinker(self.memory.buffers, options.get("cache_dir"))

    def foreseen_priority(self, options: Mapping[str, Any]) -> int | None:
        from moorage_cl._gpu_probe import may_have_gpu

        chosen = options.get("device") or os.environ.get("MOORAGE_CL_DEVICE")
        return None if chosen or may_have_gpu() else _PRIORITIES["cpu"]

    def close(self) -> None:
        if hasattr(self, "linker"):
            self.linker.release()

    def capabilities(self) -> Capabilities:
        limits = self.device.limits
        doubles = {"float64"} if limits.doubles else set()
        return Capabilities(
            dtypes=_INTEGERS | {"bool", "float16", "float32"} | doubles,
            native_dtypes=self.weight_dtypes.union(self.task_dtypes) - {"int32"},
            async_execution=True,
            non_const_weights=True,
            symbolic_sizes=True,
            caches_in_place=True,
            storable=True,
            loops=True,
            counts=True,
            priority=_PRIORITIES[limits.kind],
            extras={
                "device": self.device.name,
                "device_kind": limits.kind,
                "driver": self.device.driver,
                "compute_units": limits.compute_units,
                "integer_dot_product": bool(limits.dot),
                "tensor_cores": limits.tensor_cores,
            },
        )

    def why_not(self, node: Node) -> str | None:
        if not self.device.limits.doubles and _needs_doubles(node):
            return f"{self.device.name} has no float64"
        return super().why_not(node)

    def claim(self, anchor: Anchor, options: Mapping[str, Any]) -> Claim | None:
        from moorage_cl import _claims

        return _claims.claim(anchor, self.device.limits, rounds=options["precision"] == "float16")

    def pack_weights(self, note: Hashable, weights: NDArray[Any]) -> NDArray[Any]:
        from moorage_cl._weights import Panels
        from moorage_cl._windows import Taps

        assert isinstance(note, Panels | Taps)
        return note.pack(weights)

    def launches(self, task: Task, options: Mapping[str, Any]) -> Sequence[Launch] | None:
        from moorage_cl import _claims

        return _claims.launches(
            task, self.device.limits, winograd=options["winograd"], precision=options["precision"]
        )

    def node_launches(self, task: NodeTask) -> Sequence[Launch] | None:
        from moorage_cl._detection import NODE_KERNELS

        return NODE_KERNELS[task.op](task, self.device.limits)

    def specialise(self, prepared: Prepared, tensors: Mapping[str, Tensor]) -> Program:
        from moorage_cl._jobs import with_menus

        return with_menus(super().specialise(prepared, tensors), self.device.limits)

    def bind(self, program: Program, memory: Mapping[str, Span]) -> Run:
        return self.linker.bind(program, memory).resized(())

    def bind_symbolic(
        self, program: Program, memory: Mapping[str, Span]
    ) -> Callable[[Sequence[int]], Run]:
        return self.linker.bind(program, memory).resized

    def profile(self, program: Program, memory: Mapping[str, Span]) -> Sequence[float] | None:
        sources = {span.region.block.source for span in memory.values()}
        if MemorySource.DMA_BUF_PROTECTED in sources:  # Arm forbids it on a profiling queue
            return None
        return self.linker.bind(program, memory).resized(()).profile()

    def machines(self, options: Mapping[str, Any]) -> Sequence[Machine]:
        from moorage_cl._trial import machine_of

        return [machine_of(self.device)]

    def store(self, prepared: Prepared, program: Program) -> Program:
        return self.linker.store(prepared, program)

    def expect(self, machine: Machine) -> None:
        if machine not in self._expected:
            self._expected.append(machine)

    def fit(self, machine: Machine) -> tuple[int, ...]:
        if machine not in self.machines({}):
            raise UnsupportedError(
                f"it has code for {machine['device']} with the driver {machine['driver']}, and "
                f"this is {self.device.name} with {self.device.driver}"
            )
        return ()

    def loaded(self) -> None:
        with self._counting:
            self._networks += 1

    def unloaded(self) -> None:
        with self._counting:
            self._networks -= 1
            if self._networks == 0:
                self.linker.release()

    def synchronise(self) -> None:
        self.linker.queues.finish()

    def after_fork(self) -> None:
        from moorage_cl._device import forked

        self._counting = threading.Lock()  # the child may still unload
        raise forked()


def _needs_doubles(node: Node) -> bool:
    first = node.input(0)
    if node.op in _INTEGERS_THROUGH_DOUBLES and first and str(first.dtype) in _INTEGERS:
        return True
    return any(tensor.dtype == np.float64 for tensor in (*node.reads, *node.writes))
