"""A damaged or hostile file runs or gets a MoorageError: no crash, no hang, no stray exception."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from moorage.errors import ModelError
from tests.support import ROOT, shared_file
from tests.tflite_format.cases import build
from tests.tflite_format.files import File


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.full)]
)
def test_mutants_run_or_are_refused(seeds):
    assert_survives(seeds)


@pytest.mark.full
@pytest.mark.parametrize("name", ["kws_int8", "resnet8_float", "blazeface_fp16", "selfie_fp16"])
def test_so_do_those_of_published_models(name):
    assert_survives(range(250), shared_file(f"tflite/{name}.tflite"))


def assert_survives(seeds, *path):
    arguments = [str(seeds.start), str(seeds.stop), "cpu,reference", *path]
    command = [sys.executable, "-m", "tests.tflite_format.mutations", *arguments]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = child.stdout.splitlines()
    assert child.returncode == 0, f"seed {seeds.start + len(lines)} ended it: {child.stderr}"
    assert [line for line in lines if "stray" in line or "PluginError" in line] == []
    outcomes = Counter(line.split()[1] for line in lines)
    assert outcomes.total() == len(seeds)
    assert min(outcomes["ran"], outcomes["refused"]) > len(seeds) / 10


def test_a_truncated_file_is_refused(runtime):
    content = build("CONV_2D", 0).content()
    for length in range(8, len(content) - 8, 37):
        with pytest.raises(ModelError):
            runtime.load(content[:length])


def calling(file, index):
    options = {"kind": "StableHLOComposite", "decomposition_subgraph_index": index}
    return lambda x: file.op("STABLEHLO_COMPOSITE", x, **options)


def test_a_subgraph_may_not_call_itself(runtime):
    f = File()
    f.give(calling(f, 0)(f.input(2)))
    with pytest.raises(ModelError, match="nested more than 24"):
        runtime.load(f.content())


@pytest.mark.full
def test_calls_that_double_at_each_level_are_counted(runtime):
    graphs = [f := File(), *(f.branch() for _ in range(23))]
    for graph in graphs[:-1]:
        call = calling(graph, graph.index + 1)
        graph.give(call(call(graph.input(2))))
    graphs[-1].give(graphs[-1].input(2))
    with pytest.raises(ModelError, match="the limit"):
        runtime.load(f.content())


def test_a_sparse_weight_may_not_stand_for_a_huge_one(runtime):
    f = build("DENSIFY", 0)
    f.graph.tensors[0].shape = [2**20, 2**20]
    with pytest.raises(ModelError, match=r"more than 268435456 elements"):
        runtime.load(f.content())


@pytest.mark.parametrize(
    ("shape", "words"), [([1] * 33, "limit is 32"), ([2**30, 2**30], r"limit is 2\*\*40")]
)
def test_an_input_has_the_limits_of_an_onnx_one(runtime, shape, words):
    f = File()
    f.give(f.op("NEG", f.feed(np.zeros(1, np.float32), stated=shape)))
    with pytest.raises(ModelError, match=words):
        runtime.load(f.content())


def test_a_cycle_is_refused(runtime):
    f = File()
    loop = f.tensor((2,))
    f.give(f.op("ADD", f.input(2), loop, out=loop))
    with pytest.raises(ModelError, match="'t0' is read before anything writes it"):
        runtime.load(f.content())
