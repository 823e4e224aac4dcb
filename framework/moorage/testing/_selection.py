"""Which of ONNX's cases a default check runs: enough to try each thing that an operator has."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import onnx

from moorage.testing._case import Case


def forms(case: Case) -> Iterator[Case]:
    """ONNX's cases feed every operand, where real models store most of them."""
    if len(case.inputs) > 1:
        yield case.with_weights
    yield case


def enough(cases: Sequence[Case], takes: Callable[[Case], bool]) -> Iterator[Case]:
    """Of one operator's cases, each that the backend takes and that tries something new.

    That is a kind of value of an attribute, where the result depends on it; an attribute's
    default; an optional input or output; or operands that are stored, or fed.
    """
    names = {attribute.name for case in cases for attribute in _node(case).attribute}
    tried: set[Hashable] = set()
    for case in cases:
        node = _node(case)
        traits: set[Hashable] = {("default", name) for name in names}
        traits -= {("default", attribute.name) for attribute in node.attribute}
        traits |= {("input", at) for at, name in enumerate(node.input) if name}
        traits |= {("output", at) for at, name in enumerate(node.output) if name}
        fresh = (each for each in node.attribute if _kind(each) not in tried)
        traits |= {_kind(each) for each in fresh if matters(case, each.name)}
        for form in forms(case):
            own = traits | {("fed", form is case)}
            if not own <= tried and takes(form):
                tried |= own
                yield form


@cache
def matters(case: Case, attribute: str) -> bool:
    """Whether the case would fail on a backend that ignored the attribute."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given = model.graph.node[0].attribute
    given.remove(next(each for each in given if each.name == attribute))
    try:
        case.verify(replace(case, model=model, published=None).expected)
    except Exception:  # the oracle raises whatever NumPy does
        return True
    return False


def _node(case: Case) -> onnx.NodeProto:
    node: onnx.NodeProto = case.model.graph.node[0]
    return node


def _kind(attribute: onnx.AttributeProto) -> Hashable:
    """Each word and each choice is a kind of its own. Numbers are alike but for their signs."""
    choice = attribute.i if attribute.name in ("to", "dtype") else attribute.i < 0
    return attribute.name, attribute.s, choice
