"""Checks a plugin's operators on the cases that it supplies."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

import moorage
from moorage.errors import FallbackWarning, InputError, MoorageError, UnsupportedError
from moorage.formats.expansion import OPSET
from moorage.graph.definitions import Case, Operator
from moorage.graph.values import Array, Node, Subgraph, Tensor
from moorage.testing._case import compare
from moorage.testing._journal import CallerError, Journal, run_checks
from moorage.testing._verdict import Result, Verdict, during, expect

_FORMS = ("fixed sizes", "an open first axis", "constant operands")


def check_operators(
    plugin: object,
    *,
    backends: Sequence[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    isolate: bool = False,
) -> Verdict:
    """Run each operator's cases on every backend that takes them, or on those of `backends`.

    `plugin` is the name of an installed plugin, or a module or an object to register.
    `isolate` runs the cases in a forked process, so that a native crash only fails its operator.
    """
    with moorage.Runtime(options=options) as runtime:
        name = plugin if isinstance(plugin, str) else runtime.register(plugin)
        runtime._backends.of_plugin(name)
        offered = (d for each in runtime._backends.registry.operators().values() for d in each)
        operators = [d.operator for d in offered if d.operator and d.plugin == name]
        if not operators:
            reason = runtime.plugins[name].reason or "It has no `moorage_operators`."
            raise InputError(f"Plugin {name!r} adds no operators. {reason}")
        tested = [operator for operator in operators if operator.cases]
        checks = {str(at): partial(_run, runtime, backends, each) for at, each in enumerate(tested)}
        found = run_checks(f"Checking {name}", checks, isolate=isolate, fail_fast=False)
    results = [replace(result, check=str(tested[int(result.check)])) for result in found]
    if bare := [operator.name for operator in operators if not operator.cases]:
        results.append(Result("no cases", "skipped", ", ".join(dict.fromkeys(bare)), 0.0))
    gaps = () if tested else ("None of the plugin's operators ran.",)
    return Verdict(name, tuple(results), "Plugin", gaps)


def _run(
    runtime: moorage.Runtime, backends: Sequence[str] | None, operator: Operator, journal: Journal
) -> str:
    try:
        ids = [target.id for target in runtime._backends.candidates(backends)]
    except MoorageError as error:
        raise CallerError(error) from None
    journal.note(case=str(operator))
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        return _check(runtime, ids, operator)


def _check(runtime: moorage.Runtime, backends: Sequence[str], operator: Operator) -> str:
    cases = list(operator.cases() if operator.cases else ())
    expect(
        cases and all(isinstance(case, Case) for case in cases), "`cases` must give Case values."
    )
    takers: dict[str, None] = {}
    for number, case in enumerate(cases, 1):
        refusals, ran = [], False
        for form, model, feeds in _models(operator, case):
            for backend in backends:
                with during(f"Case {number}, with {form}, on {backend!r}"):
                    try:
                        network = runtime.load(model, backends=[backend])
                    except UnsupportedError as refusal:
                        refusals.append(refusal)
                        continue
                    with network:
                        _verify(network, feeds, case)
                ran, takers[backend] = True, None
        expect(ran, f"Case {number} runs nowhere: {refusals and refusals[0]}")
    return f"{len(cases)} case{'s' * (len(cases) > 1)} on {', '.join(takers)}"


def _verify(network: moorage.Network, feeds: Mapping[str, Array], case: Case) -> None:
    """Run twice: the second run finds what the first one left in memory."""
    for outputs in (network.run(feeds), network.run(feeds)):
        for position, expected in enumerate(case.outputs):
            if expected is not None:
                name, wanted = f"y{position}", np.asarray(expected)
                compare(f"output {position}", outputs[name], wanted, "the case")
                stated = network.outputs[name].shape
                pairs = zip(stated or (), wanted.shape, strict=False)
                fits = all(size == true for size, true in pairs if isinstance(size, int))
                expect(fits, f"output {position} is said to be {stated}, and is {wanted.shape}.")


def _models(
    operator: Operator, case: Case
) -> Iterator[tuple[str, onnx.ModelProto, dict[str, Array]]]:
    """The node alone, in each of `_FORMS`, with no type stated for its outputs."""
    arrays = {f"x{at}": np.asarray(x) for at, x in enumerate(case.inputs) if x is not None}
    outputs = [
        None if y is None else Tensor(f"y{at}", None, None) for at, y in enumerate(case.outputs)
    ]
    attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in case.attributes.items()}
    opsets = operator.opsets or range(1, OPSET + 1 if not operator.domain else 2)
    opset = opsets[0] if operator.domain else max(opsets[0], min(opsets[-1], OPSET))
    for form in _FORMS[: 3 if len(arrays) > 1 else 2]:
        tensors = {}
        for count, (name, x) in enumerate(arrays.items()):
            opened = form == _FORMS[1] and not count and x.ndim
            fed = Tensor(name, x.dtype, ("n", *x.shape[1:]) if opened else x.shape)
            tensors[name] = Tensor.of(name, x) if form == _FORMS[2] and count else fed
        inputs = tuple(tensors.get(f"x{at}") for at in range(len(case.inputs)))
        node = Node(
            "case", operator.name, inputs, tuple(outputs), attributes, opset, operator.domain
        )
        given = tuple(tensor for tensor in node.reads if not tensor.constant)
        model = Subgraph((node,), given, tuple(node.writes)).to_onnx()
        yield form, model, {tensor.name: arrays[tensor.name] for tensor in given}
