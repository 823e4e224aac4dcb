"""Ctrl-C may come at any line of a public call, and must leave nothing held or lost."""

import contextlib
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from moorage.errors import StateError
from tests.support.backends import host_plugin
from tests.support.models import Builder
from tests.support.networks import Audited, Case, Gate

pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning"),
]

SAMPLED_LINES = 25
"""`make test` tries about this many lines of each call. `make test-full` tries them all."""


@pytest.fixture(autouse=True)
def ctrl_c():
    """A shell's background jobs start with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def small(rows="n", **sizes):
    graph = Builder()
    return Case(graph.model(y=graph.Mul(graph.input("x", (rows, 4)), graph.weight(4))), **sizes)


def traced(action, at_line):
    def tracer(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("moorage"):
            return None
        if event == "line":
            at_line((frame.f_code, frame.f_lineno))
        return tracer

    sys.settrace(tracer)
    try:
        return action()
    finally:
        sys.settrace(None)


def interrupt(action, line):
    """Send a real SIGINT when the action first comes to this line."""
    struck = []

    def at_line(here):
        if here == line and not struck:
            struck.append(line)
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        traced(action, at_line)
    return bool(struck)


class Scene:
    """A network, a tensor and a binding, on an allocator whose every block is accounted for."""

    def __init__(self, runtime, backend):
        self.runtime, self.backend, self.case = runtime, backend, small(n=3)
        self.allocators = [Audited(), Audited()]
        runtime.set_allocator(backend, self.allocators[0])
        self.network = runtime.load(self.case.model, backends=[backend])
        self.case.check(self.network)
        self.x = runtime.import_tensor(backend, self.case.feeds["x"], copy=True)
        self.binding = self.network.bind({"x": self.x})

    def action(self, call):
        runtime, network, backend = self.runtime, self.network, self.backend
        return {
            "run": partial(network.run, self.case.feeds),
            "run on a handle": partial(network.run, {"x": self.x}),
            "run that grows": partial(network.run, {"x": np.ones((500, 4), np.float32)}),
            "binding.run": self.binding.run,
            "submit": partial(network.submit, self.case.feeds),
            "binding.submit": self.binding.submit,
            "bind": partial(network.bind, self.case.feeds),
            "release_memory": network.release_memory,
            "load": partial(runtime.load, small(2).model, backends=[backend]),
            "unload": network.unload,
            "set_allocator": partial(runtime.set_allocator, backend, self.allocators[1]),
            "allocate_tensor": partial(runtime.allocate_tensor, backend, (9,), np.float32),
            "read a tensor": partial(np.array, self.x),
            "release a tensor": self.x.release,
            "register": partial(runtime.register, host_plugin(), "host"),
        }[call]

    def check(self, call, other_thread):
        """Another thread does the looking, since this one could re-enter a lock that it leaked."""
        other_thread.submit(self._still_works, call).result(60)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        del self.binding, self.network, self.x
        if any(allocator.live for allocator in self.allocators):
            gc.collect()
        for allocator in self.allocators:
            allocator.assert_empty()

    def _still_works(self, call):
        gone = call in ("unload", "release a tensor")
        with contextlib.suppress(StateError) if gone else contextlib.nullcontext():
            self.case.check(self.network)
            self.network.submit(self.case.feeds).result()
            self.case.check_binding(self.binding)
            with self.x.map():
                pass
        self.network.unload()
        for handle in (self.x, *self.binding.outputs.values()):
            handle.release()
        if "host" in self.runtime.plugins:
            self.runtime.deregister("host")


CALLS = [
    *("run", "run on a handle", "run that grows", "binding.run", "submit", "binding.submit"),
    *("bind", "release_memory", "load", "unload", "set_allocator", "allocate_tensor"),
    *("read a tensor", "release a tensor", "register"),
]


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.full_on_cl
@pytest.mark.sample(10)
def test_a_signal_at_any_line_leaves_the_runtime_working_and_no_block_lost(
    runtime, backend, call, every
):
    assert threading.current_thread() is threading.main_thread()
    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(2):  # the first time has imports and compiling in it
            scene, lines = Scene(runtime, backend), {}
            traced(scene.action(call), lines.setdefault)
            scene.check(call, other_thread)
        struck = 0
        for line in list(lines)[:: 1 if every else max(len(lines) // SAMPLED_LINES, 1)]:
            scene = Scene(runtime, backend)
            struck += interrupt(scene.action(call), line)
            scene.check(call, other_thread)
    assert struck >= min(len(lines), SAMPLED_LINES) // 2


def test_a_storm_of_timer_signals_never_hangs_submit(runtime):
    case = small(n=3)
    network, armed, caught = runtime.load(case.model, backends=["cpu"]), [], 0

    def handler(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    before, timer = signal.signal(signal.SIGALRM, handler), signal.getitimer(signal.ITIMER_REAL)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 3e-4)
        for _ in range(20_000):
            try:
                armed.append(True)
                network.submit(case.feeds)
                armed.clear()
            except KeyboardInterrupt:
                caught += 1
            if caught == 200:
                break
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, before)
    assert caught
    network.submit(case.feeds).result(60)
    network.unload()


def test_a_signal_ends_a_wait_for_a_busy_network(runtime, host):
    case, gate = small(n=3), Gate(host.backend)
    network = runtime.load(case.model, backends=["host"])
    busy = network.submit(case.feeds)
    gate.wait_for(1)
    main = threading.main_thread().ident
    for wait in (network.unload, network.release_memory, partial(network.run, case.feeds)):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
            wait()
    gate.opened.set()
    busy.result(60)
    case.check(network)
