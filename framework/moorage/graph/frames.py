"""Camera frames as inputs: their description, and the node that turns one into a tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from itertools import chain
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from moorage.errors import InputError, unknown
from moorage.graph.edit import Names, substitute, walk
from moorage.graph.values import PRIVATE_DOMAIN, Dim, Node, Subgraph, Tensor

MAX_SIDE = 2**15
MAX_BYTES = 2**31 - 1

LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
"""The shares of red and of blue in brightness."""


class Plane(NamedTuple):
    """A plane has `size` bytes for every block of `across` by `down` pixels."""

    size: int
    across: int = 1
    down: int = 1


class Component(NamedTuple):
    """A component's samples start at byte `first` of each row of a plane, `step` bytes apart."""

    plane: int
    first: int
    step: int
    across: int = 1
    """How many pixels of a row share one sample."""


class Format(NamedTuple):
    """A pixel format: its planes, and where each component lies in them."""

    planes: tuple[Plane, ...]
    components: tuple[Component, ...]
    """R, G and B; or Y, U and V; or brightness alone."""
    yuv: bool = False


def _interleaved(order: str) -> Format:
    components = tuple(Component(0, order.index(colour), len(order)) for colour in "rgb")
    return Format((Plane(len(order)),), components)


_LUMA = Component(0, 0, 1)
FORMATS = {
    "nv12": Format(
        (Plane(1), Plane(2, 2, 2)), (_LUMA, Component(1, 0, 2, 2), Component(1, 1, 2, 2)), True
    ),
    "yuv420p": Format(
        (Plane(1), Plane(1, 2, 2), Plane(1, 2, 2)),
        (_LUMA, Component(1, 0, 1, 2), Component(2, 0, 1, 2)),
        True,
    ),
    "yuyv422": Format(
        (Plane(4, 2),), (Component(0, 0, 2), Component(0, 1, 4, 2), Component(0, 3, 4, 2)), True
    ),
    "rgb24": _interleaved("rgb"),
    "bgr24": _interleaved("bgr"),
    "rgba": _interleaved("rgba"),
    "bgra": _interleaved("bgra"),
    "gray": Format((Plane(1),), (_LUMA,)),
}


@dataclass(frozen=True, slots=True)
class Frame:
    """How a camera's bytes are laid out, and what the model wants made of them.

    The picture is converted, resized bilinearly to the model's input, and each value becomes
    `(pixel - mean) * scale`, where a pixel runs from 0 to 255. Only linear layouts are read.
    """

    format: str
    """FFmpeg's name: nv12, yuv420p, yuyv422, rgb24, bgr24, rgba, bgra or gray."""
    width: int
    height: int
    _: KW_ONLY
    stride: int | Sequence[int] | None = None
    """Bytes from row to row, for each plane or for the first. By default rows have no padding."""
    offsets: int | Sequence[int] | None = None
    """The byte at which each plane starts, or the first. By default each follows the last."""
    separate: bool = False
    """Whether each plane has a buffer of its own, in which its offset counts, by default 0."""
    matrix: str = "bt601"
    """For YUV: "bt601" or "bt709"."""
    range: str = "limited"
    """For YUV: "limited" (brightness from 16 to 235) or "full"."""
    order: str = "rgb"
    """The model's channels: "rgb" or "bgr". A model with one channel gets brightness."""
    mean: float | Sequence[float] = 0.0
    """One number, or one for each of the model's channels; so is `scale`."""
    scale: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        _choose("frame format", self.format, list(FORMATS))
        _choose("colour matrix", self.matrix, list(LUMA_WEIGHTS))
        _choose("colour range", self.range, ["limited", "full"])
        _choose("channel order", self.order, ["rgb", "bgr"])
        for name in ("width", "height"):
            self._set(name, _whole(name, getattr(self, name), 1, MAX_SIDE))
        for name in ("stride", "offsets", "mean", "scale"):
            if isinstance(value := getattr(self, name), list | np.ndarray):
                self._set(name, listed(value))
        if not isinstance(self.separate, bool | np.bool_):
            raise InputError(f"A frame's `separate` is True or False, not {self.separate!r}.")
        self._set("separate", bool(self.separate))
        _check_factors("mean", self.mean)
        _check_factors("scale", self.scale)
        if self.nbytes > MAX_BYTES:
            raise InputError(f"A frame must end within 2 GiB; this one has {self.nbytes} bytes.")

    @property
    def nbytes(self) -> int:
        """The size of the buffer, or of the separate ones together."""
        return sum(self.buffer_sizes)

    @property
    def buffer_sizes(self) -> tuple[int, ...]:
        """Of each buffer: up to the end of its last row, with the padding."""
        ends = tuple(map(int.__add__, _offsets(self), _sizes(self)))
        return ends if self.separate else (max(ends),)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _for_planes(frame: Frame, name: str) -> list[int]:
    value, count = getattr(frame, name), len(FORMATS[frame.format].planes)
    if len(listed(value)) not in (1, count):
        raise InputError(
            f"A {frame.format} frame has {count} plane(s), so its {name} cannot be {value!r}."
        )
    return [_whole(name, each, 0, MAX_BYTES) for each in listed(value)]


def _strides(frame: Frame) -> tuple[int, ...]:
    planes = FORMATS[frame.format].planes
    rows = [math.ceil(frame.width / plane.across) * plane.size for plane in planes]
    strides = list(rows) if frame.stride is None else _for_planes(frame, "stride")
    for plane, row in list(zip(planes, rows, strict=True))[len(strides) :]:
        # As in V4L2, the other planes' strides follow the first in proportion.
        strides.append(max(strides[0] * plane.size // plane.across, row))
    for stride, row in zip(strides, rows, strict=True):
        if stride < row:
            raise InputError(
                f"A stride of {stride} bytes is too small: a row of this {frame.format} frame "
                f"has {row}. Strides count bytes, not pixels."
            )
    return tuple(strides)


def _sizes(frame: Frame) -> list[int]:
    planes = zip(_strides(frame), FORMATS[frame.format].planes, strict=True)
    return [stride * math.ceil(frame.height / plane.down) for stride, plane in planes]


def _offsets(frame: Frame) -> tuple[int, ...]:
    offsets = [0] if frame.offsets is None else _for_planes(frame, "offsets")
    for size in _sizes(frame)[len(offsets) - 1 : -1]:
        offsets.append(0 if frame.separate else offsets[-1] + size)
    return tuple(offsets)


def explicit(frame: Frame) -> Frame:
    """The same frame, with a stride and an offset for each plane, and tuples of floats."""
    mean, scale = (tuple(map(float, listed(each))) for each in (frame.mean, frame.scale))
    return replace(frame, stride=_strides(frame), offsets=_offsets(frame), mean=mean, scale=scale)


def listed(value: object) -> tuple[Any, ...]:
    """The items of a sequence, or a single value as the only one."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(items) if isinstance(items, list | tuple) else (items,)


def _choose(kind: str, value: object, choices: list[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown(kind, value, choices)


def _whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"A frame's {name} must be an integer from {low} to {high}: {value!r}.")
    return int(value)


def _check_factors(name: str, value: object) -> None:
    numbers = listed(value)
    real = all(isinstance(each, Real) for each in numbers)
    finite = real and all(abs(each) < 1e30 for each in numbers)
    if not finite or len(numbers) not in (1, 3):
        raise InputError(f"A frame's {name} must be one finite number or three: {value!r}.")


def buffer_names(name: str, frame: Frame) -> tuple[str, ...]:
    """The inputs that take the place of a model's input, when it becomes this frame."""
    count = len(frame.buffer_sizes)
    return (name,) if count == 1 else tuple(f"{name}[{plane}]" for plane in range(count))


def spread_planes(given: Mapping[str, Any], planes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """A caller's inputs, with each tuple of a frame's buffers under the names in `planes`."""
    spread = dict(given)
    for name in planes.keys() & given.keys():
        buffers = spread.pop(name)
        if not isinstance(buffers, tuple | list) or len(buffers) != len(planes[name]):
            raise InputError(
                f"Frame {name!r} has separate planes, so it takes a tuple of "
                f"{len(planes[name])} buffers, not {buffers!r:.60}."
            )
        if twice := given.keys() & planes[name]:
            raise InputError(f"{min(twice)!r} is given twice: alone, and as a plane of {name!r}.")
        spread.update(zip(planes[name], buffers, strict=True))
    return spread


def with_frames(graph: Subgraph, frames: Mapping[str, Frame]) -> Subgraph:
    """The graph with each named input replaced by a frame's bytes, and a node that reads them."""
    if not isinstance(frames, Mapping) or not all(isinstance(f, Frame) for f in frames.values()):
        raise InputError(f"`frames` maps the names of inputs to Frames; {frames!r} does not.")
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    nodes = list(walk(graph))
    names = Names([*inputs, *(t.name for node in nodes for t in (*node.reads, *node.writes))])
    names.reserve(node.name for node in nodes)
    readers: dict[str, Node] = {}
    for name, frame in frames.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        if any(output.name == name for output in graph.outputs):
            raise InputError(f"Input {name!r} is also an output, so it cannot be a frame.")
        for plane in buffer_names(name, frame):
            if plane != name and names.fresh(plane) != plane:
                raise InputError(f"A plane of {name!r} needs the name {plane!r}, which is taken.")
        readers[name] = _reader(inputs[name], explicit(frame), names.fresh(f"{name}:frame"))
    graph = substitute(graph, {name: next(iter(node.writes)) for name, node in readers.items()})
    raw = (readers[name].reads if name in readers else [old] for name, old in inputs.items())
    return replace(graph, nodes=(*readers.values(), *graph.nodes), inputs=tuple(chain(*raw)))


def _reader(wanted: Tensor, frame: Frame, name: str) -> Node:
    dtype = wanted.dtype
    if dtype is None or not (dtype.kind == "f" or dtype.name in ("uint8", "int8")):
        raise InputError(f"Input {wanted.name!r} is {dtype}; a frame gives floats or bytes.")
    shape, channel_axis = _picture_shape(wanted, frame)
    if shape[channel_axis] == 1 and len(listed(frame.mean) + listed(frame.scale)) > 2:
        raise InputError(f"Input {wanted.name!r} has one channel, so give one mean and one scale.")
    attributes = {**asdict(frame), "shape": shape, "axis": channel_axis, "dtype": dtype.name}
    buffers = zip(buffer_names(wanted.name, frame), frame.buffer_sizes, strict=True)
    raw = tuple(Tensor(buffer, np.dtype(np.uint8), (size,)) for buffer, size in buffers)
    picture = Tensor(name, dtype, shape)
    return Node(name, "ReadFrame", raw, (picture,), attributes, domain=PRIVATE_DOMAIN)


def _picture_shape(wanted: Tensor, frame: Frame) -> tuple[tuple[int, ...], int]:
    """The input's shape with what is symbolic filled in, and its channel axis, from the end."""
    stated: tuple[Dim, ...] = (None,) * 4 if wanted.shape is None else wanted.shape
    channels = 1 if frame.format == "gray" else 3
    last = len(stated) >= 3 and stated[-1] in (1, 3) and stated[-3] not in (3, stated[-1])
    own = (frame.height, frame.width, channels) if last else (channels, frame.height, frame.width)
    if len(stated) in (3, 4):
        dims = zip(stated, (1, *own)[-len(stated) :], strict=True)
        shape = tuple(dim if isinstance(dim, int) else default for dim, default in dims)
        if shape[:-3] in ((), (1,)) and shape[-1 if last else -3] in (1, 3):
            return shape, -1 if last else -3
    raise InputError(
        f"Input {wanted.name!r} has shape {wanted.shape}, so it cannot take a frame: that needs "
        "one image in NCHW or NHWC, with 1 or 3 channels."
    )
