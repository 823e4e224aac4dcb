"""Pairs the outputs of a graph with the inputs that they become in the next run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from moorage.compilation.compiled import StateKind, StateTensor
from moorage.compilation.signature import Signature
from moorage.errors import InputError, UnsupportedError, unknown
from moorage.graph.edit import walk
from moorage.graph.passes.caches import Cache, Producers, tokens_first, with_stored_caches
from moorage.graph.values import Dim, Subgraph, Tensor

_MAX_WILDCARDS = 4


def with_state(
    graph: Subgraph, signature: Signature, patterns: Mapping[str, str], *, in_place: bool
) -> tuple[Subgraph, Signature, tuple[StateTensor, ...]]:
    """The graph and signature that a backend is to see, and what is known of each pair.

    With `in_place`, the caches among them get their stored form.
    """
    pairs = _pairs(patterns, signature)
    fed = [tensor for name, tensor in signature.inputs.items() if name not in pairs]
    analysis = _Analysis(graph, fed, in_place)
    tensors = tuple(
        analysis.tensor(past, signature.outputs[pairs[name]])
        for name, past in signature.inputs.items()
        if name in pairs
    )
    caches = [
        Cache(Tensor(each.name, each.dtype, each.shape), each.output, each.axis)
        for each in tensors
        if each.kind is StateKind.CACHE and each.axis is not None
    ]
    if not caches:
        return graph, signature, tensors
    graph, stored = with_stored_caches(graph, caches), {cache.past.name: cache for cache in caches}
    ranges = {
        name: tokens_first(sizes, stored[name].axis) if name in stored else sizes
        for name, sizes in signature.ranges.items()
    }
    inputs, outputs = ({t.name: t for t in ends} for ends in (graph.inputs, graph.outputs))
    return graph, replace(signature, inputs=inputs, outputs=outputs, ranges=ranges), tensors


def _pairs(patterns: Mapping[str, str], signature: Signature) -> dict[str, str]:
    """The output for each input."""
    pairs: dict[str, str] = {}
    for result, source in patterns.items():
        found = list(_expanded(result, source, list(signature.outputs)))
        if not found:
            raise unknown("output for `state`", result, signature.outputs)
        for output, name in found:
            if name not in signature.inputs:
                raise unknown(f"input for the state's output {output!r}:", name, signature.inputs)
            if pairs.get(name) != output and (name in pairs or output in pairs.values()):
                raise InputError(f"`state` pairs {output!r} or {name!r} twice.")
            if name in signature.outputs or output in signature.inputs or name in signature.frames:
                raise InputError(
                    f"{output!r} and {name!r} cannot be state: one of them is a frame, or both an "
                    "input and an output."
                )
            pairs[name] = output
    return pairs


def _expanded(result: object, source: object, outputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The outputs that match a pattern, each with the name that the other pattern then gives."""
    if not isinstance(result, str) or not isinstance(source, str):
        raise InputError(f"`state` maps outputs' names to inputs', not {result!r} to {source!r}.")
    if result in outputs:
        yield result, source
        return
    if result.count("*") != source.count("*") or result.count("*") > _MAX_WILDCARDS:
        raise InputError(
            f"{result!r} and {source!r} must have as many * as each other, and at most "
            f"{_MAX_WILDCARDS}: each stands for the same text on both sides."
        )
    pattern, pieces = "(.*)".join(map(re.escape, result.split("*"))), source.split("*")
    for output in outputs:
        if match := re.fullmatch(pattern, output, re.DOTALL):
            texts = zip(pieces, (*match.groups(), ""), strict=True)
            yield output, "".join(piece + text for piece, text in texts)


class _Analysis:
    """Tells the kind of each state tensor from the way in which the graph makes its output."""

    def __init__(self, graph: Subgraph, fed: Sequence[Tensor], in_place: bool) -> None:
        self._producers, self._in_place = Producers(graph), in_place
        self._shared = {d for t in fed for d in t.shape or () if isinstance(d, str)}
        """Names of sizes that the other inputs have too, such as the batch's."""
        self._joined = {
            (tensor.name, node.attributes["axis"] % len(tensor.shape))
            for node in walk(graph)
            if (node.domain, node.op) == ("", "Concat")
            for tensor in node.reads
            if tensor.shape
        }

    def tensor(self, past: Tensor, present: Tensor) -> StateTensor:
        if past.shape is None or past.dtype is None:
            raise UnsupportedError(
                f"The file does not state the rank of {past.name!r}. Give it in `shapes`."
            )
        after = (None,) * len(past.shape) if present.shape is None else present.shape
        _check_alike(past, present, after)
        kind, axis, like = self._kind(past, present.name, after)
        shape = tuple(
            new if at != axis and type(new) is int and kind is not StateKind.KEPT else old
            for at, (old, new) in enumerate(zip(past.shape, like, strict=True))
        )
        return StateTensor(past.name, present.name, past.dtype, shape, kind, axis)

    def _kind(
        self, past: Tensor, present: str, after: Sequence[Dim]
    ) -> tuple[StateKind, int | None, Sequence[Dim]]:
        """Also its axis, and a shape that may know more of the other axes than the input does."""
        shape = past.shape or ()
        if extension := self._producers.extension(present, past):
            if type(shape[extension.axis]) is int and extension.placing:  # room to spare
                return StateKind.FIXED, None, after
            if type(shape[extension.axis]) is int:
                raise InputError(
                    f"State {past.name!r} grows along axis {extension.axis}, whose size must "
                    "therefore stay open. Leave it out of `dims` and `shapes`."
                )
            new = next((t.shape for t in extension.new if len(t.shape or ()) == len(shape)), None)
            kind = StateKind.CACHE if self._in_place else StateKind.GROWING
            return kind, extension.axis, new or after
        own = [at for at, d in enumerate(shape) if type(d) is not int and d not in self._shared]
        nameless_batch = own == [0] and shape[0] is None
        if own and not nameless_batch and not self._producers.is_computed_from(present, past.name):
            return StateKind.KEPT, own[-1], after
        for at in own:
            renamed = shape[at] and after[at] and shape[at] != after[at]
            if renamed or (past.name, at) in self._joined:
                return StateKind.GROWING, at, after
        return StateKind.FIXED, None, after


def _check_alike(past: Tensor, present: Tensor, after: Sequence[Dim]) -> None:
    shape = past.shape or ()
    clash = any(type(a) is type(b) is int and a != b for a, b in zip(shape, after, strict=False))
    if clash or len(shape) != len(after) or past.dtype != present.dtype:
        raise InputError(
            f"Output {present.name!r}, {present.dtype}{list(after)}, cannot become input "
            f"{past.name!r}, {past.dtype}{list(shape)}. If that grows, leave its size open."
        )
