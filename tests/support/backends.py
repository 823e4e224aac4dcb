"""Backends for tests, as plugins to register by hand.

    runtime.register(host_plugin("adder", ops={"Add"}, priority=5), "adder")
    runtime.register(device_plugin(), "vault")  # rejects nodes named "rejected", at `prepare`

Each takes any `Capabilities` field as a keyword. `plugin.backend` is its newest backend, whose
`calls` counts the stages it went through, and `plugin.allocator` its newest default allocator.
"""

import mmap
import runpy
from collections import Counter
from types import SimpleNamespace

import numpy as np

import moorage
from moorage import plugins
from moorage.errors import UnsupportedError
from moorage.memory import Block, MemorySource, Region
from moorage.plugins import Backend, Capabilities, Constant, Prepared, Program, Rejected, Step
from tests.support import ROOT

DTYPES = frozenset(
    ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)


class EvaluatingBackend(Backend):
    """Runs each node through `evaluate`, and reaches its memory only through regions."""

    def __init__(self, id, ops=None, rejects=()):
        self.id, self.ops, self.rejects = id, ops, rejects
        self.calls = Counter()

    def open(self, options):
        self.calls["open"] += 1

    def close(self):
        self.calls["close"] += 1

    def synchronise(self):
        self.calls["synchronise"] += 1

    def why_not(self, node):
        if self.ops is not None and node.op not in self.ops:
            return f"it has no {node.op}"
        if any(tensor.dtype is None for tensor in (*node.reads, *node.writes)):
            return "it takes only arrays of numbers"
        return plugins.undefined(node)

    def prepare(self, subgraph, options):
        self.calls["prepare"] += 1
        rejected = [node for node in subgraph.nodes if {node.name, node.op} & set(self.rejects)]
        if rejected:
            raise Rejected({node.name: "its compiler gave up" for node in rejected})
        constants = tuple(
            Constant(name=t.name, source=t.name, shape=t.dims, dtype=t.dtype)
            for t in subgraph.constants
        )
        return Prepared(constants=constants, data=subgraph)

    def specialise(self, prepared, tensors):
        self.calls["specialise"] += 1
        nodes = [node.with_tensors(tensors) for node in prepared.data.nodes]
        steps = tuple(
            Step(
                label=node.op,
                nodes=(node.name,),
                reads=tuple(tensor.name for tensor in node.reads if tensor.sized),
                writes=tuple(tensor.name for tensor in node.writes if tensor.sized),
                data=node,
            )
            for node in nodes
        )
        used = {t.name: t for node in nodes for t in (*node.reads, *node.writes) if t.sized}
        constants = {constant.name for constant in prepared.constants}
        buffers = {name: tensor.nbytes for name, tensor in used.items() if name not in constants}
        unsized = [t.name for t in prepared.data.outputs if not tensors[t.name].sized]
        return Program(steps=steps, buffers=buffers, data=unsized)

    def bind(self, program, memory):
        self.calls["bind"] += 1

        def run():
            self.calls["run"] += 1
            unsized = {}
            for step in program.steps:
                self.execute(step.data, memory, unsized)
            return {name: unsized[name] for name in program.data} or None

        return run

    def execute(self, node, memory, unsized):
        values = unsized | {t.name: read(memory[t.name], t) for t in node.reads if t.sized}
        for tensor, result in zip(node.outputs, self.compute(node, values), strict=False):
            if tensor and tensor.sized:
                write(memory[tensor.name], np.asarray(result, tensor.dtype))
            elif tensor:
                unsized[tensor.name] = result

    def compute(self, node, values):
        return plugins.evaluate(node, [tensor and values[tensor.name] for tensor in node.inputs])


def read(span, tensor):
    data = np.empty(tensor.nbytes, np.uint8)
    span.region.read(span.offset, data)
    return data.view(tensor.dtype).reshape(tensor.dims)


def write(span, array):
    span.region.write(span.offset, np.ascontiguousarray(array).reshape(-1).view(np.uint8))


class PageAllocator:
    """The three members of an allocator, and the blocks that are out."""

    source = MemorySource.HOST

    def __init__(self):
        self.live = set()

    def allocate(self, size, alignment):
        block = self.make(size)
        self.live.add(block)
        return block

    def make(self, size):
        return Block.from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))

    def free(self, block):
        self.live.remove(block)


class Vault:
    """Memory of a make-believe device. It has no buffer protocol and no address."""

    def __init__(self, size):
        self.cells = np.full(size, 0xFF, np.uint8)


class VaultAllocator(PageAllocator):
    source = MemorySource.DEVICE

    def __init__(self, device):
        super().__init__()
        self.device = device

    def make(self, size):
        return Block.from_device(Vault(size), size, self.device)

    def free(self, block):
        super().free(block)
        block.owner.cells = None  # so that a use after the free fails


class VaultRegion(Region):
    def read(self, offset, out):
        out[:] = self.block.owner.cells[offset : offset + out.size]

    def write(self, offset, data):
        self.block.owner.cells[offset : offset + data.size] = data


class VaultFactory:
    name = "vault"

    def __init__(self, device):
        self.device = device

    def open(self, block, *, imported):
        if block.source is not MemorySource.DEVICE or block.device is not self.device:
            raise UnsupportedError("it reaches only the memory of its own device")
        return VaultRegion(block)


class HostPlugin:
    """A plugin of one backend, which `make_backend` makes anew for each registration."""

    def __init__(self, make_backend, make_allocator=PageAllocator, **capabilities):
        self.make_backend, self.make_allocator = make_backend, make_allocator
        honest = {"dtypes": DTYPES, "managed_memory": False, "non_const_weights": True}
        self.capabilities = Capabilities(**honest | {"async_execution": True} | capabilities)
        self.backend = self.allocator = None

    @moorage.hookimpl
    def moorage_backends(self):
        self.backend = self.make_backend()
        return [self.backend]

    @moorage.hookimpl
    def moorage_capabilities(self):
        return self.capabilities

    @moorage.hookimpl
    def moorage_default_allocator(self):
        self.allocator = self.make_allocator()
        return self.allocator


class DevicePlugin(HostPlugin):
    def __init__(self, make_backend, **capabilities):
        device_only = {"sources": {MemorySource.DEVICE}, "shared_sources": {MemorySource.DEVICE}}
        super().__init__(make_backend, lambda: VaultAllocator(self), **device_only | capabilities)

    @moorage.hookimpl
    def moorage_tensor_handle_factories(self):
        return [VaultFactory(self)]


def host_plugin(id="host", ops=None, rejects=(), **capabilities):
    """Runs `ops` (by default, all) in host memory. `rejects` holds names of nodes or operators."""
    return HostPlugin(lambda: EvaluatingBackend(id, ops, rejects), **capabilities)


def device_plugin(id="vault", ops=None, rejects=("rejected",), **capabilities):
    """The same in memory that the host cannot address. `VaultAllocator(plugin)` gives more."""
    return DevicePlugin(lambda: EvaluatingBackend(id, ops, rejects), **capabilities)


def example_plugin(path):
    """A plugin from `examples/`, without installing it."""
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / path)))
