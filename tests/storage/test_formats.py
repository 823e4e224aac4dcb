"""A file of each format that a release has written still opens, by being compiled again.

`data/format-1.moorage` is never written again. It is `SAMPLE`, with its weights in a side file,
compiled with `ARGUMENTS`.
"""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import moorage
from moorage.errors import InputError, RecompileWarning, UnsupportedError
from tests.storage.files import index_of
from tests.support.models import assert_close

FORMAT_1 = Path(__file__).parent / "data" / "format-1.moorage"
SAMPLE = """
<ir_version: 8, opset_import: ["" : 17], metadata_props: ["author" : "Moorage"]>
sample (float[1, 1, 1, 2] image, float[rows, 2] x, float[cols] z, float[2] bias, float[1, 2] sum)
    => (float[rows, 2] y, float[1, 2] next_sum, float[cols] minus)
    <float[2, 2] weights = {1, 2, 3, 4}, float[2] bias = {10, 20}> {
    pixels = Flatten(image)
    next_sum = Add(sum, pixels)
    product = MatMul(x, weights)
    shifted = Add(product, bias)
    y = Add(shifted, next_sum)
    minus = Neg(z)
}
"""
ARGUMENTS = {
    "backends": ["cpu"],
    "shapes": {"z": (range(2, 7, 2),)},
    "dims": {"rows": (1, 4)},
    "frames": {"image": moorage.Frame("gray", 2, 1, mean=1, scale=0.5)},
    "options": {"cpu": {"target": "sse4", "threads": 1, "winograd": False}},
    "overridable": ["bias"],
    "state": {"next_*": "*"},
    "planner": "greedy",
    "name": "sample",
    "concurrency": 2,
}


def test_format_1_opens_with_all_its_arguments(runtime):
    with pytest.raises(UnsupportedError, match="another version of Moorage"):
        runtime.load_compiled(FORMAT_1, strict=True)
    with pytest.warns(RecompileWarning, match="another version of Moorage"):
        network = runtime.load_compiled(FORMAT_1)
    assert (network.name, network.metadata) == ("sample", {"author": "Moorage"})
    feeds = {"image": np.uint8([3, 9]), "x": np.eye(2, dtype=np.float32), "z": np.ones(4, "f")}
    with network.state() as state:
        assert_close(state.run(feeds)["y"], np.float32([[12, 26], [14, 28]]))
        without_bias = feeds | {"bias": np.zeros(2, np.float32)}
        assert_close(state.run(without_bias)["y"], np.float32([[3, 10], [5, 12]]))
        with pytest.raises(InputError, match="2 to 6 by 2"):
            state.run(feeds | {"z": np.ones(3, np.float32)})
        with pytest.raises(InputError, match="1 to 4"):
            state.run(feeds | {"x": np.ones((5, 2), np.float32)})


def test_the_sample_is_what_this_release_makes_of_its_model(runtime, file):
    """In the parts that every release reads. New arguments may join those of the sample."""
    runtime.compile(onnx.parser.parse_model(SAMPLE), file, **ARGUMENTS)
    old, new = index_of(FORMAT_1), index_of(file)
    assert old["defaults"] == new["defaults"]
    assert (
        old["arguments"].pop("options")["cpu"].items() <= new["arguments"]["options"]["cpu"].items()
    )
    assert old["arguments"].items() <= new["arguments"].items()
