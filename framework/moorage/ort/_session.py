"""`InferenceSession`: a network behind onnxruntime's methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moorage import Network
from moorage.ort import _errors
from moorage.ort._binding import IOBinding
from moorage.ort._environment import PROVIDER, Providers, check_providers
from moorage.ort._model import ModelMetadata, NodeArg
from moorage.ort._options import RunOptions, SessionOptions
from moorage.ort._runner import Runner
from moorage.ort._values import OrtValue


class InferenceSession:
    """A loaded model. Any number of threads may run it. A pickled one loads its model again."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs` steer onnxruntime's optimiser and its fallback, and mean nothing here."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"A model is a path or bytes, not {type(path_or_bytes).__name__}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"`sess_options` is a SessionOptions, not {sess_options!r:.60}.")
        check_providers(providers, provider_options)
        # Libraries read these three, private though they are in onnxruntime too.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = sess_options
        self._runner = Runner(self._model_path or self._model_bytes or b"", sess_options)

    @property
    def moorage_network(self) -> Network:
        """The network behind the session, for its report or its profile."""
        return self._runner.network

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all of them in the model's order."""
        return self._runner.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`, with "" for no error."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self._runner.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            callback(outputs, user_data, message)

        self._runner.in_background(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(
            map(OrtValue, self._runner.run(output_names, input_dict_ort_values, run_options))
        )

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self._runner, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._runner.header.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._runner.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._runner.header.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._runner.header.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options or SessionOptions()

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """A failed run is never tried again on another provider, so this changes nothing."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on, so this changes nothing."""

    def end_profiling(self) -> str:
        """The profile's file, which is "" where profiling was off."""
        if self.get_session_options().enable_profiling:
            raise _errors.NotImplemented(
                "moorage.ort does not support onnxruntime's profiles. "
                "Use session.moorage_network.profile(inputs)."
            )
        return ""
