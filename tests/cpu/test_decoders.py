"""What a decoder repeats, as fused kernels."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.attention import attended, causal_feeds, shared_attention
from tests.support.decoders import FORMS, STATE, Oracle, decoder, feeds
from tests.support.models import Builder, assert_close, oracle, random_feeds


@pytest.fixture(
    scope="module",
    params=[(6, 2, 32, 32, False), (5, 1, 21, 7, True)],
    ids=["even", "ragged and guarded"],
)
def attending(request, runtime):
    model = shared_attention(*request.param)
    with runtime.load(model, backends=["cpu"]) as network:
        yield model, network, request.param[-1]


@settings(max_examples=25)
@given(
    st.integers(1, 2),
    st.integers(1, 9) | st.integers(1, 80),
    st.integers(1, 200),
    st.sampled_from([-np.inf, np.finfo(np.float32).min, -1e30]),
    st.booleans(),
)
def test_attention_over_shared_heads(attending, batch, queries, keys, hidden, blind):
    model, network, guarded = attending
    given = causal_feeds(model, batch, queries, keys, hidden, blind)
    expected = attended(given)
    assert_close(network.run(given)["y"], np.nan_to_num(expected) if guarded else expected, 1e-5)
    kernels = [step.label.split()[-1] for step in network.profile(given).steps]
    assert kernels[:3] == ["Attend", "PartialAttention", "Merge"]


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_is_fused_and_no_head_is_repeated(runtime, form):
    def labels(layers):
        model = decoder(form, layers)
        with runtime.load(model, backends=["cpu"], dims={"batch": 1}, state=STATE) as network:
            state, oracle, prompt = network.state(50), Oracle(model), list(range(40))
            assert_close(state.run(feeds(prompt, 0))["logits"], oracle.say(prompt))
            assert_close(state.run(feeds([1], 40))["logits"], oracle.say([1]))
            return Counter(step.label for step in state.profile(feeds([1], 41)).steps)

    layer = labels(2) - labels(1)
    kernels = Counter(label.split()[-1] for label in layer.elements())
    assert [kernels[name] for name in ("Normalise", "Rotate", "PartialAttention")] == [2, 2, 1], (
        layer
    )
    assert all("MatMul" in label for label in layer if "Expand" in label or "Sigmoid" in label)


@pytest.mark.parametrize("fault", ["tiled", "swapped halves", "another source"])
def test_lookalikes_are_not_mistaken(agrees, fault):
    g = Builder()
    x, other = g.input("x", (1, 2, 3, 8)), g.input("other", (1, 2, 3, 8))
    low, high = g.Slice(x, [0], [4], [3]), g.Slice(x, [4], [8], [3])
    if fault == "swapped halves":
        low, high = high, low
    source = other if fault == "another source" else x
    turned = g.Add(
        g.Mul(source, g.weight(3, 8)), g.Mul(g.Concat(g.Neg(high), low, axis=3), g.weight(3, 8))
    )
    normal = g.Div(source, g.Sqrt(g.Add(g.ReduceMean(g.Mul(turned, turned), axes=[-1]), 1e-5)))
    axis, counts = (1, [2, 1, 1, 1]) if fault == "tiled" else (2, [2, 1, 1])
    cache = g.Reshape(g.Expand(g.Unsqueeze(normal, [axis]), counts), [1, 4, 3, 8])
    value = g.Reshape(g.Expand(g.Unsqueeze(other, [axis]), counts), [1, 4, 3, 8])
    scores = g.MatMul(g.input("q", (1, 4, 2, 8)), g.Transpose(cache, perm=[0, 1, 3, 2]))
    agrees(g.model(y=g.MatMul(g.Softmax(scores), value)))


@pytest.mark.parametrize("merged", [(-1, 5, 8), (-1, 10, 8)], ids=["by head", "lookalike"])
def test_heads_that_are_repeated_twice_and_turned_between_reshapes(agrees, merged):
    g = Builder()

    def repeated(x, heads):
        return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [2, 1, 1]), [2, heads, 5, 8])

    key, value = (repeated(repeated(g.input(name, (2, 2, 5, 8)), 4), 8) for name in "kv")
    key = g.Reshape(g.Transpose(g.Reshape(key, merged), perm=[0, 2, 1]), [2, 8, 8, 5])
    y = g.MatMul(g.Softmax(g.MatMul(g.input("q", (2, 8, 1, 8)), key)), value)
    agrees(
        g.model(y=y), "Expand+Reshape+Transpose+MatMul+Softmax PartialAttention" * (merged[1] == 5)
    )


@pytest.mark.parametrize("groups", [2, 4])
def test_a_cache_of_float16_is_read_where_it_lies(runtime, groups):
    g = Builder()
    new = [
        g.input(name, (1, "new", 24 * n), np.float16)
        for name, n in zip("qkv", (4, groups, groups), strict=True)
    ]
    pasts = [g.input(f"past.{name}", (1, groups, "old", 24), np.float16) for name in "kv"]
    total = g.Cast(g.Gather(g.Shape(g.input("mask", (1, "all"), np.int64)), [1]), to=6)
    settings = {"num_heads": 4, "kv_num_heads": groups, "domain": "com.microsoft"}
    y, *presents = g.GroupQueryAttention(
        *new, *pasts, g.Sub(total, np.int32(1)), total, outputs=3, **settings
    )
    model = g.model(y=y, **dict(zip(("present.k", "present.v"), presents, strict=True)))
    with runtime.load(model, backends=["cpu"], state=STATE) as network:
        state = network.state(100)
        for count in (70, 1):
            given = random_feeds(model, new=count, all=state.length + count)
            expected = oracle(model, given | state.read())
            given = {name: given[name] for name in network.inputs}
            steps = state.copy().profile(given).steps
            assert_close(state.run(given)["y"], expected["y"], 2e-3)
        assert [step.label.split()[-1] for step in steps if step.label.startswith("Cast+")].count(
            "PartialAttention"
        ) == 1


def test_plain_run_needs_one_variant_for_an_empty_cache_and_a_full_one(runtime):
    model = decoder("grouped", 1)
    peer = Oracle(model)
    with runtime.load(model, backends=["cpu"]) as network:
        for tokens, past in (([1, 2, 3], 0), ([4], 3)):
            outputs = network.run(feeds(tokens, past) | peer.cache)
            assert_close(outputs["logits"], peer.say(tokens))
            assert_close(outputs["present.0.key"], peer.cache["past.0.key"])
        assert network.report().specialised == 0


def test_a_softmax_that_is_widened_stays_in_its_attention(agrees):
    g = Builder()
    query, key, value = (g.input(name, (1, 2, 3, 8), np.float16) for name in "qkv")
    scores = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    scores = g.Add(scores, g.input("mask", (3, 3), np.float16))
    y = g.MatMul(g.Cast(g.Softmax(g.Cast(scores, to=1)), to=10), value)
    agrees(g.model(y=y), "Cast+Softmax PartialAttention", tolerance=5e-3)
