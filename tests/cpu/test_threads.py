import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import moorage
from moorage.errors import MoorageError
from moorage_cpu._cores import usable_cores
from tests.support.forks import in_child
from tests.support.models import Builder, random_feeds


def layers(side, count=4):
    graph = Builder()
    x = graph.input("x", (side, side))
    for _ in range(count):
        x = graph.Tanh(graph.MatMul(x, graph.weight(side, side)))
    return graph.model(y=x)


MODEL = layers(160)
FEEDS = random_feeds(MODEL)


def runtime_with(threads):
    return moorage.Runtime(plugins=["cpu"], options={"cpu": {"threads": threads}})


def helpers():
    tasks = Path("/proc/self/task").iterdir()
    return {task for task in tasks if name_of(task) == "moorage-cpu\n"}


def name_of(task):
    try:
        return (task / "comm").read_text()
    except OSError:
        return None


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def expected():
    with runtime_with(1) as runtime:
        return runtime.load(MODEL).run(FEEDS)["y"]


@pytest.mark.parametrize("threads", [2, 5, 32])
def test_every_run_on_any_number_of_threads_gives_the_same_bits(threads, expected):
    with runtime_with(threads) as runtime:
        network = runtime.load(MODEL)
        for _ in range(10):
            assert network.run(FEEDS)["y"].tobytes() == expected.tobytes()


def test_networks_share_one_set_of_threads_which_sleeps_and_ends_with_the_runtime():
    before = helpers()
    with runtime_with(3) as runtime:
        for _ in range(2):
            runtime.load(MODEL).run(FEEDS)
        own = helpers() - before
        assert len(own) == 2
        wait_until(lambda: all("S (sleeping)" in (task / "status").read_text() for task in own))
        assert all(os.sched_getaffinity(int(t.name)) == os.sched_getaffinity(0) for t in own)
    wait_until(lambda: not own & helpers())


def test_a_small_program_stays_on_the_calling_thread():
    before, model = helpers(), layers(8)
    with runtime_with(4) as runtime:
        runtime.load(model).run(random_feeds(model))
        assert helpers() <= before


def test_several_python_threads_run_at_once(expected):
    with runtime_with(3) as runtime, ThreadPoolExecutor(4) as callers:
        networks = [runtime.load(MODEL, concurrency=2) for _ in range(2)]
        for outputs in callers.map(lambda network: network.run(FEEDS), networks * 20):
            np.testing.assert_array_equal(outputs["y"], expected)


def test_a_child_forked_during_a_run_gets_threads_of_its_own(expected):
    def check():
        np.testing.assert_array_equal(network.run(FEEDS)["y"], expected)
        assert len(helpers()) == 1
        runtime.close()

    def keep_running():
        while not done.is_set():
            network.run(FEEDS)

    with runtime_with(2) as runtime, ThreadPoolExecutor(1) as background:
        network, done = runtime.load(MODEL), threading.Event()
        running = background.submit(keep_running)
        try:
            for _ in range(3):
                in_child(check)
        finally:
            done.set()
        running.result()


def test_an_interrupt_never_leaves_a_run_half_done(expected):
    def check():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with runtime_with(3) as runtime:
            y = np.zeros_like(expected)
            binding = runtime.load(MODEL).bind(FEEDS, {"y": y}, copy=False)
            binding.run()
            start = time.perf_counter()
            binding.run()
            y[...] = 0
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, (time.perf_counter() - start) / 2)
                while True:
                    binding.run()
            assert not y.any() or np.array_equal(y, expected)

    in_child(check)


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_runs(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL.SerializeToString())
    script = """if True:
        import sys, threading, numpy, moorage
        runtime = moorage.Runtime(options={"cpu": {"threads": 3}})
        network = runtime.load(sys.argv[1], backends=["cpu"])
        feeds = {"x": numpy.ones((160, 160), "float32")}
        network.run(feeds)
        runs = (network.run(feeds) is None for _ in range(10**9))
        threading.Thread(target=any, args=[runs], daemon=True).start()
    """
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


def test_too_many_threads_are_refused():
    with pytest.raises(MoorageError, match="at most 1024"), runtime_with(10**6) as runtime:
        runtime.load(MODEL, backends=["cpu"])


SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({SIBLINGS.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_the_default_follows_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
