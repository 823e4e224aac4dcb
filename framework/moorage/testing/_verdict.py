"""What the checks found."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from moorage._text import printable
from moorage.errors import MoorageError


class ConformanceError(MoorageError, AssertionError):
    """A backend or an allocator broke its contract."""


class NotChecked(Exception):
    """Ends a check that does not apply to the backend, or cannot be made on this machine."""


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of one check."""

    check: str
    state: Literal["passed", "failed", "skipped"]
    detail: str
    """What was covered, what went wrong, or why the check was not made."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Verdict:
    """The results of one backend, or of one plugin's operators."""

    backend: str
    """Its id, or the plugin's name."""
    results: tuple[Result, ...]
    _kind: str = field(default="Backend", repr=False)

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.state == "failed")

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        results = [asdict(result) for result in self.results]
        return {"backend": self.backend, "passed": self.passed, "results": results}

    def __str__(self) -> str:
        width = max((len(result.check) for result in self.results), default=0)
        lines = []
        for result in self.results:
            state = result.state.upper() if result.state == "failed" else result.state
            lead = f"{state:<7}  {result.check:<{width}}  "
            detail = map(printable, result.detail.splitlines())
            lines.append(lead + f"\n{' ' * len(lead)}".join(detail))
        counts = Counter(result.state for result in self.results)
        total = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        return "\n".join([*lines, f"{self._kind} {self.backend!r}: {total}."])


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise ConformanceError(fault)


@contextmanager
def during(activity: str) -> Iterator[None]:
    """Say what was going on when something failed."""
    try:
        yield
    except NotChecked:
        raise
    except (Exception, SystemExit) as error:
        raise ConformanceError(f"{activity}: {explain(error)}") from error


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, MoorageError) else f"{type(error).__name__}: {error}"
