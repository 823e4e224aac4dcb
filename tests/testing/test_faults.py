"""The kit finds each planted fault, and says what it is."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

from moorage.memory import Guard, Limit, MemfdAllocator, Pool, Track
from moorage.testing import ConformanceError, _subject, check_allocator, check_backend
from tests.support.backends import PageAllocator, VaultAllocator
from tests.testing import faulty
from tests.testing.c_example import c_plugin
from tests.testing.faulty import Plugin, adding
from tests.testing.mutants import MUTANTS

BACKENDS = {
    "wrong result": (Plugin(adding(faulty.subtracts)), "operators", "differs from onnx.reference"),
    "overrun": (Plugin(adding(faulty.overruns)), "bounds", "wrote past the end of buffer"),
    "relies on zeros": (Plugin(adding(faulty.accumulates)), "bounds", "it is nan"),
    "writes its input": (Plugin(adding(faulty.clobbers)), "bounds", "is an input or a constant"),
    "writes at bind": (Plugin(faulty.ClearsAtBind), "bounds", "`bind` wrote to its memory"),
    "steps out of order": (Plugin(faulty.RunsBackwards), "bounds", "before any step writes it"),
    "hidden memory": (Plugin(adding(faulty.allocates)), "managed_memory", "no allocator sees"),
    "race": (Plugin(faulty.SharesScratch), "threads", "as `async_execution` claims"),
    "stale weights": (Plugin(faulty.KeepsItsFirstWeights), "swaps", "still relies on the first"),
    "stale shapes": (Plugin(faulty.KeepsItsFirstShapes), "shapes", "shapes 3×131, 1×131, 37×131"),
    "false dtype": (Plugin(dtypes={"float32", "float16"}), "dtypes", "claims float16"),
    "false protection": (Plugin(protected_content=True), "protected_content", "`sources` lacks"),
    "false weights": (Plugin(faulty.NeedsStoredWeights), "non_const_weights", "must be stored"),
    "false sharing": (Plugin(faulty.SecretlyShadows), "sources", "`shared_sources` claims HOST"),
    "needs alignment": (Plugin(faulty.NeedsAlignedInputs), "imports", "1 elements into a page"),
    "offset ignored": (Plugin(region=faulty.IgnoresOffsets), "handles", "write of 1 bytes at off"),
    "map is lost": (Plugin(region=faulty.ForgetsToUnmap), "handles", "map and unmap of 64 bytes"),
}
ALLOCATORS = {
    faulty.Misaligns: "not aligned to the 64 bytes",
    faulty.Skimps: "too small",
    faulty.RepeatsItself: "already live",
    faulty.ScrubsTooMuch: "lost its contents when other blocks were freed",
    faulty.FailsToFree: "failed to free",
    faulty.KeepsItsDescriptors: "50 file descriptors stayed open",
}


def test_the_backend_that_the_faults_are_planted_in_passes():
    verdict = check_backend("suspect", plugin=Plugin())
    assert verdict.passed and verdict.complete, str(verdict)


@pytest.mark.parametrize("fault", BACKENDS)
def test_a_faulty_backend_fails_with_the_cause(fault):
    plugin, check, cause = BACKENDS[fault]
    verdict = check_backend("suspect", plugin=plugin, only=[check])
    assert not verdict
    assert cause in verdict.failures[0].detail


def test_a_backend_that_does_not_claim_to_overlap_runs_may_share_its_scratch():
    plugin = Plugin(faulty.SharesScratch, async_execution=False)
    (result,) = check_backend("suspect", plugin=plugin, only=["threads"]).results
    assert result.state == "passed", result.detail


@pytest.mark.parametrize("kind", [*ALLOCATORS, faulty.Mislabels])
def test_a_faulty_allocator_fails_with_its_name_and_the_cause(kind):
    cause = ALLOCATORS.get(kind, "though its source is DMA_BUF")
    with pytest.raises(ConformanceError, match=f"{kind.__name__}.*{cause}"):
        check_allocator(kind())


@pytest.mark.parametrize("kind", ALLOCATORS)
def test_a_faulty_default_allocator_fails_its_backend(kind):
    verdict = check_backend("suspect", plugin=Plugin(allocator=kind), only=["allocators"])
    assert ALLOCATORS[kind] in verdict.failures[0].detail


@pytest.mark.parametrize(
    "make",
    [
        MemfdAllocator,
        lambda: VaultAllocator(None),
        lambda: Limit(Pool(Guard(PageAllocator())), "64MiB"),
    ],
)
def test_a_sound_allocator_passes_and_gets_every_block_back(make):
    tracked = Track(make())
    check_allocator(tracked)
    assert tracked.stats.allocations == tracked.stats.frees > 0


def test_an_exception_while_a_backend_is_asked_about_a_node_names_the_case():
    class Careless(faulty.Sound):
        def why_not(self, node):
            return node.attributes["missing"]

    verdict = check_backend("suspect", plugin=Plugin(Careless), only=["operators"])
    assert verdict.failures[0].detail == "When offered a residual perceptron: KeyError: 'missing'"


def test_a_backend_with_only_operators_of_its_own_has_its_memory_checked_and_the_rest_skipped():
    own = type("Own", (faulty.Sound,), {"operators": {"acme.Blur": print}})
    verdict = check_backend("suspect", plugin=Plugin(own), only=["allocators", "dtypes", "bounds"])
    assert [result.state for result in verdict.results] == ["passed", "skipped", "skipped"]


@pytest.mark.parametrize(
    ("fault", "check", "cause"),
    [
        (
            "it remembers its weights' address",
            "swaps",
            "after a swap, it still relies on the first",
        ),
        ("there is no guard", "indices", "read outside a tensor.* A `Guard` must"),
        ("a guard always reports code 1", "indices", "should have blamed node 'gather1'"),
        ("min drops a NaN", "nests", "should be nan. It is Min of nan and 0.0"),
    ],
)
def test_a_faulty_generator_fails_with_the_cause(tmp_path, fault, check, cause):
    with c_plugin(tmp_path, *MUTANTS[fault]) as plugin:
        verdict = check_backend("c", plugin=plugin, only=[check], fail_fast=True)
    assert re.search(cause, verdict.failures[0].detail), str(verdict)


def test_a_stray_write_in_the_last_operator_is_found_however_slow_the_others_are(monkeypatch):
    def xor(a, b, *, out):
        np.logical_xor(a, b, out=out)
        np.lib.stride_tricks.as_strided(out.reshape(-1), (out.size + 1,))[-1] = True

    hours = itertools.count(step=3600)
    monkeypatch.setattr(_subject, "time", SimpleNamespace(monotonic=lambda: next(hours)))
    members = {"operators": {"Add": np.add, "Xor": xor}, "dtypes": ("float32", "bool")}
    plugin = Plugin(type("Late", (faulty.Sound,), members))
    (result,) = check_backend("suspect", plugin=plugin, only=["bounds"]).results
    assert result.failures[0].case.startswith("test_xor")
    assert "wrote past the end" in result.failures[0].detail
