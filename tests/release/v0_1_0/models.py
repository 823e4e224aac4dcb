"""Small models with open sizes, and onnxruntime's results for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

IMAGES = """
    images (float[n, 3, h, w] x, float[8, 3, 3, 3] w1, float[8] b1, float[8, 1, 3, 3] w2,
            float[8, 4, 2, 2] w3, float[5, 4] w4, float[5] b4) => (float[n, 5] y)
    <float[4] scales = {1, 1, 2, 2}> {
        first = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        active = Relu(first)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        second = Conv <pads = [1, 1, 1, 1], group = 8> (pooled, w2)
        joined = Add(second, pooled)
        normal = InstanceNormalization(joined, b1, b1)
        larger = Resize(normal, , scales)
        spread = ConvTranspose <strides = [2, 2]> (larger, w3)
        means = GlobalAveragePool(spread)
        flat = Flatten(means)
        logits = Gemm <transB = 1> (flat, w4, b4)
        y = Softmax(logits)
    }
"""
TEXT = """
    text (int64[n, s] x, float[20, 8] w0, float[8, 8] w1, float[8, 8] w2, float[8] b1)
    => (float[n, 8] y)
    <int64[1] first = {0}, int64[1] third = {2}, int64[2] heads = {2, 4}, float scale = {0.5}> {
        embedded = Gather(w0, x)
        normal = LayerNormalization(embedded, b1, b1)
        shape = Shape(normal)
        leading = Slice(shape, first, third)
        split = Concat <axis = 0> (leading, heads)
        q0 = MatMul(normal, w1)
        k0 = MatMul(normal, w2)
        q1 = Reshape(q0, split)
        k1 = Reshape(k0, split)
        q = Transpose <perm = [0, 2, 1, 3]> (q1)
        k = Transpose <perm = [0, 2, 3, 1]> (k1)
        v = Transpose <perm = [0, 2, 1, 3]> (k1)
        scores = MatMul(q, k)
        scaled = Mul(scores, scale)
        shares = Softmax(scaled)
        mixed = MatMul(shares, v)
        turned = Transpose <perm = [0, 2, 1, 3]> (mixed)
        merged = Reshape(turned, shape)
        bent = Erf(merged)
        y = ReduceMean <axes = [1], keepdims = 0> (bent)
    }
"""
LONG_SUMS = """
    sums (float[n, s] x) => (float[n, 1] y) { y = ReduceMean <axes = [1]> (x) }
"""
QUANTISED = """
    quantised (float[n, 16] x, int8[16, 6] w1) => (float[n, 6] y) {
        levels, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(levels, w1, zero)
        wide = Cast <to = 1> (sums)
        y = Mul(wide, scale)
    }
"""
PERCEPTRON = """
    perceptron (float[n, 6] x, float[6, 9] w1, float[9] b1, float[9, 4] w2) => (float[n, 4] y) {
        product = MatMul(x, w1)
        biased = Add(product, b1)
        active = LeakyRelu <alpha = 0.1> (biased)
        bent = Sigmoid(active)
        y = MatMul(bent, w2)
    }
"""


def model_of(text):
    """Every input but the first becomes a weight, with seeded values."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    random = np.random.default_rng(0)
    for value in model.graph.input[1:]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        weight = random.standard_normal(shape) * (0.4 if dtype.kind == "f" else 20)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weight.astype(dtype), value.name)
        )
    del model.graph.input[1:]
    return model


def check(network, model, *shapes):
    """The one network gives onnxruntime's result for each shape in turn."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for seed, shape in enumerate(shapes):
        random, dtype = np.random.default_rng(seed), network.inputs["x"].dtype
        x = random.integers(0, 20, shape) if dtype == np.int64 else random.random(shape, dtype)
        (expected,) = session.run(None, {"x": x})
        found = network.run({"x": x})["y"]
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
