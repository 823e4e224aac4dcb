"""Chooses the convolutions whose weights get Winograd's transform, within a budget of bytes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from moorage.plugins import Subgraph
from moorage.plugins.compiler import Anchor, anchors
from moorage_cpu._kernels.winograd import MOST_CHANNELS
from moorage_cpu._kernels.work import ceil_div

_BUDGET = 0.19
"""The share that transforms may add to the weights. With the padding of panels, it is a fifth."""
_LEAST_PATCHES = 24
"""With fewer, a product waits for its weights to come from memory."""
_TRANSFORM_COST = 14
"""What transforming a channel costs, as a number of the other side's channels to multiply."""


class Layer(NamedTuple):
    """3×3 convolutions with stride 1 that are alike. A side is None if it is symbolic."""

    filters: int
    channels: int
    height: int | None
    width: int | None

    @classmethod
    def of(cls, weights: Sequence[object], output: Sequence[object]) -> "Layer":
        sizes = (*weights[:2], *output[2:])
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
        return max(self.patches(size), _LEAST_PATCHES) * (size + 2) ** 2 * work

    def bytes(self, size: int) -> int:
        return 4 * self.filters * self.channels * (size + 2) ** 2


def choose(subgraph: Subgraph) -> Mapping[Layer, int]:
    """The size of patch for each layer that gets one. The best time saved for a byte goes first."""
    counts = Counter(layer for anchor in anchors(subgraph, "Conv") for layer in _layer(anchor))
    room = _BUDGET * sum(tensor.nbytes for tensor in subgraph.constants if tensor.sized)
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


def is_plain(anchor: Anchor) -> bool:
    """Whether a convolution has a 3×3 window, and no stride, dilation or groups."""
    steps = (*anchor.strides, *anchor.dilations, anchor.groups)
    return anchor.weights[2:] == (3, 3) and set(steps) == {1} and not anchor.exact


def _layer(anchor: Anchor) -> Iterator[Layer]:
    layer = Layer.of(anchor.weights, anchor.output)
    fits = layer.channels % 16 == 0 and all(16 <= size <= MOST_CHANNELS for size in layer[:2])
    if anchor.constant and is_plain(anchor) and fits:
        yield layer
