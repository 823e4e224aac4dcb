import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import moorage
from moorage.cli import flags
from tests.support import DIGITS, require
from tests.support.backends import host_plugin
from tests.support.models import Builder, assert_close, oracle
from tests.support.networks import mlp

IMAGES = np.random.default_rng(0).random((2, 1, 8, 8), np.float32)
RUN = ("run", DIGITS, "--backend", "cpu")


def command(*arguments, **environment):
    line = [sys.executable, "-m", "moorage", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def test_the_demo_reads_the_digits_on_each_backend(cli):
    result = cli("demo", "--json").json
    by_backend = {each["backend"]: each for each in result["backends"]}
    require(by_backend["cl"]["reason"] is None, "an OpenCL driver")
    for backend in ("cpu", "cl", "reference"):
        assert np.mean(np.equal(by_backend[backend]["digits"], result["labels"])) >= 0.9


def test_with_no_driver_the_demo_says_what_to_install_and_runs_on_the_cpu(tmp_path):
    # No variable hides the driver that comes as a wheel.
    (tmp_path / "sitecustomize.py").write_text("import pyopencl; pyopencl.get_platforms = list")
    ended = command("demo", PYTHONPATH=str(tmp_path))
    assert ended.returncode == 0
    assert "\ncpu " in ended.stdout
    assert "cl did not run" in ended.stdout
    assert "install" in ended.stdout.lower()


def test_listings_have_their_fixed_fields_and_fit_80_columns(cli):
    assert {"name", "state", "reason"} <= cli("plugins", "--json").json[0].keys()
    fields = {"id", "plugin", "available", "reason", "capabilities"}
    assert all(each.keys() == fields for each in cli("backends", "--json").json)
    for arguments in (
        ["plugins"],
        ["backends"],
        ["backends", "--model", DIGITS],
        ["run", "--help"],
    ):
        printed = cli(*arguments).out
        assert max(len(line) for line in printed.splitlines() if "unavailable" not in line) <= 80
        assert "\x1b" not in printed


def test_backends_says_why_a_node_is_not_taken(cli):
    graph = Builder()
    onnx.save(graph.model(y=graph.Det(graph.Relu(graph.input("x", (3, 3))))), "m.onnx")
    (cpu,) = (
        each for each in cli("backends", "--model", "m.onnx", "--json").json if each["id"] == "cpu"
    )
    assert [(node["op"], node["reason"] is None) for node in cpu["nodes"]] == [
        ("Relu", True),
        ("Det", False),
    ]
    assert "1 of 2" in cli("backends", "--model", "m.onnx").out


@pytest.mark.parametrize("item", ["input=x.npy", "x.npy", "x.npz", "input=x.npz", "x.pb", "f.npy"])
def test_run_reads_each_kind_of_tensor_file(cli, item):
    np.save("x.npy", IMAGES)
    np.save("f.npy", np.asfortranarray(IMAGES.astype(">f4")))
    np.savez("x.npz", input=IMAGES)
    onnx.save_tensor(onnx.numpy_helper.from_array(IMAGES), "x.pb")
    result = cli(*RUN, "--input", item, "--output", "out.npz", "--json").json
    assert result["outputs"]["logits"]["shape"] == [2, 10]
    assert_close(dict(np.load("out.npz")), oracle(DIGITS, {"input": IMAGES}))


@pytest.mark.parametrize("channels_first", [True, False])
def test_an_image_is_resized_reordered_and_normalised(cli, channels_first):
    graph = Builder()
    shape = (1, 3, 4, 6) if channels_first else (1, 4, 6, 3)
    onnx.save(graph.model(file=graph.Neg(graph.input("x", shape))), "m.onnx")
    Image.new("RGBA", (30, 20), (10, 20, 30, 255)).save("a=b.png")
    preparation = ("--mean", "1,2,3", "--scale", "1/2", "--order", "bgr")
    assert (
        cli("run", "m.onnx", "-b", "cpu", "-i", "a=b.png", "-o", "o.npz", *preparation).status == 0
    )
    result = np.load("o.npz")["file"]
    assert result.shape == shape
    pixels = np.moveaxis(result, 1, -1) if channels_first else result
    assert (pixels == [-14.5, -9, -3.5]).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_labels_name_the_top_classes(cli, encoding):
    np.save("x.npy", IMAGES)
    Path("labels.txt").write_bytes("".join(f"é[b]{n}\r\n" for n in range(10)).encode(encoding))
    best = oracle(DIGITS, {"input": IMAGES})["logits"][0].argmax()
    arguments = (*RUN, "-i", "x.npy", "--labels", "labels.txt")
    assert cli(*arguments, "--json").json["top"][0]["label"] == f"é[b]{best}"
    assert f"é[b]{best}" in cli(*arguments).out


def test_compare_names_the_first_node_that_differs(cli, monkeypatch):
    def with_a_faulty_backend(options):
        runtime, plugin = moorage.Runtime(), host_plugin("faulty")
        runtime.register(plugin, "faulty")
        compute = plugin.backend.compute
        plugin.backend.compute = lambda n, values: [compute(n, values)[0] + (n.op == "Tanh")]
        return runtime

    onnx.save(mlp().model, "m.onnx")
    assert cli("run", "m.onnx", "-b", "cpu", "--compare", "reference", "--json").json["comparison"][
        "agree"
    ]
    monkeypatch.setattr(flags, "open_runtime", with_a_faulty_backend)
    ended = cli("run", "m.onnx", "-b", "faulty", "--compare", "cpu")
    assert ended.status == 1
    assert "It starts at Tanh node 'squash'" in ended.out


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("host+pool+limit:64MiB+track", "Track(Limit(Pool(HostAllocator"),
        ("cpu=memfd+guard", "Guard(MemfdAllocator"),
        ("mine:make+track", "Track(HostAllocator"),
    ],
)
def test_an_allocator_is_built_from_text(cli, spec, name):
    Path("mine.py").write_text("from moorage_cpu import HostAllocator as make")
    report = cli(*RUN, "--allocator", spec, "--json").json["report"]
    assert report["memory"]["cpu"]["allocator"].startswith(name)


def test_bench_measures_and_writes_a_trace(cli):
    arguments = ("bench", DIGITS, "-b", "cpu", "--seconds", 0.05, "-O", "cpu.threads=1")
    result = cli(*arguments, "--concurrency", 2, "--profile", "t.json", "--json").json
    assert 0 < result["latency_ms"]["min"] <= result["latency_ms"]["median"]
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert len(events) == len(result["profile"]["steps"]) > 0
    assert "throughput" in cli(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "absent.onnx"), "absent.onnx"),
        (("run", "cut.onnx"), "cut.onnx"),
        (("run", "text.txt"), "text.txt"),
        (("run", DIGITS, "-b", "cpuu"), "Did you mean 'cpu'"),
        ((*RUN, "-i", "inptu=x.npy"), "Did you mean 'input'"),
        ((*RUN, "-i", "absent.npy"), "Cannot read 'absent.npy'"),
        ((*RUN, "-i", "text.txt"), "no .npy, .npz, .pb or image"),
        ((*RUN, "-i", "cut.npy"), "holds no tensor"),
        ((*RUN, "-i", "x.npy", "-i", "x.npy"), "given twice"),
        ((*RUN, "-i", "double.npy"), "is float64"),
        ((*RUN, "-i", "x.npy", "--shape", "input=3x1x8x8"), "the network takes [3, 1, 8, 8]"),
        ((*RUN, "--shape", "input=big"), "--shape takes"),
        ((*RUN, "-i", "x.npy", "-o", "absent/o.npz"), "Cannot write"),
        ((*RUN, "-i", "x.npy", "--labels", "text.txt"), "no output has as many"),
        ((*RUN, "--allocator", "hots"), "Did you mean 'host'"),
        ((*RUN, "--allocator", "pool"), "is an adaptor"),
        ((*RUN, "--allocator", "host+limit:1KiB"), "no room"),
        ((*RUN, "--allocator", "absent:make"), "Cannot make an allocator"),
        ((*RUN, "--allocator", "builtins:dict"), "no allocator"),
        ((*RUN, "-O", "cpu.thread=2"), "Did you mean 'threads'"),
        ((*RUN, "-O", "cpu.threads=many"), "takes a"),
        ((*RUN, "-O", "threads"), "--option takes"),
    ],
)
def test_a_mistake_gets_one_message_and_a_failing_status(cli, arguments, message):
    np.save("x.npy", IMAGES)
    np.save("double.npy", IMAGES.astype(float))
    Path("cut.onnx").write_bytes(DIGITS.read_bytes()[:3000])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    Path("text.txt").write_text("Not a model.\n")
    ended = cli(*arguments)
    assert (ended.status, ended.out, ended.err.count("Error: ")) == (1, "", 1)
    assert message in ended.err


def test_version_and_a_mistyped_command(cli):
    assert cli("--version").out == f"moorage {version('moorage')}\n"
    ended = cli("bakends")
    assert ended.status == 2
    assert "backends" in ended.err


def test_no_color_is_respected_even_on_a_terminal():
    coloured = command("run", "absent.onnx", FORCE_COLOR="1", TERM="xterm")
    plain = command("run", "absent.onnx", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1")
    assert "31m" in coloured.stderr
    assert "31m" not in plain.stderr


def test_what_an_allocator_prints_stays_out_of_the_result(cli):
    Path("chatty.py").write_text(
        "from moorage_cpu import HostAllocator\n"
        "class Chatty(HostAllocator):\n"
        "    def free(self, block):\n"
        "        print('Goodbye!')\n"
    )
    ended = cli(*RUN, "--allocator", "chatty:Chatty", "--json")
    assert "logits" in ended.json["outputs"]
    assert "Goodbye!" in ended.err
