"""Random graphs around the operators that take sequences, optionals or graphs.

Each function adds nodes to `graph`, gets inputs from `feed(array)`, and gives the outputs' names.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.support.operator_cases import I32, I64

GRAPHS = {}


def around(names):
    def register(function):
        GRAPHS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def sequence(d, graph, feed, count):
    if not count:
        return graph.SequenceEmpty()
    return graph.SequenceConstruct(*(feed(d.array([d.randint(0, 3), 2])) for _ in range(count)))


@around("SequenceAt SequenceInsert SequenceErase")
def by_position(d, op, graph, feed):
    inserts = op == "SequenceInsert"
    count = d.randint(1 - inserts, 3)
    position = feed(d.array(d.pick([], [1]), d.pick(I32, I64), -count, count - 1 + inserts))
    position = position if op == "SequenceAt" else d.pick(position, position, None)
    item = [feed(d.array([1, 2]))] if inserts else []
    before = sequence(d, graph, feed, count)
    return [graph.node(op, before, *item, position), before]


@around("SequenceConstruct SequenceEmpty SequenceLength")
def whole(d, op, graph, feed):
    items = sequence(d, graph, feed, 0 if op == "SequenceEmpty" else d.randint(1, 3))
    return [items, graph.SequenceLength(graph.SequenceInsert(items, feed(d.array([2]))))]


@around("SplitToSequence")
def split(d, op, graph, feed):
    shape = d.shape()
    axis = d.axis(shape)
    first = d.randint(0, shape[axis])
    sizes = d.pick(None, feed(np.array(d.randint(1, 4))), feed(I32([first, shape[axis] - first])))
    return [graph.SplitToSequence(feed(d.array(shape)), sizes, axis=axis, keepdims=d.pick(0, 1))]


@around("ConcatFromSequence")
def join(d, op, graph, feed):
    shape, new = d.shape(), d.pick(0, 1)
    items = graph.SequenceConstruct(*(feed(d.array(shape)) for _ in range(d.randint(1, 3))))
    return [graph.ConcatFromSequence(items, axis=d.axis(shape + [1] * new), new_axis=new)]


def typed(body, *outputs):
    """The body, with its outputs' types stated: pairs of a name and a shape, all of floats."""
    made = body.graph(*(name for name, _ in outputs))
    for value, (name, shape) in zip(made.output, outputs, strict=True):
        kind = TensorProto.BOOL if shape == "flag" else TensorProto.FLOAT
        value.CopyFrom(helper.make_tensor_value_info(name, kind, () if shape == "flag" else shape))
    return made


@around("SequenceMap")
def mapped(d, op, graph, feed):
    items, body = sequence(d, graph, feed, d.randint(0, 3)), graph.branch()
    total = body.Add(body.input("item", (None, 2)), body.input("other", None))
    outputs = typed(body, (total, None), (body.Neg(total), None))
    return graph.SequenceMap(items, d.pick(items, feed(d.array([2]))), body=outputs, outputs=2)


@around("Optional OptionalHasElement OptionalGetElement")
def optional(d, op, graph, feed):
    if op != "OptionalGetElement" and d.pick(True, False):
        empty = graph.Optional(type=helper.make_tensor_type_proto(TensorProto.FLOAT, [2]))
        return [graph.OptionalHasElement(empty)]
    value = d.pick(feed(d.array(d.shape())), sequence(d, graph, feed, d.randint(0, 2)))
    held = value if d.opset >= 18 and d.pick(True, False) else graph.Optional(value)
    return [graph.OptionalHasElement(held), graph.OptionalGetElement(held)]


@around("If")
def choice(d, op, graph, feed):
    x, then, other = feed(d.array(d.shape(2))), graph.branch(), graph.branch()
    branches = {
        "then_branch": typed(then, (then.Neg(x), None)),
        "else_branch": typed(other, (other.Abs(x), None)),
    }
    if d.opset >= 13 and d.pick(True, False):
        then, other = graph.branch(), graph.branch()
        branches["then_branch"] = then.graph(then.SequenceConstruct(x, x))
        branches["else_branch"] = other.graph(other.SequenceEmpty())
    return [graph.If(feed(d.array(d.pick([], [1]), bool)), **branches)]


@around("Loop")
def loop(d, op, graph, feed):
    shape, body = d.shape(d.randint(0, 2)), graph.branch()
    turn = body.Cast(body.input("turn", (), I64), to=TensorProto.FLOAT)
    body.input("going", (), bool)
    state = body.Add(body.input("state", shape), turn)
    picked = body.Gather(feed(d.array([4, 3])), "turn")
    going = body.Less(turn, d.pick(1.5, 2.5))
    stacked = [(body.Neg(state), shape), (picked, [3]), (body.Identity(turn), [])]
    outputs = typed(body, (going, "flag"), (state, shape), *stacked)
    trips = d.pick(None, feed(np.array(d.randint(-1, 3))), feed(np.array(0)))
    condition = d.pick(None, feed(np.array(True)), feed(np.array(False)))
    return graph.Loop(trips, condition, feed(d.array(shape)), body=outputs, outputs=4)


@around("Scan")
def scan(d, op, graph, feed):
    body, steps = graph.branch(), d.randint(0, 3)
    total = body.Add(body.input("total", (2,)), body.input("item", (2,)))
    options = {"body": typed(body, (total, [2]), (body.Neg(total), [2])), "num_scan_inputs": 1}
    if d.opset < 9:
        lengths = d.pick(None, feed(d.array([3], I64, 1, steps + 1)))
        inputs = lengths, feed(d.array([3, 2])), feed(d.array([3, steps + 1, 2]))
        return graph.Scan(*inputs, directions=[d.pick(0, 1)], outputs=2, **options)
    axis, least = d.pick(0, 1), -2 if d.opset >= 11 else 0
    options |= {"scan_input_axes": [axis], "scan_output_axes": [d.randint(least, 1)]}
    options |= {f"scan_{side}_directions": [d.pick(0, 1)] for side in ("input", "output")}
    items = d.array([2, steps] if axis else [steps, 2])
    return graph.Scan(feed(d.array([2])), feed(items), outputs=2, **options)
