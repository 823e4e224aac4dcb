"""Chooses the convolutions whose weights get Winograd's transform, within a budget of bytes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from moorage.plugins import Subgraph, Tensor
from moorage.plugins.compiler import Anchor, Storage, anchors
from moorage_cpu._kernels.winograd import MAX_CHANNELS
from moorage_cpu._kernels.work import ceil_div

_BUDGET = 0.19
"""The share that transforms may add to the weights. With the padding of panels, it is a fifth."""
_MIN_PATCHES = 24
"""With fewer, a product waits for its weights to come from memory."""
_TRANSFORM_COST = 14
"""What transforming a channel costs, as a number of the other side's channels to multiply."""


class Layer(NamedTuple):
    """3×3 convolutions with stride 1 that are alike. A side is None if it is symbolic."""

    filters: int
    channels: int
    height: int | None
    width: int | None
    bits: int
    """Those of each weight, if it is not transformed."""

    @classmethod
    def of(cls, anchor: Anchor) -> "Layer":
        sizes = (*anchor.weights[:2], *anchor.output[2:], (anchor.storage or Storage()).bits)
        return cls._make(size if isinstance(size, int) else None for size in sizes)

    def patches(self, size: int) -> int:
        # Most networks halve an image's sides where they double its channels.
        usual = max(56 * 64 // self.channels, 1)
        return ceil_div(self.height or usual, size) * ceil_div(self.width or usual, size)

    def time(self, size: int) -> int:
        """With patches of this size, where 1 stands for no transform."""
        pairs = self.filters * self.channels
        if size == 1:
            return self.patches(1) * 9 * pairs
        work = pairs + _TRANSFORM_COST * (self.filters + self.channels)
        return max(self.patches(size), _MIN_PATCHES) * (size + 2) ** 2 * work

    def bytes(self, size: int) -> int:
        return (
            (self.bits if size == 1 else 32) * self.filters * self.channels * (size + 2) ** 2 // 8
        )


def choose(subgraph: Subgraph, weight_dtypes: Collection[str]) -> Mapping[Layer, int]:
    """The size of patch for each layer that gets one. The best time saved for a byte goes first."""
    convolutions = anchors(subgraph, "Conv", weight_dtypes)
    counts = Counter(layer for anchor in convolutions for layer in _layer(anchor))
    room = _BUDGET * sum(_stored_bytes(tensor) for tensor in subgraph.constants if tensor.sized)
    sizes = dict.fromkeys(counts, 1)

    def cost(layer: Layer, size: int) -> int:
        return counts[layer] * (layer.bytes(size) - layer.bytes(sizes[layer]))

    def worth(step: tuple[Layer, int]) -> float:
        layer, size = step
        return counts[layer] * (layer.time(sizes[layer]) - layer.time(size)) / cost(layer, size)

    while steps := [
        (layer, size)
        for layer, now in sizes.items()
        for size in (2, 4)
        if size > now and cost(layer, size) <= room and layer.time(size) < 0.9 * layer.time(now)
    ]:
        layer, size = max(steps, key=worth)
        room -= cost(layer, size)
        sizes[layer] = size
    return {layer: size for layer, size in sizes.items() if size > 1}


def _stored_bytes(tensor: Tensor) -> int:
    """Those of a constant, or of what it was widened from."""
    node = tensor.origin
    if node is None or node.op not in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
        return tensor.nbytes
    return min(tensor.nbytes, _stored_bytes(next(node.reads)))


def is_plain(anchor: Anchor) -> bool:
    """Whether a convolution has a 3×3 window, and no stride, dilation or groups."""
    steps = (*anchor.strides, *anchor.dilations, anchor.groups)
    return anchor.weights[2:] == (3, 3) and set(steps) == {1} and not anchor.exact


def _layer(anchor: Anchor) -> Iterator[Layer]:
    layer = Layer.of(anchor)
    fits = layer.channels % 16 == 0 and all(16 <= size <= MAX_CHANNELS for size in layer[:2])
    if anchor.constant and is_plain(anchor) and fits:
        yield layer
