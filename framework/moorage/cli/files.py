"""Tensors from the files that people have, and results into a file."""

import math
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moorage._files import atomic_write
from moorage.cli.images import Preparation, read_image
from moorage.errors import FileError, InputError, MoorageError, unknown
from moorage.graph.values import Array, Tensor


def read_inputs(
    given: Sequence[str] | None, inputs: Mapping[str, Tensor], preparation: Preparation
) -> dict[str, Array]:
    """Each item is NAME=FILE. A file alone does if it names its arrays, or there is one input."""
    feeds: dict[str, Array] = {}
    for item in given or ():
        name, path = _split(item, inputs)
        for key, array in _read(path, name, inputs, preparation).items():
            if key in feeds:
                raise InputError(f"Input {key!r} is given twice.")
            feeds[key] = array
    return feeds


def random_inputs(inputs: Mapping[str, Tensor]) -> dict[str, Array]:
    """Seeded values. Integers are ones, which suit both a token and a mask."""
    random, feeds = np.random.default_rng(0), {}
    for name, tensor in inputs.items():
        if tensor.shape is None or not all(type(dim) is int for dim in tensor.shape[1:]):
            shape = "unknown" if tensor.shape is None else list(tensor.shape)
            named = [dim for dim in (tensor.shape or ())[1:] if isinstance(dim, str)]
            ways = f"--shape {name}=..." + (f" or --dim {named[0]}=..." if named else "")
            raise InputError(f"The shape of {name!r} is {shape}. Fix it with {ways}")
        dims = [dim if type(dim) is int else 1 for dim in tensor.shape]
        if math.prod(size or 1 for size in dims) > sys.maxsize // 8:
            raise InputError(f"The shape of {name!r}, {dims}, is too large for any array.")
        floating = tensor.dtype is not None and tensor.dtype.kind not in "biu"
        feeds[name] = np.asarray(random.random(dims) if floating else np.ones(dims), tensor.dtype)
    return feeds


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A run's outputs as a file can hold them: labels as text, and maps as rows of scores."""

    def plain(value: Any) -> Array:
        if isinstance(value, list):
            return np.array([list(row.values()) for row in value], np.float32)
        return np.asarray(value, str if value.dtype == object else None)

    return {name: plain(value) for name, value in outputs.items()}


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """An .npz, written here because `np.savez` takes some names for its own arguments."""
    if path.suffix.lower() == ".npy" and len(outputs) != 1:
        raise InputError(f"An .npy file holds one array, and there are {len(outputs)}. Use .npz.")
    with atomic_write(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def read_labels(path: Path) -> list[str]:
    """One label for each line, in UTF-8, UTF-16 or a Windows code page."""
    content = _content(path)
    utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    return [line.strip() for line in text.strip().splitlines()]


def _split(item: str, inputs: Mapping[str, Tensor]) -> tuple[str | None, Path]:
    for name in sorted(inputs, key=len, reverse=True):
        if item.startswith(f"{name}="):
            return name, Path(item.removeprefix(f"{name}=")).expanduser()
    if "=" in item and not Path(item).exists():
        raise unknown("input", item.partition("=")[0], inputs)
    return None, Path(item)


def _content(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise FileError(f"Cannot read {str(path)!r}: {error.strerror}.") from None


def _read(
    path: Path, name: str | None, inputs: Mapping[str, Tensor], preparation: Preparation
) -> dict[str, Array]:
    if _content(path, 6).startswith((b"\x93NUMPY", b"PK")) or path.suffix.lower() == ".pb":
        arrays = arrays_in(path)
    else:
        name = name or _only(inputs, path)
        arrays = {name: read_image(path, inputs[name], preparation)}
    if name in arrays:
        return {str(name): arrays[str(name)]}
    if len(arrays) == 1 and (name or not arrays.keys() <= inputs.keys()):
        return {name or _only(inputs, path): next(iter(arrays.values()))}
    if name is not None:
        raise InputError(f"{str(path)!r} has no array {name!r}, but {list(arrays)}.")
    return arrays


def _only(inputs: Mapping[str, Tensor], path: Path) -> str:
    if len(inputs) != 1:
        raise InputError(f"Say which input {str(path)!r} is, as NAME=FILE: {list(inputs)}.")
    return next(iter(inputs))


def arrays_in(path: Path) -> dict[str, Array]:
    try:
        if path.suffix.lower() == ".pb":
            return _protobuf(path)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return dict(loaded)
    except MoorageError:
        raise
    except Exception as error:  # three parsers, each with errors of its own
        raise InputError(f"{str(path)!r} holds no tensor that can be read: {error}.") from None


def _protobuf(path: Path) -> dict[str, Array]:
    import onnx

    tensor = onnx.load_tensor_from_string(_content(path))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{str(path)!r} keeps its data in another file.")
    return {tensor.name: onnx.numpy_helper.to_array(tensor)}
