"""What onnxruntime says of itself, its execution providers, and its process-wide switches."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from moorage.errors import InputError

__version__ = "1.32.0"
"""The release of onnxruntime whose API this follows. Libraries compare it with what they need."""

PROVIDER = "CPUExecutionProvider"
"""The one provider. It stands for Moorage, on whichever backends, since tensors are the host's."""

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def set_default_logger_severity(severity: int) -> None:
    """Moorage logs through `logging`, so this changes nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Moorage logs through `logging`, so this changes nothing."""


def enable_telemetry_events() -> None:
    """Moorage has no telemetry."""


def disable_telemetry_events() -> None:
    """Moorage has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Moorage needs none of those libraries."""


def check_providers(providers: Providers | None, options: Sequence[object] | None) -> None:
    """Warn of each provider that is not here, and go on without it, as onnxruntime does."""
    wanted = [providers] if isinstance(providers, str) else providers or ()
    if wanted and options and len(options) != len(wanted):
        warnings.warn("`providers` and `provider_options` differ in length.", stacklevel=3)
    for provider in wanted:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != PROVIDER:
                    warnings.warn(
                        f"Specified provider {name!r} is not in available provider names. Moorage "
                        "stands in here, and moorage.ort.install() chooses its backends.",
                        stacklevel=3,
                    )
            case _:
                raise InputError(f"A provider is a name or (name, options), not {provider!r:.60}.")
