"""One node, timed beside onnxruntime with other data in every run.

A node is its operator, a function from a random generator to its fed and its constant inputs, and
its attributes.
"""

import functools

import numpy as np
from onnx import helper, numpy_helper

from benchmarks import streams
from benchmarks.cpu import difference

SAMPLES = 4
"""How many different inputs the runs take turns with."""


def normal(random, shape):
    return random.standard_normal(shape, np.float32)


def model_of(op, fed, constants, attributes):
    def described(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    stored = [numpy_helper.from_array(array, f"c{at}") for at, array in enumerate(constants)]
    inputs = [described(f"x{at}", array) for at, array in enumerate(fed)]
    results = ["y", "indices"] if op == "TopK" else ["y"]
    node = helper.make_node(op, [each.name for each in inputs + stored], results, **attributes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], op, inputs, outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def timed(name, node, limit, count, runtime, given):
    (op, inputs, attributes), random = node, np.random.default_rng(0)
    samples = [inputs(random) for _ in range(SAMPLES)]
    model = model_of(op, *samples[0], attributes).SerializeToString()
    feeds = [{f"x{at}": array for at, array in enumerate(fed)} for fed, _ in samples]

    def work(run):
        return (run(feeds[turn % SAMPLES]) for turn in range(given.count or count))

    with runtime.load(model, backends=[given.backend]) as network:
        ours, theirs = streams.Side(network.run), streams.peer(model)
        pairs = streams.in_turns((ours, theirs), work)
        error = max(difference(a.values(), b.values()) for a, b in pairs)
    shapes = " and ".join("×".join(map(str, array.shape)) for array in samples[0][0][:2])
    title = f"{op} of {shapes} ({name.partition('/')[2]})"
    return streams.row(title, ours.times, theirs.times, limit, error)


def timed_cases(nodes, limit, count):
    """For `cases.run`. Each of the `nodes`, by name, runs `count` times."""
    return {name: functools.partial(timed, name, nodes[name], limit, count) for name in nodes}
