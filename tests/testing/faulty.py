"""Backends and allocators that each break the contract in one way."""

import mmap
import os
import time
from dataclasses import replace
from types import MappingProxyType

import numpy as np

import moorage
from moorage.memory import Block, HostRegion, MemorySource
from moorage.plugins import NumPyBackend
from tests.support.backends import HostPlugin, PageAllocator


class Sound(NumPyBackend):
    id = "suspect"
    operators = MappingProxyType({"Add": np.add})


class Plugin(HostPlugin):
    def __init__(self, backend=Sound, allocator=PageAllocator, region=HostRegion, **claims):
        super().__init__(
            backend, allocator, **{"dtypes": {"float32"}, "managed_memory": True} | claims
        )
        self.name, self.region = "suspect", region

    @moorage.hookimpl
    def moorage_tensor_handle_factories(self):
        return [self]

    def open(self, block, *, imported):
        return self.region(block)


def adding(function):
    return type("Adding", (Sound,), {"operators": {"Add": function}})


def subtracts(a, b, *, out):
    np.subtract(a, b, out=out)


def overruns(a, b, *, out):
    np.add(a, b, out=out)
    np.lib.stride_tricks.as_strided(out.reshape(-1), (out.size + 1,))[-1] = 0


def accumulates(a, b, *, out):
    out += a
    out += b


def clobbers(a, b, *, out):
    np.add(a, b, out=out)
    a *= 2


def allocates(a, b, *, out):
    out[...] = a + b


class SharesScratch(Sound):
    """Keeps one temporary for all its runs, whichever threads they are on."""

    def __init__(self):
        self.operators = {"Add": self.add}

    def add(self, a, b, *, out):
        self.total = a + b
        time.sleep(0.001)
        out[...] = self.total


class KeepsItsFirstWeights(Sound):
    def prepare(self, subgraph, options):
        self.constants = {tensor.name for tensor in subgraph.constants}
        self.first = {}
        return super().prepare(subgraph, options)

    def bind(self, program, memory):
        self.first = self.first or {name: memory[name] for name in self.constants}
        return super().bind(program, {**memory, **self.first})


class KeepsItsFirstShapes(Sound):
    """Computes only as many rows as its first program had."""

    rows = None

    def __init__(self):
        self.operators = {"Add": self.add}

    def add(self, a, b, *, out):
        self.rows = self.rows or len(a)
        np.add(a[: self.rows], b, out=out[: self.rows])


class ClearsAtBind(Sound):
    def bind(self, program, memory):
        for name in program.steps[-1].writes:
            memory[name].array((memory[name].size,), np.uint8).fill(0)
        return super().bind(program, memory)


class RunsBackwards(Sound):
    def specialise(self, prepared, tensors):
        program = super().specialise(prepared, tensors)
        return replace(program, steps=program.steps[::-1])


class NeedsStoredWeights(Sound):
    operators = MappingProxyType({"MatMul": np.matmul})

    def why_not(self, node):
        return super().why_not(node) or (
            None if node.inputs[1].constant else "weights must be stored"
        )


class NeedsAlignedInputs(Sound):
    """Rounds each address down, as an aligned vector load does on some processors."""

    def bind(self, program, memory):
        rounded = {n: s._replace(offset=s.offset - s.address % 16) for n, s in memory.items()}
        return super().bind(program, rounded)


class IgnoresOffsets(HostRegion):
    def write(self, offset, data):
        super().write(0, data)


class ForgetsToUnmap(HostRegion):
    def map(self, offset, size, mode):
        return super().map(offset, size, mode).copy()


class SecretlyShadows(Sound):
    """Reads its inputs once, though it claims to use the caller's memory in place."""

    def bind(self, program, memory):
        run, first = super().bind(program, memory), []
        span = memory[program.steps[0].reads[0]]
        data = span.array((span.size,), np.uint8)

        def stale():
            now = data.copy()
            first.append(first[0] if first else now)
            data[:] = first[0]
            run()
            data[:] = now

        return stale


class Misaligns(PageAllocator):
    def make(self, size):
        return Block.from_buffer(memoryview(mmap.mmap(-1, size + 8))[8:])


class Skimps(PageAllocator):
    def allocate(self, size, alignment):
        return super().allocate(min(size, 65536), alignment)


class RepeatsItself(PageAllocator):
    def __init__(self):
        super().__init__()
        self.pages = mmap.mmap(-1, 2 << 20)

    def make(self, size):
        return Block.from_buffer(memoryview(self.pages)[:size])


class ScrubsTooMuch(PageAllocator):
    def free(self, block):
        super().free(block)
        for other in self.live:
            other.view().fill(0)


class FailsToFree(PageAllocator):
    def free(self, block):
        raise KeyError("no such block")


class Mislabels(PageAllocator):
    source = MemorySource.DMA_BUF


class KeepsItsDescriptors(PageAllocator):
    def __init__(self):
        super().__init__()
        self.files = []

    def make(self, size):
        self.files.append(os.memfd_create("leak"))
        os.ftruncate(self.files[-1], size)
        return Block.from_fd(self.files[-1], size, MemorySource.HOST)

    def __del__(self):
        for fd in self.files:
            os.close(fd)
