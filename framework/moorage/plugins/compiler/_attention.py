"""Attention: two products with a softmax between them, in the forms that exporters write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moorage.graph.operators import attributes
from moorage.graph.operators.terms import Term, where
from moorage.graph.values import Dim, Node, Tensor
from moorage.plugins.compiler._chains import Links
from moorage.plugins.compiler._claims import Anchor, Claim
from moorage.plugins.compiler._flow import Flow, scalar, with_scalar
from moorage.plugins.compiler._patterns import Pattern, Site, dims, fields_of
from moorage.plugins.compiler._strides import Order, Shape, StridedView, is_unit
from moorage.plugins.compiler._tasks import Attention, Task, View
from moorage.symbolic import bounds


class _Repeat(NamedTuple):
    """Unsqueeze, Expand and Reshape, which give each head of a cache to several of the query's."""

    source: Tensor
    nodes: tuple[Node, Node, Node]

    def holds(self, site: Site, heads: int) -> bool:
        """Whether that is all that the nodes do, now that their sizes are known."""
        shape = site.builder.shape
        batch, groups, *rest = shape(self.source)
        widened, spread, merged = (shape(next(node.writes)) for node in self.nodes)
        shared = (batch, groups, heads // groups, *rest)
        return (widened, spread, merged) == (
            (batch, groups, 1, *rest),
            shared,
            (batch, heads, *rest),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionPattern(Pattern):
    """Its inputs are the query, the key, the value, and perhaps a mask.

    The key is transposed, unless there are `repeats`: then it and the value are their sources.
    """

    scale: float
    repeats: tuple[_Repeat, ...] = ()
    zero_for_nan: bool = False

    channel = None

    def anchor(self) -> Anchor:
        query, value, output = (_headed(dims(t)) for t in (*self.inputs[0:3:2], self.output))
        used = {"shared_heads": self.repeats, "zero_for_nan": self.zero_for_nan}
        features = frozenset(filter(used.get, used))
        return Anchor(kind=Attention, input=query, output=output, weights=value, features=features)

    def writes(self, claim: Claim) -> Order:
        # The heads are joined next, which is free if they already lie side by side.
        return (0, 2, 1, 3) if len(dims(self.output)) == 4 else (0, 1, 2)

    def task(self, site: Site) -> Task | None:
        places = (*map(site.builder.place, self.inputs), site.output)
        query, key, value, *masks, output = map(_four_axes, places)
        key = key if self.repeats else key.permuted((0, 1, 3, 2))
        (batch, heads, queries, _), length = output.shape, key.shape[2]
        groups = key.shape[1] if self.repeats else heads
        if query.shape[2] != queries or value.shape[2] != length:
            return None
        if self.repeats and (
            value.shape[1] != groups or not all(r.holds(site, heads) for r in self.repeats)
        ):
            return None

        def view(role: str, place: StridedView, shape: Shape) -> View:
            rows = place.broadcast((*place.shape[:3], shape[-1]))
            lines = rows.restrided((*rows.strides[:3], 1))
            backwards = any(bounds(step)[0] < 0 for step in rows.strides)
            if lines is None or not site.takes(rows) or backwards:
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


def _headed(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return (1,) * (4 - len(shape)) + shape


def _four_axes(place: StridedView) -> StridedView:
    while len(place.shape) < 4:
        place = place.unsqueezed(0)
    return place


def _spread(place: StridedView) -> Shape:
    """Strides that broadcast every axis of size 1 but the last."""
    outer = zip(place.shape[:-1], place.strides, strict=False)
    return (*(0 if is_unit(dim) else step for dim, step in outer), 1)


class _Guard(NamedTuple):
    """What keeps a query that sees no key from giving NaN: a Where after the softmax."""

    weights: Tensor
    nodes: tuple[Node, ...] = ()
    rows: Tensor | None = None
    """True for the rows that are to be 0. Without it, those are the ones that hold NaN."""

    def finish(self, links: Links, value: Term) -> Term:
        return where(links.read(self.rows), 0, value) if self.rows else value


def attention(node: Node, flow: Flow) -> Iterator[Pattern]:
    """`softmax(query @ key * scale + mask) @ value`, with the scale on any of the first three."""
    weights, value = node.reads
    guard, rank = _guard(flow, weights), len(dims(weights))
    softmax = flow.maker(guard.weights, "Softmax")
    if (
        softmax is None
        or rank not in (3, 4)
        or attributes.softmax_axes(softmax, rank) != (rank - 1,)
    ):
        return
    masking = flow.maker(softmax.input(0), "Add")
    sides = list((masking or softmax).reads)
    for scores, *mask in (sides, sides[::-1])[: len(sides)]:
        scores, scale, scaling = _unscaled(flow, scores)
        if (product := flow.maker(scores, "MatMul")) is None:
            continue
        (query, early, left), (key, late, right) = (_unscaled(flow, t) for t in product.reads)
        found = (*left, *right, product, *scaling, masking or softmax, softmax, *guard.nodes, node)
        for cache in _caches(flow, key, value):
            nodes, inputs = flow.in_order((*found, *cache.nodes)), (query, *cache.tensors, *mask)
            made = {tensor.name for each in nodes for tensor in each.writes}
            fed = all(t.name not in made for t in (*inputs, guard.rows) if t)
            ranked = all(len(dims(t)) == rank for t in (query, *cache.tensors))
            if fed and ranked and flow.closed(nodes, next(node.writes)):
                yield AttentionPattern(
                    scale=scale * early * late * cache.scale,
                    repeats=cache.repeats,
                    zero_for_nan=bool(guard.nodes) and guard.rows is None,
                    **fields_of(nodes, *inputs, finish=guard.finish),
                )


def _guard(flow: Flow, weights: Tensor) -> _Guard:
    node = flow.maker(weights, "Where")
    if node is not None:
        condition, zero, source = node.reads
        if scalar(zero) == 0 and dims(source) and len(dims(source)) == len(dims(weights)):
            test = flow.maker(condition, "IsNaN")
            if test and next(test.reads).name == source.name:
                return _Guard(source, (test, node))
            if dims(condition)[-1:] == (1,):
                return _Guard(source, (node,), condition)
    return _Guard(weights)


class _Cache(NamedTuple):
    """One way to read the key and the value, and the nodes that it makes needless."""

    tensors: tuple[Tensor, Tensor]
    nodes: Sequence[Node] = ()
    repeats: tuple[_Repeat, ...] = ()
    scale: float = 1.0


def _caches(flow: Flow, key: Tensor, value: Tensor) -> Iterator[_Cache]:
    """The better comes first."""
    turning = flow.maker(key, "Transpose")
    if turning and tuple(turning.attributes.get("perm") or ()) == (0, 1, 3, 2):
        upright, scale, scaling = _unscaled(flow, next(turning.reads))
        keys, values = _repeat(flow, upright), _repeat(flow, value)
        if keys and values:
            nodes = (turning, *scaling, *keys.nodes, *values.nodes)
            yield _Cache((keys.source, values.source), nodes, (keys, values), scale)
    yield _Cache((key, value))


def _repeat(flow: Flow, tensor: Tensor) -> _Repeat | None:
    merging = flow.maker(tensor, "Reshape")
    spreading = flow.maker(merging.input(0), "Expand") if merging else None
    widening = flow.maker(spreading.input(0), "Unsqueeze", "Reshape") if spreading else None
    if not (merging and spreading and widening) or len(dims(next(widening.reads))) != 4:
        return None
    return _Repeat(next(widening.reads), (widening, spreading, merging))


def _unscaled(flow: Flow, tensor: Tensor) -> tuple[Tensor, float, list[Node]]:
    """What a tensor was before constants multiplied it, their product, and those nodes."""
    scale, nodes = 1.0, []
    while (node := flow.maker(tensor, "Mul", "Div")) and len(flow.readers[tensor.name]) == 1:
        sides = with_scalar(node)
        if sides is None or not 1e-6 < sides[1] < 1e6 or tensor.name in flow.outputs:
            break
        tensor, scale = sides[0], scale * sides[1] ** (1 if node.op == "Mul" else -1)
        nodes.append(node)
    return tensor, scale, nodes
