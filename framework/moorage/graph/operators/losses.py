"""The classification losses."""

from __future__ import annotations

from moorage.graph.formula import INDEX
from moorage.graph.operators.builder import Builder, Reader
from moorage.graph.operators.definition import operator
from moorage.graph.operators.slices import Slices
from moorage.graph.operators.softmax import log_probabilities
from moorage.graph.operators.terms import Index, Term, checked, const, every, where, wide

_CHOICES = {"reduction": ("none", "sum", "mean")}


def _likelihood_loss(op: Builder, logarithm: Reader) -> None:
    x = op.input(0)
    op.require(x.rank >= 2, "its input must have at least 2 dimensions")
    labels, classes = op.shaped(1, x.shape[:1] + x.shape[2:]), x.shape[1]
    op.require(classes or not labels.count, "it has labels but no classes")
    weights = op.optional(2) and op.shaped(2, (classes,))

    def counts(index: Index) -> Term:
        if "ignore_index" not in op.node.attributes:
            return every(())
        return labels[index].to(INDEX).ne(op.integer("ignore_index"))

    def label(index: Index) -> Term:
        return checked(where(counts(index), labels[index], 0), classes, wrap=False)

    def weight(index: Index) -> Term:
        own = weights[label(index)] if weights else const(1, wide(x.dtype))
        return where(counts(index), own, 0)

    def loss(index: Index) -> Term:
        picked = logarithm((index[0], label(index), *index[1:]))
        return where(counts(index), -picked * weight(index), 0)

    match op.text("reduction", "mean"):
        case "none":
            op.output(x.dtype, labels.shape, loss)
        case "sum":
            op.output(x.dtype, (), lambda _: op.sum(labels.shape, loss))
        case _:
            shape = labels.shape
            op.output(x.dtype, (), lambda _: op.sum(shape, loss) / op.sum(shape, weight))


@operator("NegativeLogLikelihoodLoss", "F X F?", choices=_CHOICES)
def negative_log_likelihood(op: Builder) -> None:
    _likelihood_loss(op, op.input(0).__getitem__)


@operator("SoftmaxCrossEntropyLoss", "F X F?", outputs=2, choices=_CHOICES)
def softmax_cross_entropy(op: Builder) -> None:
    x = op.input(0)
    logarithm = log_probabilities(Slices(op, x.shape, [op.axis(1, x.rank)]), x)
    _likelihood_loss(op, logarithm)
    op.output(x.dtype, x.shape, logarithm, position=1)
