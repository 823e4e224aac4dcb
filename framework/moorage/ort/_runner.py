"""The inside of a session: it loads the model, and runs it on inputs as onnxruntime takes them."""

from __future__ import annotations

import copy
import operator
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from moorage import MoorageError, Network
from moorage._fork import watch_forks
from moorage.errors import InputError
from moorage.ort import _errors, _loader
from moorage.ort._model import Header
from moorage.ort._options import RunOptions, SessionOptions


class Runner:
    """One model, loaded.

    Overridable initializers start as constants, which are quicker. The first run that feeds one
    loads the model again, with that one as an input.
    """

    _workers: ThreadPoolExecutor | None

    def __init__(self, model: str | bytes, options: SessionOptions | None) -> None:
        self._model, self._options = model, copy.deepcopy(options) or SessionOptions()
        self._loader = _loader.current
        if path := self._options.optimized_model_filepath:
            warnings.warn(f"moorage.ort writes no optimised model to {path!r}.", stacklevel=3)
        try:
            self.header = Header(model, self._options)
            self.network = self._load(frozenset())
        except MoorageError as error:
            raise _errors.translated(error) from error.__cause__
        self.outputs = self.header.inferred_outputs(self.network.outputs)
        self._output_names = [each.name for each in self.outputs]
        self._constants = frozenset(each.name for each in self.header.overridable)
        self._scalars = {name for name, each in self.network.inputs.items() if each.shape == ()}
        self._after_fork()
        watch_forks(self)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        check_not_terminated(options)
        if isinstance(names, str) or not hasattr(feed, "items"):
            raise TypeError("run() takes a list of the outputs' names or None, and then a dict.")
        try:
            if self._constants and not self._constants.isdisjoint(feed):
                self._reload_with_overrides(feed.keys())
            scalars = self._scalars
            for name, value in feed.items():
                if type(value) is not np.ndarray or (name in scalars and value.ndim):
                    feed = self.converted(feed)
                    break
            results = self.network.run(feed, names or None)
        except MoorageError as error:
            raise _errors.translated(error) from error.__cause__
        return [results[name] for name in names or self._output_names]

    def converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Lists take the input's own type, and one element in any shape serves as a scalar."""
        inputs = self.network.inputs
        arrays = {}
        for name, value in feed.items():
            dtype = (
                inputs[name].dtype if name in inputs and isinstance(value, list | tuple) else None
            )
            if dtype is None and not hasattr(value, "__array__"):
                arrays[name] = value
                continue
            try:
                array = np.asarray(value, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"Input {name!r} cannot be read as an array: {error}") from None
            arrays[name] = array.reshape(()) if name in self._scalars and array.size == 1 else array
        return arrays

    def in_background(self, work: Callable[[], None]) -> None:
        """The worker is not the network's own, from which a callback could not load a model."""
        with self._lock:
            if self._workers is None:
                self._workers = ThreadPoolExecutor(self._loader.concurrency or 1, "moorage-ort")
        self._workers.submit(work).add_done_callback(Future.result)  # which logs an exception

    def __reduce__(self) -> tuple[type[Runner], tuple[object, ...]]:
        return Runner, (self._model, self._options)

    def _load(self, overridable: Set[str]) -> Network:
        threads = operator.index(self._options.intra_op_num_threads)
        return self._loader.load(
            self._model, threads, shapes=self.header.fixed, overridable=sorted(overridable)
        )

    def _reload_with_overrides(self, fed: Set[str]) -> None:
        with self._lock:
            if (constants := self._constants - fed) != self._constants:
                self.network = self._load({a.name for a in self.header.overridable} - constants)
                self._scalars = {n for n, each in self.network.inputs.items() if each.shape == ()}
                self._constants = constants

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._workers = None


def check_not_terminated(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise _errors.Fail("The run was refused, since its options have `terminate` set.")
