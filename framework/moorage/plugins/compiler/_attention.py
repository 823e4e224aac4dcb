"""Attention: two products with a softmax between them, in the forms that exporters write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import FLOAT16, FLOAT32, Term, where
from moorage.graph.values import Dim, Node, Tensor
from moorage.plugins.compiler._chains import ChainBuilder
from moorage.plugins.compiler._claims import Anchor, Claim
from moorage.plugins.compiler._data_flow import DataFlow, scalar, with_scalar
from moorage.plugins.compiler._patterns import Pattern, TaskSite, dims, pattern_fields
from moorage.plugins.compiler._strides import Order, Shape, StridedView, is_unit
from moorage.plugins.compiler._tasks import Attention, Task, View
from moorage.symbolic import bounds


class _HeadRepeat(NamedTuple):
    """Unsqueeze, Expand and Reshape, which give each head of a cache to several of the query's."""

    source: Tensor
    nodes: tuple[Node, ...]

    def holds(self, site: TaskSite) -> bool:
        """Whether that is all that the nodes do, now that their sizes are known."""
        batch, groups, *rest = site.builder.shape(self.source)
        widened, spread, merged = (site.builder.shape(next(node.writes)) for node in self.nodes)
        return (
            widened == (batch, groups, 1, *rest)
            and spread[:2] + spread[3:] == (batch, groups, *rest)
            and merged == (batch, groups * spread[2], *rest)
        )


class _Transpose(NamedTuple):
    """What transposes the key: a Transpose, or one of three axes between two Reshapes."""

    source: Tensor
    nodes: tuple[Node, ...]

    def holds(self, site: TaskSite) -> bool:
        batch, heads, keys, depth = site.builder.shape(self.source)
        shapes = [site.builder.shape(next(node.writes)) for node in self.nodes]
        flat = len(shapes) == 1 or shapes[0] == (batch * heads, keys, depth)
        return flat and shapes[-1] == (batch, heads, depth, keys)


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionPattern(Pattern):
    """The nodes of one attention.

    Its inputs are the query, the key, the value, and perhaps a mask.

    The key is transposed, unless nodes are `skipped`: then it and the value are their sources.
    """

    scale: float
    skipped: tuple[_HeadRepeat | _Transpose, ...] = ()
    zero_for_nan: bool = False
    half_cache: bool = False
    """Whether a key and a value of float16 are to reach the kernel as they are."""

    channel = None

    def anchor(self) -> Anchor:
        query, value, output = (
            _with_four_axes(dims(t)) for t in (*self.inputs[0:3:2], self.output)
        )
        used = {
            "shared_heads": any(isinstance(each, _HeadRepeat) for each in self.skipped),
            "zero_for_nan": self.zero_for_nan,
            "half_cache": self.half_cache,
        }
        features = frozenset(filter(used.get, used))
        return Anchor(kind=Attention, input=query, output=output, weights=value, features=features)

    def writes(self, claim: Claim) -> Order:
        # The heads are joined next, which is free if they already lie side by side.
        return (0, 2, 1, 3) if len(dims(self.output)) == 4 else (0, 1, 2)

    def task(self, site: TaskSite) -> Task | None:
        places = (*map(site.builder.place, self.inputs), site.output)
        query, key, value, *masks, output = map(_four_axes, places)
        key = key if self.skipped else key.permuted((0, 1, 3, 2))
        (batch, heads, queries, _), length = output.shape, key.shape[2]
        groups = key.shape[1] if "shared_heads" in self.anchor().features else heads
        if query.shape[2] != queries or value.shape[2] != length:
            return None
        if self.skipped and not self._shares_heads(site, heads, key, value):
            return None

        def view(role: str, place: StridedView, shape: Shape) -> View:
            rows = place.broadcast((*place.shape[:3], shape[-1]))
            lines = rows.restrided((*rows.strides[:3], 1))
            backwards = any(bounds(step)[0] < 0 for step in rows.strides)
            halves = self.half_cache and role in ("key", "value")
            if lines is None or not (halves or site.takes(rows)) or backwards:
                lines = site.dense(rows)
            return site.view(role, lines._replace(shape=(batch, *shape), strides=_spread(lines)))

        return Attention(
            query=view("query", query, (heads, *query.shape[2:])),
            key=view("key", key, (groups, *key.shape[2:])),
            value=view("value", value, (groups, *value.shape[2:])),
            mask=view("mask", masks[0], (heads, queries, length)) if masks else None,
            scale=self.scale,
            zero_for_nan=self.zero_for_nan,
            **site.common(output),
        )

    def _shares_heads(
        self, site: TaskSite, heads: int, key: StridedView, value: StridedView
    ) -> bool:
        """Whether the skipped nodes would give the key and the value a head for each query head."""
        repeats = [each for each in self.skipped if isinstance(each, _HeadRepeat)]
        if value.shape[1] != key.shape[1] or not all(each.holds(site) for each in self.skipped):
            return False
        ends = (self.skipped[0].source, next(repeats[-1].nodes[-1].writes)) if repeats else ()
        return all(site.builder.shape(end)[1] == heads for end in ends)


def _with_four_axes(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return (1,) * (4 - len(shape)) + shape


def _four_axes(place: StridedView) -> StridedView:
    while len(place.shape) < 4:
        place = place.unsqueezed(0)
    return place


def _spread(place: StridedView) -> Shape:
    """Strides that broadcast every axis of size 1 but the last."""
    outer = zip(place.shape[:-1], place.strides, strict=False)
    return (*(0 if is_unit(dim) else step for dim, step in outer), 1)


class _NanGuard(NamedTuple):
    """What keeps a query that sees no key from giving NaN: a Where after the softmax."""

    weights: Tensor
    nodes: tuple[Node, ...] = ()
    rows: Tensor | None = None
    """True for the rows that are to be 0. Without it, those are the ones that hold NaN."""

    def finish(self, links: ChainBuilder, value: Term) -> Term:
        return where(links.read(self.rows), 0, value) if self.rows else value


def attention(node: Node, flow: DataFlow) -> Iterator[Pattern]:
    """`softmax(query @ key * scale + mask) @ value`, with the scale on any of the first three."""
    weights, value = node.reads
    guard, rank = _nan_guard(flow, weights), len(dims(weights))
    shares, narrowing = _uncast(flow, guard.weights)
    softmax = flow.producer(shares, "Softmax")
    if (
        softmax is None
        or rank not in (3, 4)
        or attributes.softmax_axes(softmax, rank) != (rank - 1,)
    ):
        return
    logits, widening = _uncast(flow, next(softmax.reads))
    masking = flow.producer(logits, "Add")
    sides = list(masking.reads) if masking else [logits]
    middle = (masking or softmax, *widening, softmax, *narrowing, *guard.nodes)
    for scores, *mask in (sides, sides[::-1])[: len(sides)]:
        scores, scale, scaling = _unscaled(flow, scores)
        if (product := flow.producer(scores, "MatMul")) is None:
            continue
        (query, early, left), (key, late, right) = (_unscaled(flow, t) for t in product.reads)
        found = (*left, *right, product, *scaling, *middle, node)
        for cache in _key_value_forms(flow, key, value):
            nodes, inputs = flow.in_order((*found, *cache.nodes)), (query, *cache.tensors, *mask)
            made = {tensor.name for each in nodes for tensor in each.writes}
            fed = all(t.name not in made for t in (*inputs, guard.rows) if t)
            ranked = all(len(dims(t)) == rank for t in (query, *cache.tensors))
            if fed and ranked and flow.is_self_contained(nodes, next(node.writes)):
                pattern = AttentionPattern(
                    scale=scale * early * late * cache.scale,
                    skipped=cache.skipped,
                    zero_for_nan=bool(guard.nodes) and guard.rows is None,
                    **pattern_fields(nodes, *inputs, finish=guard.finish),
                )
                if all(tensor.dtype == FLOAT16 for tensor in cache.tensors):
                    yield replace(pattern, half_cache=True)
                yield pattern


def _uncast(flow: DataFlow, tensor: Tensor) -> tuple[Tensor, tuple[Node, ...]]:
    """What a tensor was before a Cast between floats: float16 models widen for their softmax."""
    cast = flow.producer(tensor, "Cast")
    if cast and {next(cast.reads).dtype, tensor.dtype} == {FLOAT16, FLOAT32}:
        return next(cast.reads), (cast,)
    return tensor, ()


def _nan_guard(flow: DataFlow, weights: Tensor) -> _NanGuard:
    node = flow.producer(weights, "Where")
    if node is not None:
        condition, zero, source = node.reads
        if scalar(zero) == 0 and dims(source) and len(dims(source)) == len(dims(weights)):
            test = flow.producer(condition, "IsNaN")
            if test and next(test.reads).name == source.name:
                return _NanGuard(source, (test, node))
            if dims(condition)[-1:] == (1,):
                return _NanGuard(source, (node,), condition)
    return _NanGuard(weights)


class _KeyValue(NamedTuple):
    """One way to read the key and the value, and the nodes that it makes needless."""

    tensors: tuple[Tensor, Tensor]
    nodes: Sequence[Node] = ()
    skipped: tuple[_HeadRepeat | _Transpose, ...] = ()
    """The key's turn comes first, and the repeat that gives the value last."""
    scale: float = 1.0


def _key_value_forms(flow: DataFlow, key: Tensor, value: Tensor) -> Iterator[_KeyValue]:
    """The better comes first."""
    if transpose := _transpose(flow, key):
        untransposed, scale, scaling = _unscaled(flow, transpose.source)
        keys, values = _repeats(flow, untransposed), _repeats(flow, value)
        if bool(keys) == bool(values):
            skipped: tuple[_HeadRepeat | _Transpose, ...] = (transpose, *keys, *values)
            nodes = (*scaling, *(node for each in skipped for node in each.nodes))
            sources = (keys[0].source, values[0].source) if keys else (untransposed, value)
            casts = [flow.producer(tensor, "Cast") for tensor in sources]
            halves = [next(cast.reads) for cast in casts if cast]
            if [tensor.dtype for tensor in halves] == [FLOAT16, FLOAT16]:
                yield _KeyValue(
                    (halves[0], halves[1]), (*nodes, *filter(None, casts)), skipped, scale
                )
            if keys:
                yield _KeyValue(sources, nodes, skipped, scale)
    yield _KeyValue((key, value))


def _transpose(flow: DataFlow, key: Tensor) -> _Transpose | None:
    found = _chain(flow, key, "Transpose") or _chain(flow, key, "Reshape", "Transpose", "Reshape")
    orders = [tuple(node.attributes.get("perm") or ()) for node in found if node.op == "Transpose"]
    if orders not in ([(0, 1, 3, 2)], [(0, 2, 1)]) or len(dims(next(found[0].reads))) != 4:
        return None
    return _Transpose(next(found[0].reads), found)


def _repeats(flow: DataFlow, tensor: Tensor) -> list[_HeadRepeat]:
    """In their order. Attention's definition repeats heads that the model may have repeated."""
    repeats: list[_HeadRepeat] = []
    while found := _chain(flow, tensor, "Unsqueeze", "Expand", "Reshape"):
        if len(dims(tensor := next(found[0].reads))) != 4:
            break
        repeats.insert(0, _HeadRepeat(tensor, found))
    return repeats


def _chain(flow: DataFlow, tensor: Tensor | None, *ops: str) -> tuple[Node, ...]:
    """The nodes of these operators that make a tensor, each of the one before; or none."""
    nodes: list[Node] = []
    for op in reversed(ops):
        if (node := flow.producer(tensor, op)) is None:
            return ()
        nodes.insert(0, node)
        tensor = node.input(0)
    return tuple(nodes)


def _unscaled(flow: DataFlow, tensor: Tensor) -> tuple[Tensor, float, list[Node]]:
    """What a tensor was before constants multiplied it, their product, and those nodes."""
    scale, nodes = 1.0, []
    while (node := flow.producer(tensor, "Mul", "Div")) and len(flow.readers[tensor.name]) == 1:
        sides = with_scalar(node)
        if sides is None or not 1e-6 < sides[1] < 1e6 or tensor.name in flow.outputs:
            break
        tensor, scale = sides[0], scale * sides[1] ** (1 if node.op == "Mul" else -1)
        nodes.append(node)
    return tensor, scale, nodes
