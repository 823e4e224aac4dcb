"""A code generator that generates none: NumPy runs its nests and tasks.

It asserts all that the compiler promises to backends.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from moorage.plugins import compiler as c
from moorage.testing import run_epilogue, run_nest
from tests.support.backends import HostPlugin

KINDS = (c.Attention, c.Convolution, c.LayerNorm, c.MatMul, c.Pool, c.Softmax)
FLOAT32 = np.dtype(np.float32)


class NumPyGenerator(c.Compiler):
    """`terms` are those of every claim. With `pack`, weights are stored back to front."""

    id = "numpy"

    def __init__(self, kinds=KINDS, pack=True, decline=False, **terms):
        self.kinds, self.packs, self.declines, self.terms = kinds, pack, decline, terms
        self.programs = []

    def claim(self, anchor, options):
        if anchor.kind not in self.kinds:
            return None
        packed = anchor.constant and self.packs and not self.declines
        packing = c.Packing((math.prod(anchor.weights),), anchor.weights) if packed else None
        return c.Claim(packing=packing, **self.terms)

    def pack_weights(self, note, weights):
        assert (weights.shape, weights.dtype) == (note, FLOAT32)
        return weights.ravel()[::-1]

    def launches(self, task, options):
        if self.declines:
            return None
        check_promises(task, c.Claim(**self.terms))
        inputs = tuple(view.buffer for view in views(task)[1:])
        size = {"raw": 4 * math.prod(task.output.shape)}
        finish = ("output", "raw", *task.epilogue.buffers)
        return [
            c.Launch(kernel=(compute, task), buffers=("raw", *inputs), temporaries=size),
            c.Launch(kernel=(store, task), buffers=finish, in_place=task.epilogue.residuals),
        ]

    def bind(self, program, memory):
        self.programs.append(program)

        def run():
            with np.errstate(all="ignore"):
                for step in program.steps:
                    assert {*step.data.buffers} <= {*step.reads, *step.writes, *step.scratch}
                    launch(step.data, step.data.spans(memory))
            if status := program.data.status:
                status.check(memory[status.buffer].array((), np.int32).item())

        return run


def generator_plugin(**settings):
    return HostPlugin(lambda: NumPyGenerator(**settings))


def nests(program):
    """The steps that are nests."""
    return [step for step in program.steps if isinstance(step.data.kernel, c.Nest)]


def tasks(program):
    kernels = (step.data.kernel for step in program.steps)
    return [kernel[1] for kernel in kernels if isinstance(kernel, tuple) and kernel[0] is compute]


def launch(call, spans):
    if isinstance(call.kernel, c.Nest):
        check_nest(call.kernel, call.arguments)
        pairs = zip(spans, call.kernel.operands, strict=True)
        run_nest(call.kernel, call.arguments, [flat(span, dtype) for span, dtype in pairs])
    else:
        function, task = call.kernel
        given = (line for line in task.epilogue.body if isinstance(line, c.Given))
        extras = {line.operand: line.dtype for line in given if line.operand is not None}
        if function is compute:
            dtypes = [FLOAT32, *(view.dtype for view in views(task)[1:])]
        else:
            dtypes = [task.output.dtype, FLOAT32, *(extras[at] for at in sorted(extras))]
        function(task, *itertools.starmap(flat, zip(spans, dtypes, strict=True)))


def flat(span, dtype):
    return span.array((span.size // dtype.itemsize,), dtype)


def check_nest(nest, arguments):
    assert nest.rank and all(arguments[: nest.rank])
    defined = check_body(nest.body, {}, set(range(nest.rank)))
    assert defined[nest.result] == nest.operands[0]


def check_body(body, outside, loops):
    defined = dict(outside)
    for each in body:
        assert each.id not in defined
        assert set(each.varies) <= loops
        if isinstance(each, c.Fold):
            assert each.result in check_body(each.body, defined, loops | set(each.loops))
        defined[each.id] = each.dtype
    return defined


def views(task):
    names = ("output", "input", "weights", "query", "key", "value", "mask")
    return [view for name in names if (view := getattr(task, name, None))]


def strided(view, buffer):
    if not view.strides:
        return buffer[: math.prod(view.shape)][::-1].reshape(view.shape)
    assert min(view.strides) >= 0 or (view.buffer, len(view.shape)) == ("weights", 4)
    assert np.dot(np.subtract(view.shape, 1), view.strides) < len(buffer)
    return as_strided(buffer, view.shape, [buffer.itemsize * stride for stride in view.strides])


def dense(shape, layout="row_major"):
    if layout == "channels_last":
        _, channels, rows, columns = shape
        return (rows * columns * channels, 1, columns * channels, channels)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_promises(task, claim):
    assert all(0 not in view.shape for view in views(task))
    assert claim.epilogue or len(task.epilogue.body) == 1
    assert task.epilogue.dtype == task.output.dtype
    assert claim.reads_float16 or all(view.dtype == FLOAT32 for view in views(task)[1:])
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
    result = KERNELS[type(task)](task, *(np.asarray(array, FLOAT32) for array in arrays))
    assert result.shape == task.output.shape
    raw[: result.size] = result.ravel()


def store(task, output, raw, *buffers):
    shape, images = task.output.shape, isinstance(task, c.Convolution | c.Pool)
    given = [raw[: math.prod(shape)].reshape(shape)]
    for kind, buffer in zip(task.epilogue.extras, buffers, strict=True):
        channels = buffer[: shape[1], None, None] if images else buffer[: shape[-1]]
        full = kind == "full" and strided(task.output, buffer)
        given.append({"scalar": buffer[0], "channel": channels, "full": full}[kind])
    strided(task.output, output)[...] = run_epilogue(task.epilogue, given[0], given[1:])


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
