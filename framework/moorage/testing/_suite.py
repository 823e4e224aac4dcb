"""Every check by name, and the two ways to run them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any

from moorage._arguments import checked_flag
from moorage.errors import FallbackWarning, InputError, MoorageError, unknown
from moorage.memory import Allocator
from moorage.testing import (
    _claims,
    _endurance,
    _extensions,
    _language,
    _loops,
    _memory,
    _models,
    _onnx_cases,
    _operators,
)
from moorage.testing._journal import CallerError, Journal, run_checks
from moorage.testing._subject import Subject, Trial
from moorage.testing._verdict import Result, Verdict

NOTHING_RAN = "None of the backend's operators ran."
_CHECKS: Mapping[str, Callable[[Trial], str]] = {
    check.__name__: check
    for check in (
        _memory.allocators,
        _memory.handles,
        _language.nests,
        _language.indices,
        _memory.swaps,
        _operators.shapes,
        _operators.symbolic_sizes,
        _extensions.narrow_types,
        _loops.loops,
        _loops.counts,
        _extensions.storable,
        _extensions.caches_in_place,
        _claims.dtypes,
        _claims.sources,
        _claims.protected_content,
        _claims.non_const_weights,
        _claims.managed_memory,
        _memory.imports,
        _endurance.threads,
        _endurance.leaks,
        # The long ones come last, so that `fail_fast` seldom waits for them.
        _operators.bounds,
        _operators.operators,
        _models.models,
    )
}
CHECKS = tuple(_CHECKS)
"""The names of the checks, in the order in which they run."""


def check_backend(
    backend: str,
    *,
    plugin: object | None = None,
    options: Mapping[str, Any] | None = None,
    allocators: Sequence[Allocator] = (),
    only: Iterable[str] | None = None,
    time_limit: float = math.inf,
    full: bool = False,
    models: Sequence[Any] = (),
    isolate: bool = False,
    fail_fast: bool = False,
) -> Verdict:
    """Run the checks on the backend with this id. One that is absent or unavailable raises.

    `plugin` is a module or an object to register, for a backend that is not installed.
    `allocators` are checked with the backend, and stand for sources that the kit cannot supply.
    `models` are the author's own: each is what `Runtime.load` takes, or a pair of that and inputs.
    `full` runs all of ONNX's cases, and not just enough to vary each attribute, with no time limit.
    `isolate` runs the checks in a forked process, so that a native crash only fails its case.

    The verdict is incomplete if `only` leaves a check out, if `time_limit` ends one (it starts no
    case after so many seconds), or if `fail_fast` stops at a failure.
    """
    names = CHECKS if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in _CHECKS:
            raise unknown("check", name, CHECKS)
    if not names:
        raise InputError(f"Name at least one check: {', '.join(CHECKS)}.")
    isolate, fail_fast = checked_flag("isolate", isolate), checked_flag("fail_fast", fail_fast)
    own = _models.parse_models(models)
    subject = Subject(
        backend, plugin, dict(options or {}), tuple(allocators), own, time_limit, full, fail_fast
    )
    if isolate and {"bounds", "operators"}.intersection(names):
        _onnx_cases.by_operator()  # once, and not again after each crash
    opened: list[bool] = []
    checks = {name: partial(_run, subject, name, opened) for name in names}
    results = run_checks(f"Checking {backend}", checks, isolate=isolate, fail_fast=fail_fast)
    return Verdict(backend, tuple(results), gaps=tuple(_gaps(results)))


def _run(subject: Subject, name: str, opened: list[bool], journal: Journal) -> str:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FallbackWarning))
        journal.note(activity="While the backend was opened")
        try:
            trial = stack.enter_context(subject.started(journal))
        except MoorageError as error:
            if opened:
                raise
            raise CallerError(error) from None  # such as a wrong id or option
        opened.append(True)
        journal.note(activity="")
        return _CHECKS[name](trial)


def _gaps(results: Sequence[Result]) -> Iterator[str]:
    states = {result.check: result.state for result in results}
    if missing := [name for name in CHECKS if name not in states]:
        yield f"These checks did not run: {', '.join(missing)}."
    yield from (f"{result.check}: {result.gap}" for result in results if result.gap)
    if states.get("operators") == "skipped" and states.get("models", "skipped") == "skipped":
        yield NOTHING_RAN


class BackendSuite:
    """The conformance kit as a pytest class.

    Subclass it as `Test...` and set `backend`: pytest then runs each check as a test.

    The other attributes are the arguments of `check_backend`.
    """

    backend: str
    plugin: object | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    allocators: Sequence[Allocator] = ()
    time_limit = math.inf
    full = False
    models: Sequence[Any] = ()
    isolate = False

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if metafunc.function.__name__ == "test_conforms":
            metafunc.parametrize("check", CHECKS)

    def test_conforms(self, check: str) -> None:
        import pytest

        (result,) = check_backend(
            self.backend,
            plugin=self.plugin,
            options=self.options,
            allocators=self.allocators,
            only=[check],
            time_limit=self.time_limit,
            full=self.full,
            models=self.models,
            isolate=self.isolate,
        ).results
        if result.state == "failed":
            pytest.fail(result.detail, pytrace=False)
        if result.state == "skipped":
            pytest.skip(result.detail)
