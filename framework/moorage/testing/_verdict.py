"""What the checks found."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from moorage._text import printable
from moorage.errors import MoorageError

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
"""Told of each activity as it begins, so that a crash can be put down to one."""


class ConformanceError(MoorageError, AssertionError):
    """A backend or an allocator broke its contract."""


class NotChecked(Exception):
    """Ends a check that does not apply to the backend, or cannot be made on this machine."""


@dataclass(frozen=True, slots=True)
class Failure:
    """One thing that a check found wrong."""

    case: str | None
    """The name of the model that showed it, if one did."""
    detail: str


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of one check."""

    check: str
    state: Literal["passed", "failed", "skipped"]
    detail: str
    """What was covered, what went wrong, or why the check was not made."""
    seconds: float
    failures: tuple[Failure, ...] = ()
    """All of them, where `detail` has the first few."""
    gap: str | None = None
    """What the check left undone, if it was cut short."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The results of one backend, or of one plugin's operators."""

    backend: str
    """Its id, or the plugin's name."""
    results: tuple[Result, ...]
    _kind: str = field(default="Backend", repr=False)
    gaps: tuple[str, ...] = ()
    """Why the verdict is incomplete."""

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.state == "failed")

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def complete(self) -> bool:
        """Whether all was tried. One that has `passed` may still have left a fault unseen."""
        return not self.gaps

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "passed": self.passed,
            "complete": self.complete,
            "gaps": list(self.gaps),
            "results": [
                asdict(result) | {"failures": list(map(asdict, result.failures))}
                for result in self.results
            ],
        }

    def __str__(self) -> str:
        width = max((len(result.check) for result in self.results), default=0)
        lines = []
        for result in self.results:
            state = result.state.upper() if result.state == "failed" else result.state
            lead = f"{state:<7}  {result.check:<{width}}  "
            detail = map(printable, result.detail.splitlines())
            lines.append(lead + f"\n{' ' * len(lead)}".join(detail))
        lines += (f"INCOMPLETE: {printable(gap)}" for gap in self.gaps)
        counts = Counter(result.state for result in self.results)
        total = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
        return "\n".join([*lines, f"{self._kind} {self.backend!r}: {total}."])


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise ConformanceError(fault)


@contextmanager
def during(activity: str) -> Iterator[None]:
    """Say what was going on when something failed."""
    if tell := listener.get():
        tell(activity)
    try:
        yield
    except NotChecked:
        raise
    except (Exception, SystemExit) as error:
        raise ConformanceError(f"{activity}: {explain(error)}") from error
    finally:
        if tell:
            tell("")


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, MoorageError) else f"{type(error).__name__}: {error}"
