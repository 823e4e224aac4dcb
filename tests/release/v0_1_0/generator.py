"""A code generator as it could be written against 0.1.0. NumPy runs its nests and tasks.

Its `claim` takes whatever it is offered. It asserts that it meets only what 0.1.0 could give it.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import moorage
from moorage.plugins import Capabilities
from moorage.plugins import compiler as c
from tests.release.v0_1_0.vocabulary import DTYPES, FUNCTIONS, TASKS, check_anchor, check_plain

MOORAGE_API_VERSION = 1
FLOAT32 = np.dtype(np.float32)


class Plugin:
    """`terms` are those of every claim. With `pack`, weights are stored back to front."""

    def __init__(self, pack=True, **terms):
        self.pack, self.terms, self.tasks = pack, terms, set()

    @moorage.hookimpl
    def moorage_backends(self):
        return [Generator(self)]

    @moorage.hookimpl
    def moorage_capabilities(self):
        return Capabilities(dtypes=DTYPES, managed_memory=False, non_const_weights=True)


class Generator(c.Compiler):
    id = "generator"

    def __init__(self, plugin):
        self.plugin = plugin

    def claim(self, anchor, options):
        check_anchor(anchor)
        packed = anchor.constant and self.plugin.pack
        packing = c.Packing((math.prod(anchor.weights),), anchor.weights) if packed else None
        return c.Claim(packing=packing, **self.plugin.terms)

    def pack_weights(self, note, weights):
        assert (weights.shape, weights.dtype) == (note, FLOAT32)
        return weights.ravel()[::-1]

    def launches(self, task, options):
        assert type(task) in TASKS
        check_plain(task)
        check_promises(task, c.Claim(**self.plugin.terms))
        self.plugin.tasks.add(type(task))
        inputs = tuple(view.buffer for view in views(task)[1:])
        size = {"raw": 4 * math.prod(task.output.shape)}
        finish = ("output", "raw", *task.epilogue.buffers)
        return [
            c.Launch(kernel=(compute, task), buffers=("raw", *inputs), temporaries=size),
            c.Launch(kernel=(store, task), buffers=finish, in_place=task.epilogue.residuals),
        ]

    def bind(self, program, memory):
        check_plain(tuple(program.buffers.values()))
        for step in program.steps:
            call = step.data
            assert type(call) is c.Launch
            assert {*call.buffers} <= {*step.reads, *step.writes, *step.scratch}
            assert all(type(number) is int for number in (*call.arguments, *call.offsets))
            check_plain(call.kernel if type(call.kernel) is c.Nest else call.kernel[1])
        calls = [(step.data, step.data.spans(memory)) for step in program.steps]

        def run():
            with np.errstate(all="ignore"):
                for call, spans in calls:
                    launch(call, spans)
            if status := program.data.status:
                status.check(memory[status.buffer].array((), np.int32).item())

        return run


def launch(call, spans):
    if isinstance(call.kernel, c.Nest):
        pairs = zip(spans, call.kernel.operands, strict=True)
        run_nest(call.kernel, call.arguments, [flat(span, dtype) for span, dtype in pairs])
    else:
        function, task = call.kernel
        function(task, *(flat(span, FLOAT32) for span in spans))


def flat(span, dtype):
    return span.array((span.size // dtype.itemsize,), dtype)


def run_nest(nest, arguments, buffers):
    assert len(arguments) == nest.arguments
    assert nest.rank and all(arguments[: nest.rank])
    extents = arguments[: nest.rank]
    grids = np.ndindex(*extents) if nest.serial else [np.indices(extents, sparse=True)]
    for grid in grids:
        frame = Frame(arguments, buffers, dict(enumerate(map(np.asarray, grid))), {})
        frame.run(nest.body)
        where, value = np.broadcast_arrays(frame.address(nest.store), frame.values[nest.result])
        assert value.dtype == buffers[0].dtype
        buffers[0][where] = value


class Frame:
    """The values of one body, for all points at once."""

    def __init__(self, arguments, buffers, counters, values):
        self.arguments, self.buffers = arguments, buffers
        self.counters, self.values = counters, values

    def run(self, body):
        for each in body:
            assert each.id not in self.values
            assert set(each.varies) <= set(self.counters)
            self.values[each.id] = np.asarray(self.value(each)).astype(each.dtype)

    def value(self, each):
        match each:
            case c.Number():
                return np.array(each.value, each.dtype)
            case c.Argument():
                return self.arguments[each.position]
            case c.Counter():
                return self.counters[each.loop]
            case c.Given():
                return self.buffers[0 if each.operand is None else each.operand + 1]
            case c.Read():
                return self.buffers[each.operand][self.address(each.address)]
            case c.Apply():
                return FUNCTIONS[each.function](*(self.values[arg] for arg in each.args))
            case c.Guard():
                index = self.values[each.index]
                inside = (index >= 0) & (index < self.values[each.bound])
                if not inside.all():
                    self.buffers[each.status][0] = self.arguments[each.code]
                return np.where(inside, index, 0)
        return self.fold(each)

    def fold(self, fold):
        result = identity(fold)
        for point in np.ndindex(*(self.arguments[loop] for loop in fold.loops)):
            counters = self.counters | dict(zip(fold.loops, point, strict=True))
            inner = Frame(self.arguments, self.buffers, counters, dict(self.values))
            inner.run(fold.body)
            term = inner.values[fold.result]
            result = FUNCTIONS[fold.function](result, term)
        return result

    def address(self, address):
        offset = np.int64(0 if address.base is None else self.arguments[address.base])
        for loop, stride in address.strides:
            offset = offset + self.counters[loop] * (
                1 if stride is None else self.arguments[stride]
            )
        if address.computed is not None:
            offset = offset + self.values[address.computed]
        assert offset.min() >= 0
        return offset


def identity(fold):
    kind = fold.dtype.kind
    if kind in "iu":
        low, high = np.iinfo(fold.dtype).min, np.iinfo(fold.dtype).max
    else:
        low, high = (False, True) if kind == "b" else (-np.inf, np.inf)
    return np.array({"add": 0, "mul": 1, "min": high, "max": low}[fold.function], fold.dtype)


def views(task):
    names = ("output", "input", "weights", "query", "key", "value", "mask")
    return [view for name in names if (view := getattr(task, name, None))]


def strided(view, buffer):
    if not view.strides:
        return buffer[: math.prod(view.shape)][::-1].reshape(view.shape)
    assert min(view.strides) >= 0 or (view.buffer, len(view.shape)) == ("weights", 4)
    assert np.dot(np.subtract(view.shape, 1), view.strides) < len(buffer)
    return as_strided(buffer, view.shape, [4 * stride for stride in view.strides])


def dense(shape, layout="row_major"):
    if layout == "channels_last":
        _, channels, rows, columns = shape
        return (rows * columns * channels, 1, columns * channels, channels)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_promises(task, claim):
    assert all(0 not in view.shape for view in views(task))
    assert claim.epilogue or len(task.epilogue.body) == 1
    output = task.output
    match task:
        case c.Convolution() | c.Pool():
            layouts = ("row_major", "channels_last") if claim.reads == "any" else (claim.reads,)
            assert task.input.strides in [dense(task.input.shape, each) for each in layouts]
            if (
                claim.wide_output
                and claim.writes == "channels_last"
                and not task.epilogue.residuals
            ):
                output = replace(output, shape=(1, output.strides[3], *output.shape[2:]))
            assert output.strides == dense(output.shape, claim.writes)
        case c.MatMul():
            assert output.strides == dense(output.shape)
            assert all(1 in v.strides[1:] for v in (task.input, task.weights) if v.strides)
            assert task.weights.strides or task.input.strides[1:] == dense(task.input.shape)[1:]
        case c.Attention():
            assert all(view.strides[3] == 1 for view in views(task))
        case _:
            assert task.input.strides == output.strides == dense(output.shape)


def compute(task, raw, *buffers):
    arrays = itertools.starmap(strided, zip(views(task)[1:], buffers, strict=True))
    result = KERNELS[type(task)](task, *arrays)
    assert result.shape == task.output.shape
    raw[: result.size] = result.ravel()


def store(task, output, raw, *buffers):
    shape, images = task.output.shape, isinstance(task, c.Convolution | c.Pool)
    given = [raw[: math.prod(shape)].reshape(shape)]
    for kind, buffer in zip(task.epilogue.extras, buffers, strict=True):
        channels = buffer[: shape[1], None, None] if images else buffer[: shape[-1]]
        full = kind == "full" and strided(task.output, buffer)
        given.append({"scalar": buffer[0], "channel": channels, "full": full}[kind])
    frame = Frame((), given, {}, {})
    frame.run(task.epilogue.body)
    strided(task.output, output)[...] = frame.values[task.epilogue.result]


def windows(window, image, padding):
    """[N, C, OH, OW, KH, KW]."""
    pads = [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    spans = [(k - 1) * gap + 1 for k, gap in zip(window.kernel, window.dilations, strict=True)]
    taps = sliding_window_view(np.pad(image, pads, constant_values=padding), spans, (2, 3))
    return taps[(..., *(slice(None, None, step) for step in window.strides + window.dilations))]


def convolve(task, image, weights):
    groups = np.split(windows(task.window, image, 0), task.groups, 1)
    pairs = zip(groups, np.split(weights, task.groups), strict=True)
    parts = [np.tensordot(taps, filters, ((1, 4, 5), (1, 2, 3))) for taps, filters in pairs]
    return np.concatenate(parts, 3).transpose(0, 3, 1, 2)


def pool(task, image):
    window = task.window
    if task.function == "max":
        return windows(window, image, -np.inf).max((4, 5))
    ones = np.ones_like(image)
    if task.function == "padded_mean":
        pads = zip(window.before, np.subtract(window.after, window.overhang), strict=True)
        ones = np.pad(ones, [(0, 0), (0, 0), *pads], constant_values=1)
        window = replace(window, before=(0, 0), after=window.overhang)
    return windows(task.window, image, 0).sum((4, 5)) / windows(window, ones, 0).sum((4, 5))


def softmax(task, rows):
    powers = np.exp(rows - rows.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def normalise(task, rows):
    spread = np.sqrt(rows.var(-1, keepdims=True) + task.epsilon)
    return (rows - rows.mean(-1, keepdims=True)) / spread


def attend(task, query, key, value, mask=0):
    return softmax(task, task.scale * query @ key.swapaxes(2, 3) + mask) @ value


KERNELS = {
    c.Attention: attend,
    c.Convolution: convolve,
    c.LayerNorm: normalise,
    c.MatMul: lambda task, left, right: left @ right,
    c.Pool: pool,
    c.Softmax: softmax,
}
