"""A file's metadata, and runs that ask for only some outputs."""

import itertools
import tracemalloc

import numpy as np
import onnx.parser
import pytest

from moorage.errors import InputError

HEAD = '<ir_version: 8, opset_import: ["" : 17], metadata_props: ["alphabet": "ab", "by": "me"]>'
STAGED = onnx.parser.parse_model(f"""{HEAD}
    staged (float[n] x)
    => (float[n] x, float[n] early, int64[1] size, bool rising, float[n] late) {{
        early = Neg(x)
        size = Shape(x)
        sum = ReduceSum<keepdims=0>(x)
        least = ReduceMin<keepdims=0>(early)
        rising = Greater(sum, least)
        late = If(rising) <then_branch = a () => (float[n] p) {{ p = Mul(early, early) }},
                           else_branch = b () => (float[n] q) {{ q = Identity(early) }}>
    }}""")
WIDE = onnx.parser.parse_model(f"""{HEAD}
    wide (float[n] x) => (float[n] large, float small)
    {{ large = Neg(x) small = ReduceSum<keepdims=0>(large) }}""")


def test_the_metadata_is_a_copy_of_the_files(runtime):
    network = runtime.load(WIDE.SerializeToString().replace(b"\x02me", b"\x02m\xff"))
    network.metadata.clear()
    assert network.metadata == {"alphabet": "ab", "by": "m\ufffd"}


@pytest.mark.parametrize("sign", [1, -1])
def test_any_choice_of_outputs_has_the_values_of_a_whole_run(runtime, sign):
    network, feeds = runtime.load(STAGED), {"x": np.float32([1, 2, 3]) * sign}
    whole = network.run(feeds)
    for names in (*itertools.permutations(whole, 2), *itertools.combinations(whole, 1), ()):
        for found in network.run(feeds, names), network.submit(feeds, outputs=names).result():
            assert [(k, v.tolist()) for k, v in found.items()] == [
                (name, whole[name].tolist()) for name in names
            ]


def test_an_output_that_is_not_asked_for_is_not_copied(runtime):
    network, feeds = runtime.load(WIDE), {"x": np.ones(1 << 20, np.float32)}
    network.run(feeds)
    tracemalloc.start()
    try:
        assert network.run(feeds, ["small"])["small"] == -(1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(["smal"], "Did you mean 'small'"), ("small", "a list"), ([[]], "Unkn")],
)
def test_a_wrong_choice_is_refused(runtime, outputs, message):
    with pytest.raises(InputError, match=message):
        runtime.load(WIDE).run({"x": np.ones(1, np.float32)}, outputs)
