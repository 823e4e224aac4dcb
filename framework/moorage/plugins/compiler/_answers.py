"""Checks of what a code generator declares and answers, which name a slip where it is made."""

from collections.abc import Collection, Mapping, Sequence

from moorage.errors import PluginError
from moorage.plugins.compiler._claims import Anchor, Claim, Launch

_CHOICES: Mapping[str, Collection[str]] = {
    "task_dtypes": ("float32", "float16", "int8", "uint8", "int32"),
    "weight_dtypes": ("float32", "float16", "bfloat16", "int8", "int4"),
    "task_features": ("rms", "shared_heads", "half_cache", "zero_for_nan"),
    "node_kernels": ("TopK", "RoiAlign", "NonZero", "Suppress"),
}


def check_declarations(backend: object) -> None:
    for attribute, choices in _CHOICES.items():
        for name in getattr(backend, attribute):
            if not isinstance(name, str) or name not in choices:
                raise PluginError(
                    f"{type(backend).__name__}.{attribute} has {name!r}. It is a collection of "
                    f"strings, from among {', '.join(map(repr, choices))}."
                )


def checked_claim(backend: object, anchor: Anchor, claim: object) -> Claim | None:
    if not claim:
        return None
    method, kind = f"{type(backend).__name__}.claim", anchor.kind.__name__
    if not isinstance(claim, Claim):
        raise PluginError(f"{method} returned {claim!r:.60} for a {kind}, not a Claim or None.")
    if claim.packing and not anchor.constant:
        raise PluginError(
            f"{method} returned a Packing for a {kind} that has no weights to pack. "
            "Give one only if `anchor.constant`."
        )
    return claim


def checked_launches(
    backend: object, method: str, outputs: Collection[str], launches: object
) -> Sequence[Launch] | None:
    """`outputs` are the buffers of which the launches must name one."""
    if launches is None:
        return None
    method = f"{type(backend).__name__}.{method}"
    if not isinstance(launches, Sequence) or not all(isinstance(e, Launch) for e in launches):
        raise PluginError(
            f"{method} returned a {type(launches).__name__}, not a list of Launch values or None."
        )
    if not any(name in launch.buffers for launch in launches for name in outputs):
        raise PluginError(
            f"{method} returned no launch that has the task's output among its `buffers`. "
            "To leave a task to nests, return None."
        )
    return launches
