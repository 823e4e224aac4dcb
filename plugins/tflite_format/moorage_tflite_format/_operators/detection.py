"""Operators that keep the best of some boxes.

Each gives arrays of a fixed size, and how many of their rows count. The other rows are 0.
"""

from __future__ import annotations

import struct
from contextlib import suppress
from dataclasses import dataclass, fields

import numpy as np
from flatbuffers import flexbuffers

from moorage_tflite_format._graph import Graph
from moorage_tflite_format._layer import Layer, Translator
from moorage_tflite_format._tensors import plain

_MAX_DETECTIONS = 2**16


@dataclass(frozen=True)
class _Options:
    """By their keys in the file, with what LiteRT takes for one that is left out."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    num_classes: int = 0
    use_regular_nms: int = 0
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


def _options(layer: Layer) -> _Options:
    found = {}
    try:
        entries = flexbuffers.GetRoot(layer.operator.custom_options).AsMap
        for field in fields(_Options):
            with suppress(KeyError):
                entry = entries[field.name]
                found[field.name] = entry.AsInt if field.type == "int" else entry.AsFloat
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error):
        layer.require(False, "its options are damaged")
    options = _Options(**found)
    each = options.max_classes_per_detection
    counts = (
        options.max_detections * each,
        each,
        options.detections_per_class,
        options.num_classes,
    )
    layer.require(0 < min(counts) <= max(counts) <= _MAX_DETECTIONS, "a count is out of range")
    layer.require(0 < options.nms_iou_threshold <= 1, "its nms_iou_threshold is out of range")
    return options


class _Detector:
    """`TFLite_Detection_PostProcess`, the end of an SSD. It gives boxes, classes and scores."""

    def __init__(self, layer: Layer) -> None:
        layer.require(layer.rank(0) == layer.rank(1) == 3, "it needs boxes and scores in 3 axes")
        self._layer, self._graph, self._options = layer, layer.graph, _options(layer)
        self._boxes = self._decoded()
        """[anchors, 4], as top, left, bottom and right."""
        first = -self._options.num_classes  # A score for the background may come before it.
        scores = self._graph("Squeeze", layer.real(1), [0])
        self._scores = self._graph("Slice", scores, [first], [2**62], [1])
        """[anchors, classes]"""

    def set_output(self) -> None:
        graph, options = self._graph, self._options
        choose = self._by_class if options.use_regular_nms else self._by_best_class
        anchors, classes, scores, found = choose()
        rows, each = options.max_detections, options.max_classes_per_detection
        count = graph("ReduceSum", graph.cast(found, np.float32))
        boxes = graph("Gather", self._boxes, anchors)
        boxes = graph("Where", graph("Unsqueeze", found, [2]), boxes, 0.0)
        self._layer.set_output(self._filled(boxes, rows * each, 4), plain(3))
        for position, value in enumerate((graph.cast(classes, np.float32), scores), 1):
            kept = graph("Where", found, value, 0.0)
            self._layer.set_output(self._filled(kept, rows * each), plain(2), position)
        self._layer.set_output(graph("Reshape", count, [1]), plain(1), 3)

    def _decoded(self) -> str:
        graph, options = self._graph, self._options

        def halves(value: str) -> list[str]:
            return [graph("Slice", value, [start], [start + 2], [1]) for start in (0, 2)]

        with np.errstate(over="ignore"):
            shift_scale = np.array([options.y_scale, options.x_scale], np.float32)
            growth_scale = np.array([options.h_scale, options.w_scale], np.float32)
        shift, growth = halves(graph("Squeeze", self._layer.real(0), [0]))
        centre, size = halves(self._layer.real(2))
        centre = graph("Add", graph("Mul", graph("Div", shift, shift_scale), size), centre)
        half = graph("Mul", graph("Exp", graph("Div", growth, growth_scale)), size)
        half = graph("Mul", half, 0.5)
        return graph("Concat", graph("Sub", centre, half), graph("Add", centre, half), axis=1)

    def _suppressed(self, scores: str, most: int) -> tuple[str, str]:
        """The class and the anchor of each box that is kept, from scores of [classes, anchors]."""
        graph, options = self._graph, self._options
        with np.errstate(over="ignore"):  # ONNX drops a score that equals the threshold.
            least = np.nextafter(np.float32(options.nms_score_threshold), np.float32(-np.inf))
        inputs = (graph("Unsqueeze", each, [0]) for each in (self._boxes, scores))
        limits = np.array([options.nms_iou_threshold], np.float32), np.array([least])
        kept = graph("NonMaxSuppression", *inputs, [most], *limits)
        return graph("Gather", kept, 1, axis=1), graph("Gather", kept, 2, axis=1)

    def _by_best_class(self) -> tuple[str, str, str, str]:
        """Anchors compete by their best score, and each winner gives its best few classes."""
        graph, options = self._graph, self._options
        rows, each = options.max_detections, options.max_classes_per_detection
        if each > options.num_classes:
            self._layer.refuse("it wants more classes for each detection than there are")
        best = graph("Unsqueeze", graph("ReduceMax", self._scores, [1], keepdims=0), [0])
        anchors = _padded(graph, self._suppressed(best, rows)[1], rows)
        scores, classes = graph.several(2, "TopK", graph("Gather", self._scores, anchors), [each])
        anchors = graph("Unsqueeze", anchors, [1])
        found = graph("GreaterOrEqual", anchors, 0)
        return graph("Expand", anchors, [rows, each]), classes, scores, found

    def _by_class(self) -> tuple[str, str, str, str]:
        """Each class is thinned out alone, and the best boxes of all classes win."""
        graph, options = self._graph, self._options
        by_class = graph("Transpose", self._scores, perm=[1, 0])
        room = max(options.num_classes * options.detections_per_class, options.max_detections)
        kept = self._suppressed(by_class, options.detections_per_class)
        classes, anchors = (graph("Unsqueeze", _padded(graph, each, room), [1]) for each in kept)
        scores = graph("GatherND", self._scores, graph("Concat", anchors, classes, axis=1))
        found = graph("GreaterOrEqual", anchors, 0)
        ranked = graph("Where", graph("Squeeze", found, [1]), scores, -np.inf)
        order = graph.several(2, "TopK", ranked, [options.max_detections])[1]
        columns = anchors, classes, graph("Unsqueeze", scores, [1]), found
        anchors, classes, scores, found = (graph("Gather", each, order) for each in columns)
        return anchors, classes, scores, found

    def _filled(self, value: str, rows: int, *rest: int) -> str:
        """[1, rows, *rest], with zeros in the rows that the value lacks."""
        graph = self._graph
        flat = graph("Reshape", value, [1, -1, *rest])
        lacking = graph("Sub", [rows], graph.size(flat, 1))
        return graph("Pad", flat, graph.vector(0, lacking), None, [1])


def _padded(graph: Graph, vector: str, length: int) -> str:
    """Indices, with -1 after them. From here on, no size depends on the data."""
    padded = graph("Slice", graph("Pad", vector, [0, length], -1), [0], [length])
    return graph("Reshape", padded, [length])


def _non_max_suppression(layer: Layer) -> None:
    """Gives indices, then in the fifth version their scores, and last how many count."""
    graph, [most], scores = layer.graph, layer.integers(2, 1), layer.real(1)
    layer.require(0 < most <= _MAX_DETECTIONS, "its max_output_size is out of range")
    if layer.has(5) and ((sigma := layer.tensors.value(layer.input(5))) is None or sigma.any()):
        layer.refuse("it suppresses softly")
    inputs = graph("Unsqueeze", layer.real(0), [0]), graph("Unsqueeze", scores, [0, 1])
    limits = (graph("Reshape", layer.real(position), [1]) for position in (3, 4))
    kept = graph("Gather", graph("NonMaxSuppression", *inputs, [most], *limits), 2, axis=1)
    indices = _padded(graph, kept, most)
    found = graph("GreaterOrEqual", indices, 0)
    layer.set_stored_output(graph.cast(graph("Max", indices, 0), np.int32), plain(1))
    if layer.has(5):
        layer.set_output(graph("Where", found, graph("Gather", scores, indices), 0.0), plain(1), 1)
    count = graph("ReduceSum", graph.cast(found, np.int32), keepdims=0)
    layer.set_stored_output(count, (), 1 + layer.has(5))


TABLE: dict[str, Translator] = {
    "NON_MAX_SUPPRESSION_V4": _non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": _non_max_suppression,
    "TFLite_Detection_PostProcess": lambda layer: _Detector(layer).set_output(),
}
