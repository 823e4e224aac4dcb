"""Runs one network over a stream of shapes, beside a fresh load of each shape as fixed."""

import random

import numpy as np
import onnx

from moorage.errors import InputError, ModelError
from moorage.plugins import Tensor
from moorage.symbolic import Evaluator
from tests.support.models import assert_close

_FURTHEST_EDGE = 40


def opened(model, dice):
    """The model with most axes of its inputs open, and the size that each name had.

    Equal sizes mostly get one name, so that they still fit each other when they change.
    """
    copy, sizes = onnx.ModelProto(), {}
    copy.CopyFrom(model)
    closed = {size for size in range(40) if dice.random() < 0.25}
    for value in (each for each in copy.graph.input if each.name.startswith("x")):
        for dim in value.type.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value not in closed:
                size = dim.dim_value
                dim.dim_param = f"n{size}" if dice.random() < 0.8 else f"own{len(sizes)}"
                sizes[dim.dim_param] = size
    return copy, sizes


def with_settings_fed(model, feeds):
    """The model with its small int64 constants as inputs, whose values may then decide shapes."""
    copy, fed = onnx.ModelProto(), dict(feeds)
    copy.CopyFrom(model)
    for stored in list(copy.graph.initializer):
        if stored.data_type == onnx.TensorProto.INT64 and all(stored.dims):
            fed[stored.name] = onnx.numpy_helper.to_array(stored)
            info = onnx.helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims)
            copy.graph.input.append(info)
            copy.graph.initializer.remove(stored)
    return copy, fed


class Stream:
    def __init__(self, runtime, backend, model, feeds, seed):
        self.runtime, self.backend, self.feeds = runtime, backend, feeds
        self.dice = random.Random(seed)
        self.model, self.sizes = opened(model, self.dice)
        self.network = runtime.load(self.model, backends=[backend])
        self.ran = 0

    def check(self, count):
        """The first shape, and then others. Some are 0, some 1, and some at a condition's edge."""
        with self.network:
            sizes = self.sizes
            self.compare(self.resized(sizes))
            for _ in range(count if sizes else 0):
                name = self.dice.choice(list(sizes))
                options = [0, 1, sizes[name] + 1, 2 * sizes[name] + 3, *self.edges(sizes, name)]
                changed = sizes | {name: self.dice.choice(options)}
                sizes = changed if self.compare(self.resized(changed)) and changed[name] else sizes
        return self.ran

    def resized(self, sizes):
        """The first feeds, repeated or cut to these sizes."""
        return {
            name: np.resize(array, [sizes.get(dim, size) for dim, size in self._axes(name, array)])
            for name, array in self.feeds.items()
        }

    def _axes(self, name, array):
        return zip(self.network.inputs[name].shape, array.shape, strict=True)

    def edges(self, sizes, name):
        """The sizes on both sides of each place where the latest variant stops holding."""
        matches, start = self.network._executor.last.matches, self.network._executor.compiled.start
        if not matches:
            return []
        variant, verdicts = matches[0].variant, []
        holds = Evaluator.of_domain(variant.domain)
        for size in range(_FURTHEST_EDGE):
            feeds = self.resized(sizes | {name: size})
            form, symbols = start.symbols(
                {key: Tensor.of(key, each) for key, each in feeds.items()}
            )
            verdicts.append(form == variant.form and holds(symbols))
        flips = [at for at in range(1, _FURTHEST_EDGE) if verdicts[at] != verdicts[at - 1]]
        return [size for at in flips[:4] for size in (at - 1, at)]

    def compare(self, feeds):
        """Both give the same results, or both refuse. Returns whether they ran."""
        shapes = {name: array.shape for name, array in feeds.items()}
        try:
            with self.runtime.load(self.model, backends=[self.backend], shapes=shapes) as fixed:
                expected = fixed.run(feeds)
        except (InputError, ModelError) as error:
            expected, refusal = None, str(error)
        try:
            try:
                found = self.network.run(feeds)
            except InputError as error:
                assert expected is None, error
                assert "<size" not in str(error)
                return False
            if expected is None:
                # A fixed load also checks dead nodes, and asks onnx about some. And a batch
                # normalisation that became a Mul lets a single channel broadcast.
                lenient = (
                    "does not fit its inputs" in refusal or "BatchNormalization node" in refusal
                )
                live = (repr(placed.node) for placed in self.network.report().placement)
                assert lenient or not any(n in refusal for n in live), refusal
                return False
            assert_close(found, expected)
        except Exception as error:
            error.add_note(f"The shapes were {shapes}.")
            raise
        self.ran += 1
        return True
