"""Checkpoints: the weights and the optimiser's variables, as a safetensors file.

Format 2 names its model by a digest of the ONNX file's own graph, and takes its checksum over the
tensors in the order of their keys. Format 1, which is only read, had a digest of the loaded graph,
and took the tensors in the trainer's order.
"""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from moorage._files import atomic_write
from moorage._progress import progress
from moorage.errors import FileError, InputError
from moorage.graph.values import Array
from moorage.training._model import TrainedModel
from moorage.training._variables import Variables

FORMAT = "moorage.checkpoint"
VERSION = "2"
_READABLE = ("1", VERSION)


def save(path: str | os.PathLike[str], variables: Variables, model: str, steps: int) -> None:
    tensors = {key: variables.read(*place) for key, place in _entries(variables).items()}
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "model": model,
        "regions": ", ".join(variables.regions),
        "steps": str(steps),
        "checksum": _checksum(str(steps), (tensors[key] for key in sorted(tensors))),
    }
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def restore(path: str | os.PathLike[str], variables: Variables, model: TrainedModel) -> int:
    """The number of steps taken. The file is checked whole before anything is written."""
    name, entries = repr(os.fspath(path)), _entries(variables)
    if not Path(path).is_file():
        raise FileError(f"There is no checkpoint file {name}.")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(name, metadata)
            old = metadata["version"] == "1"
            certain = metadata.get("model") == (model.loaded_identity if old else model.identity)
            if not (certain or (old and _has_the_weights(file, variables))):
                raise InputError(
                    f"Checkpoint {name} is of another model, "
                    "or of another choice of trainable weights."
                )
            _check_regions(name, metadata, variables)
            steps, keys = metadata.get("steps", ""), entries if old else sorted(entries)
            if _checksum(steps, _tensors(name, file, variables, keys)) != metadata.get("checksum"):
                raise InputError(f"Checkpoint {name} is damaged: its checksum does not match.")
            if not certain:
                warnings.warn(
                    f"Checkpoint {name} has format 1, and only the names and shapes of its weights "
                    "show that it is of this model. Save it again, to tie it to the model.",
                    stacklevel=3,
                )
            count = int(steps)
            for done, (key, place) in enumerate(entries.items(), 1):
                variables.write(*place, file.get_tensor(key))
                progress("Restoring a checkpoint", done, len(entries))
            return count
    except OSError as error:
        raise FileError(f"Cannot read checkpoint {name}: {error}.") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{name} is not a checkpoint, or is damaged: {error}.") from None


def _entries(variables: Variables) -> dict[str, tuple[str, int]]:
    regions = enumerate(variables.regions)
    return {f"{region}/{name}": (name, k) for k, region in regions for name in variables.weights}


def _check_format(name: str, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError(f"{name} is a safetensors file, but not a checkpoint of a Trainer.")
    if metadata.get("version") not in _READABLE:
        raise InputError(
            f"Checkpoint {name} has version {metadata.get('version')!r}, "
            f"and this release reads those up to {VERSION!r}. Upgrade Moorage."
        )


def _has_the_weights(file: Any, variables: Variables) -> bool:
    """Whether the file has weights of just these names and shapes."""
    keys: list[str] = file.keys()
    stored = {k: tuple(file.get_slice(k).get_shape()) for k in keys if k.startswith("weights/")}
    return stored == {f"weights/{name}": each.shape for name, each in variables.weights.items()}


def _check_regions(name: str, metadata: Mapping[str, str], variables: Variables) -> None:
    if metadata.get("regions") != (regions := ", ".join(variables.regions)):
        raise InputError(
            f"Checkpoint {name} is of another optimizer: it holds {metadata.get('regions')!r}, "
            f"and this trainer needs {regions!r}."
        )


def _tensors(name: str, file: Any, variables: Variables, keys: Iterable[str]) -> Iterator[Array]:
    for key in keys:
        entry, weight = file.get_slice(key), variables.weights[key.partition("/")[2]]
        if (entry.get_dtype(), tuple(entry.get_shape())) != ("F32", weight.shape):
            raise InputError(f"Checkpoint {name} is damaged: {key!r} has another shape or dtype.")
        yield file.get_tensor(key)


def _checksum(steps: str, tensors: Iterable[Array]) -> str:
    value = zlib.crc32(steps.encode())
    for tensor in tensors:
        value = zlib.crc32(np.ascontiguousarray(tensor).data, value)
    return f"{value:08x}"
