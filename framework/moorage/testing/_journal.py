"""Running checks in turn, here or in a child process that a native crash may end."""

from __future__ import annotations

import faulthandler
import logging
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, Literal, NoReturn, TypeAlias

from moorage._progress import logger, progress
from moorage.errors import MoorageError
from moorage.testing._verdict import Failure, NotChecked, Result, explain, listener

Outcome: TypeAlias = Literal["passed", "refused", "unsized"] | Failure
Check: TypeAlias = Callable[["Journal"], str]
"""Returns what it covered. It fails by raising, or by leaving a failure in the journal."""

_MAX_CRASHES = 25
_MAX_LISTED = 10


class CallerError(Exception):
    """Carries an error that is the caller's, and no failure of the backend, out of a check."""


@dataclass
class Journal:
    """How far one check has come. It outlives a crash, and the check goes on from it."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By case, for a check that goes through many."""
    case: str | None = None
    """The one at hand."""
    resumable: bool = False
    """Whether the check would pass over that case, if it had an outcome."""
    activity: str = ""
    gap: str | None = None
    title: str = ""
    """For its progress bar."""
    send: Callable[[tuple[Any, ...]], None] = field(default=lambda event: None, repr=False)

    def note(self, **facts: Any) -> None:
        vars(self).update(facts)
        self.send(("note", facts))

    def record(self, case: str, outcome: Outcome) -> None:
        self.outcomes[case] = outcome
        self.send(("record", case, outcome))
        self.note(resumable=False)

    @property
    def failures(self) -> list[Failure]:
        return [each for each in self.outcomes.values() if isinstance(each, Failure)]

    def failed(self, check: str, seconds: float, last: str | None = None) -> Result:
        """`last` is what ended the check, if it did not come to its end."""
        failures = self.failures
        lines = [f"{len(failures)} of {len(self.outcomes)} cases fail."] if failures else []
        lines += (f"{each.case}: {each.detail}" for each in failures[:_MAX_LISTED])
        if len(failures) > _MAX_LISTED:
            lines.append(f"and {len(failures) - _MAX_LISTED} more, which the JSON lists")
        if last is not None:
            lines.append(last)
            failures.append(Failure(self.case, last))
        return Result(check, "failed", "\n".join(lines), seconds, tuple(failures), self.gap)


def run_checks(
    title: str, checks: Mapping[str, Check], *, isolate: bool, fail_fast: bool
) -> list[Result]:
    results: list[Result] = []
    logger.addFilter(_is_ours)
    try:
        for result in _in_children(checks, fail_fast) if isolate else _here(checks, Journal()):
            results.append(result)
            progress(title, len(results), len(checks))
            if fail_fast and result.state == "failed":
                break
    except CallerError as caller_error:
        raise caller_error.args[0] from None
    finally:
        logger.removeFilter(_is_ours)
    return results


def _is_ours(record: logging.LogRecord) -> bool:
    """Each small load would tell of its own progress too."""
    return record.getMessage().startswith("Checking ")


def _here(checks: Mapping[str, Check], journal: Journal) -> Iterator[Result]:
    """`journal` is that of the first check."""
    for name, check in checks.items():
        yield _result(name, check, journal)
        journal = Journal(send=journal.send)


def _result(name: str, check: Check, journal: Journal) -> Result:
    start, journal.title = time.perf_counter(), f"Checking {name}"
    state: Literal["passed", "skipped"]
    token = listener.set(lambda activity: journal.note(activity=activity))
    try:
        state, detail = "passed", check(journal)
    except CallerError:
        raise
    except NotChecked as reason:
        state, detail = "skipped", str(reason)
    except (Exception, SystemExit) as error:
        return journal.failed(name, time.perf_counter() - start, explain(error))
    finally:
        listener.reset(token)
    if journal.failures:
        return journal.failed(name, time.perf_counter() - start)
    return Result(name, state, detail, time.perf_counter() - start, (), journal.gap)


def _in_children(checks: Mapping[str, Check], fail_fast: bool) -> Iterator[Result]:
    """One child runs them all. After a crash, the next goes on with the case that follows."""
    waiting, journal, crashes, start = dict(checks), Journal(), 0, time.perf_counter()
    while waiting:
        with tempfile.TemporaryFile("w+") as trace, _Child(waiting, journal, trace) as child:
            for kind, *facts in child.events():
                if kind == "note":
                    journal.note(**facts[0])
                elif kind == "record":
                    journal.record(*facts)
                elif kind == "caller_error":
                    raise CallerError(*facts)
                else:
                    del waiting[facts[0].check]
                    yield replace(facts[0], seconds=time.perf_counter() - start)
                    journal, crashes, start = Journal(), 0, time.perf_counter()
            crash = _describe(child.wait(), journal, trace)
        if not waiting:
            return
        name, crashes = next(iter(waiting)), crashes + 1
        if journal.resumable and journal.case:
            journal.record(journal.case, Failure(journal.case, crash))
            if crashes < _MAX_CRASHES and not fail_fast:
                continue
            journal.gap = f"It stopped at crash number {crashes}."
            yield journal.failed(name, time.perf_counter() - start)
        else:
            where = f"{journal.case}: " if journal.case and journal.case not in crash else ""
            yield journal.failed(name, time.perf_counter() - start, where + crash)
        del waiting[name]
        journal, crashes, start = Journal(), 0, time.perf_counter()


class _Child:
    """A forked process that runs checks, and tells of each step before it takes it."""

    def __init__(self, checks: Mapping[str, Check], journal: Journal, trace: IO[str]) -> None:
        self._reader, writer = Pipe(duplex=False)
        _flush()
        self._pid = os.fork()
        if not self._pid:
            self._reader.close()
            _work(checks, journal, writer, trace)
        writer.close()

    def events(self) -> Iterator[tuple[Any, ...]]:
        with suppress(EOFError, OSError):
            while True:
                yield self._reader.recv()

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        _, status = os.waitpid(self._pid, 0)
        self._pid = 0
        return os.waitstatus_to_exitcode(status)

    def __enter__(self) -> _Child:
        return self

    def __exit__(self, *error: object) -> None:
        self._reader.close()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self.wait()


def _work(
    checks: Mapping[str, Check], journal: Journal, writer: Connection, trace: IO[str]
) -> NoReturn:
    status = 1
    try:
        # A handler of the parent's could hide a crash: PoCL's steps over a division by zero.
        faulthandler.disable()
        for crash in (signal.SIGFPE, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL):
            signal.signal(crash, signal.SIG_DFL)
        faulthandler.enable(trace, all_threads=False)
        for result in _here(checks, replace(journal, send=writer.send)):
            writer.send(("result", result))
        status = 0
    except CallerError as caller_error:
        error: MoorageError = caller_error.args[0]
        writer.send(("caller_error", error))
    finally:
        _flush()
        os._exit(status)  # the parent's exit handlers are not ours to run


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _describe(status: int, journal: Journal, trace: IO[str]) -> str:
    if status < 0:
        names = {each.value: each.name for each in signal.Signals}
        ending = f"the process crashed with {names.get(-status, f'signal {-status}')}"
    else:
        ending = f"the process exited with status {status}"
    trace.seek(0)
    if frame := re.search(r'File "(.*)", line (\d+) in (.*)', trace.read()):
        ending += f", in {frame[3]} at {frame[1]}:{frame[2]}"
    return f"{journal.activity}: {ending}." if journal.activity else f"{ending}."
