"""Every check by name, and the two ways to run them."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from moorage._progress import progress
from moorage.errors import FallbackWarning, InputError, unknown
from moorage.memory import Allocator
from moorage.testing import _claims, _endurance, _memory, _operators
from moorage.testing._subject import Subject, Trial
from moorage.testing._verdict import NotChecked, Result, Verdict, explain

_TIME_LIMIT = 15.0
_CHECKS: Mapping[str, Callable[[Trial], str]] = {
    check.__name__: check
    for check in (
        _memory.allocators,
        _memory.handles,
        _operators.bounds,
        _operators.operators,
        _operators.shapes,
        _claims.dtypes,
        _claims.sources,
        _claims.protected_content,
        _claims.non_const_weights,
        _claims.managed_memory,
        _memory.imports,
        _memory.swaps,
        _endurance.threads,
        _endurance.leaks,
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
    time_limit: float = _TIME_LIMIT,
    full: bool = False,
) -> Verdict:
    """Run the checks on the backend with this id. One that is absent or unavailable raises.

    `plugin` is a module or an object to register, for a backend that is not installed.
    `allocators` are checked with the backend, and stand for sources that the kit cannot supply.
    A check that goes through the operators starts no case after `time_limit` seconds, and says so.
    `full` runs all of ONNX's cases for each operator, and not just one, with no time limit.
    """
    names = CHECKS if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in _CHECKS:
            raise unknown("check", name, CHECKS)
    if not names:
        raise InputError(f"Name at least one check: {', '.join(CHECKS)}.")
    subject = Subject(backend, plugin, dict(options or {}), tuple(allocators), time_limit, full)
    with subject.started():
        pass  # a wrong id or option is the caller's mistake, and no failure of the backend
    results = []
    for done, name in enumerate(names, 1):
        results.append(_run(subject, name))
        progress(f"Checking {backend}", done, len(names))
    return Verdict(backend, tuple(results))


def _run(subject: Subject, name: str) -> Result:
    start = time.perf_counter()
    state: Literal["passed", "failed", "skipped"]
    try:
        ignoring = warnings.catch_warnings(action="ignore", category=FallbackWarning)
        with ignoring, subject.started() as trial:
            state, detail = "passed", _CHECKS[name](trial)
    except NotChecked as reason:
        state, detail = "skipped", str(reason)
    except (Exception, SystemExit) as error:
        state, detail = "failed", explain(error)
    return Result(name, state, detail, time.perf_counter() - start)


class BackendSuite:
    """Subclass it as `Test...` and set `backend`: pytest then runs each check as a test.

    The other attributes are the arguments of `check_backend`, but by default with no time limit.
    """

    backend: str
    plugin: object | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    allocators: Sequence[Allocator] = ()
    time_limit = math.inf
    full = False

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
        ).results
        if result.state == "failed":
            pytest.fail(result.detail, pytrace=False)
        if result.state == "skipped":
            pytest.skip(result.detail)
