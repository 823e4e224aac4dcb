"""Damages valid models in seeded ways, and loads and runs each under caps on time and memory.

`python -m tests.models.mutations FIRST LAST BACKEND,...` prints a line for each seed.
"""

import random
import resource
import signal
import sys
import traceback
import warnings

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

import moorage
from tests.models import random_graphs
from tests.support import operator_cases
from tests.support.models import Builder

SECONDS = 20
"""Of processor time for each model, so that a busy machine does not fail the test."""
ADDRESS_SPACE = 4 << 30

NUMBERS = [0, 1, -1, 2, 3, 5, -7, 64, 1000, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
TEXTS = ["", "x0", "nowhere", 'a"; }\n\0', "Relu", "Add", "Conv", "Reshape", "Gather", "If", "Loop"]


def with_control_flow():
    graph = Builder()
    x = graph.input("x0", (2, 3))
    body = graph.branch()
    turn, going = body.input("turn", (), np.int64), body.input("going", (), bool)
    total = body.Add(body.input("total", (2, 3)), body.Gather(body.weight(4, 3), turn))
    x = graph.Loop(3, None, x, body=body.graph(body.Identity(going), total))
    then, other = graph.branch(), graph.branch()
    y = graph.If(
        graph.Less(graph.ReduceSum(x, keepdims=0), 0.0),
        then_branch=then.graph(then.Twice(x, domain="own")),
        else_branch=other.graph(other.Cast(other.NonZero(x), to=onnx.TensorProto.FLOAT)),
    )
    model = graph.model(y=y)
    nodes = [onnx.helper.make_node("Add", ["a", "a"], ["b"])]
    function = onnx.helper.make_function("own", "Twice", ["a"], ["b"], nodes, model.opset_import)
    model.functions.append(function)
    return model, {"x0": np.ones((2, 3), np.float32)}


def mutant(seed):
    """A damaged model as bytes, and the feeds of the model that it was."""
    dice = random.Random(seed)
    if seed % 5 == 0:
        model, feeds = with_control_flow()
    elif seed % 5 < 3:
        model, feeds = random_graphs.draw(seed)
    else:
        model, feeds = operator_cases.draw(dice.choice(sorted(operator_cases.CASES)), seed)
    if dice.random() < 0.25:
        return _scramble(bytearray(model.SerializeToString()), dice), feeds
    if dice.random() < 0.3:
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim[:1]:
                dim.dim_param = "n"
    for _ in range(dice.choice([1, 1, 2])):
        _edit(*dice.choice(list(_fields(model))), dice)
    return model.SerializeToString(), feeds


def _scramble(content, dice):
    for _ in range(dice.randint(1, 3)):
        place = dice.randrange(len(content))
        content[place : place + dice.choice([0, 1, 1, 1, 9])] = dice.randbytes(1)
    return bytes(content)


def _fields(message):
    """Every field that is set. Those that decide sizes come several times, to be hit more often."""
    for field, value in message.ListFields():
        yield from [(message, field)] * (6 if field.name in ("i", "ints", "raw_data") else 1)
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _fields(inner)


def _edit(message, field, dice):
    value = getattr(message, field.name)
    if field.is_repeated:
        place, action = dice.randrange(len(value)), dice.choice(["drop", "repeat", "set", "set"])
        if action == "drop":
            del value[place]
        elif action == "repeat" or field.message_type:
            value.append(value[place])
        else:
            value[place] = _other(field, value[place], dice)
    elif field.message_type:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _other(field, value, dice))


def _other(field, value, dice):
    if field.enum_type:
        return dice.choice(field.enum_type.values).number
    if isinstance(value, bytes):
        place = 8 * dice.randint(0, max(0, len(value) // 8 - 1))
        return value[:place] + np.int64(dice.choice(NUMBERS)).tobytes() + value[place + 8 :]
    if isinstance(value, float):
        return dice.choice([0.0, -1.0, 1e30, np.inf, np.nan])
    if field.type == FieldDescriptor.TYPE_INT32:
        return dice.randrange(-1, 30)
    return dice.choice(TEXTS if isinstance(value, str) else NUMBERS)


def outcome(runtime, backends, seed, mutant=mutant):
    content, feeds = mutant(seed)
    try:
        limits = {"reference": {"max_turns": 10_000}}
        with runtime.load(content, backends=backends, options=limits) as network:
            network.run(feeds)
    except moorage.MoorageError as error:
        return f"refused {type(error).__name__}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"stray {error!r:.200} at {place.filename}:{place.lineno}"
    return "ran"


def main(first, last, backends, mutant=mutant):
    warnings.simplefilter("ignore", moorage.errors.FallbackWarning)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    with moorage.Runtime() as runtime:
        for seed in range(int(first), int(last)):
            signal.setitimer(signal.ITIMER_PROF, SECONDS)  # Its signal ends the process.
            print(seed, outcome(runtime, backends.split(","), seed, mutant), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
