"""Each operator against LiteRT, over its options."""

import numpy as np
import pytest

from moorage_tflite_format._operators import TRANSLATORS
from tests.support import ROOT
from tests.tflite_format.cases import CASES, build
from tests.tflite_format.files import assert_agree, litert

pytestmark = pytest.mark.filterwarnings("ignore::moorage.errors.FallbackWarning")
each_case = pytest.mark.parametrize("key", CASES)


def agrees(runtime, key, seed, backends):
    file = build(key, seed)
    content = file.stating_shapes() if seed % 2 and file.kernels != "xnnpack" else file.content()
    wanted = litert(content, file.feeds, file.kernels)
    if file.name == "TFLite_Detection_PostProcess":
        clear_unused_rows(file.rows_each, *wanted.values())
    with runtime.load(content, backends=backends) as network:
        try:
            assert_agree(network.run(file.feeds), wanted, share=file.share, steps=file.steps)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


def clear_unused_rows(rows_each, boxes, classes, scores, count):
    """LiteRT leaves junk in them."""
    used = np.arange(scores.shape[1]) < count[0] * rows_each
    for output in (boxes, classes, scores):
        output[0, ~used] = 0


def test_every_operator_has_a_case():
    assert {case.operator for case in CASES.values()} == set(TRANSLATORS)


@each_case
def test_an_operator_agrees_with_litert(runtime, key):
    for seed in range(len(CASES[key].dtypes) + 1):
        agrees(runtime, key, seed, ["reference"])


@pytest.mark.full
@each_case
def test_it_does_over_many_more_options(runtime, key):
    for seed in range(2, 36):
        agrees(runtime, key, seed, ["reference"])


@pytest.mark.full
@pytest.mark.parametrize("backend", ["cpu", "cl"])
@each_case
def test_it_does_on_the_compiled_backends(runtime, key, backend):
    for seed in range(3):
        agrees(runtime, key, seed, [backend, "reference"])


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs" / "tflite.md").read_text().split("| Family |")[1].split("\n\n")[0]
    rows = (line.split("|")[2] for line in table.splitlines()[2:])
    assert {name.strip() for row in rows for name in row.split(",")} == set(TRANSLATORS)
