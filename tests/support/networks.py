"""Small models and a strict allocator, for the tests of the runtime."""

import functools
import mmap
import threading
import time

import numpy as np

from moorage.memory import Block, MemorySource
from tests.support.models import Builder, assert_close, oracle, random_feeds


class Case:
    """A model, an input for it, and onnxruntime's answer."""

    def __init__(self, model, feeds=None, **sizes):
        self.model = model
        self.feeds = random_feeds(model, **sizes) if feeds is None else feeds
        self.expected = oracle(model, self.feeds)

    def check(self, network):
        assert_close(network.run(self.feeds), self.expected)

    def check_binding(self, binding):
        binding.run()
        assert_close({k: np.asarray(v) for k, v in binding.outputs.items()}, self.expected)


@functools.cache
def mlp(rows=4, seed=0):
    """Two dense layers from `x` to `y`. With `rows="n"` the batch is symbolic, and 3 here."""
    graph = Builder(seed=seed)
    hidden = graph.Relu(graph.MatMul(graph.input("x", (rows, 40)), graph.weight(40, 48)))
    hidden = graph.node("Tanh", hidden, name="squash")
    return Case(graph.model(y=graph.MatMul(hidden, graph.weight(48, 8))), n=3)


class Audited:
    """A user's allocator that notes every breach of the framework's side of the contract.

    `before` is called ahead of each allocation with its number, and may raise.
    """

    source = MemorySource.HOST

    def __init__(self, before=None):
        self.before, self.live, self.breaches = before, {}, []
        self.allocations = 0
        self._busy = threading.Lock()

    @property
    def held(self):
        return sum(block.size for block in self.live.values())

    def allocate(self, size, alignment):
        with self._alone():
            self.allocations += 1
            if self.before:
                self.before(self.allocations)
            block = Block.from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
            self.live[id(block)] = block
            return block

    def free(self, block):
        with self._alone():
            if self.live.pop(id(block), None) is not block:
                self.breaches.append(f"{block} is not live here")
            block.owner.close()  # fails if a buffer export is left; any later use crashes

    def _alone(self):
        if self._busy.locked():
            self.breaches.append("two calls at once")
        return self._busy

    def assert_empty(self):
        assert (self.live, self.breaches) == ({}, [])


def fails_at(number, error):
    def before(count):
        if count == number:
            raise error

    return before


class Gate:
    """Holds the runs of a test backend until it is opened."""

    def __init__(self, backend):
        self.opened, self.inside = threading.Event(), 0
        execute = backend.execute

        def held(*arguments):
            if not self.opened.is_set():
                self.inside += 1
                assert self.opened.wait(60)
            execute(*arguments)

        backend.execute = held

    def wait_for(self, runs):
        until(lambda: self.inside >= runs)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
