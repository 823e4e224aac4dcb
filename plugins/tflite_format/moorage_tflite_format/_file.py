"""Reads the flatbuffer into plain values. Only this module touches the generated bindings.

The bindings trust their buffer, and fail in many ways on a damaged one. All become one error.
"""

from __future__ import annotations

import inspect
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tflite
from numpy.typing import NDArray

from moorage.errors import ModelError, UnsupportedError
from moorage.plugins import ModelFile
from moorage_tflite_format._limits import MAX_FLATBUFFER_BYTES, MAX_RANK, Budgets
from moorage_tflite_format._sparse import Level, densified

Array: TypeAlias = NDArray[Any]

_Sized = TypeVar("_Sized", bound=Array | bytes)

_SCHEMA_VERSION = 3
_NOT_ARRAYS = ("STRING", "RESOURCE", "VARIANT", "BFLOAT16", "COMPLEX128")


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name[0] != "_"}


_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_OPTIONS, _MORE_OPTIONS = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)


@dataclass(frozen=True, eq=False)
class Quantisation:
    """A tensor's scales and zero points. An integer `q` stands for `(q - zero_point) * scale`."""

    scale: Array
    """A scalar, or a vector along `axis`; so is `zero_point`."""
    zero_point: Array
    axis: int = 0

    def equals(self, other: Quantisation | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor, as the file describes it."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """As the file states it, with None for an open size. Some files state none for a result."""
    quantisation: Quantisation | None = None
    offset: int | None = None
    """Where a constant's bytes start in the file, if they lie there as a plain array."""
    decoded: Array | None = field(default=None, repr=False)
    """The value of any other constant."""
    variable: bool = False

    @property
    def constant(self) -> bool:
        return self.offset is not None or self.decoded is not None


@dataclass(frozen=True, eq=False)
class FileOperator:
    """An operator, as the file describes it."""

    name: str
    """A built-in operator's name in the schema, or a custom one's own."""
    inputs: Sequence[FileTensor | None]
    outputs: Sequence[FileTensor]
    options: Mapping[str, Any]
    """By their names in the schema. As in LiteRT, all are 0 where the table is left out."""
    custom_options: bytes


@dataclass(frozen=True, eq=False)
class FileGraph:
    """A subgraph, as the file describes it."""

    inputs: Sequence[FileTensor]
    outputs: Sequence[FileTensor]
    operators: Sequence[FileOperator]


class Flatbuffer:
    """One file. A subgraph is read when it is asked for, with the tensors that it uses."""

    def __init__(self, file: ModelFile, budgets: Budgets) -> None:
        self._file, self._budgets = file, budgets
        self._content = file.read(0, min(file.size, MAX_FLATBUFFER_BYTES))
        self._start = np.frombuffer(self._content, np.uint8).ctypes.data
        with self._checked():
            self._model = tflite.Model.GetRootAs(self._content)
            if (version := self._model.Version()) != _SCHEMA_VERSION:
                raise ModelError(f"{file.name} is of TensorFlow Lite schema {version}, and not 3.")

    def graph(self, index: int) -> FileGraph:
        with self._checked():
            return self._graph(_item(self._model, "Subgraphs", index))

    def operator_names(self, index: int) -> list[str]:
        """Those of a subgraph, without a look at their tensors."""
        with self._checked():
            graph = _item(self._model, "Subgraphs", index)
            self._budgets.operands.spend(count := graph.OperatorsLength())
            codes = dict.fromkeys(graph.Operators(i).OpcodeIndex() for i in range(count))
            return [self._operator_name(code) for code in codes]

    def value(self, tensor: FileTensor) -> Array:
        """A constant's value."""
        if tensor.decoded is not None:
            return tensor.decoded
        assert tensor.offset is not None
        shape = [size or 0 for size in tensor.shape]
        self._budgets.bytes.spend(length := math.prod(shape) * tensor.dtype.itemsize)
        return np.frombuffer(self._file.read(tensor.offset, length), tensor.dtype).reshape(shape)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
            raise ModelError(
                f"{self._file.name} is a TensorFlow Lite model that is truncated or damaged "
                f"({error!s:.120}). Export or download it again."
            ) from None

    def _graph(self, table: Any) -> FileGraph:
        tensor = cache(lambda index: self._tensor(_item(table, "Tensors", index)))

        def indices(owner: Any, name: str) -> list[int]:
            self._budgets.operands.spend(len(found := _vector(owner, name)))
            return [int(index) for index in found]

        def operator(entry: Any) -> FileOperator:
            return FileOperator(
                self._operator_name(entry.OpcodeIndex()),
                [None if index == -1 else tensor(index) for index in indices(entry, "Inputs")],
                [tensor(index) for index in indices(entry, "Outputs")],
                self._options(entry),
                self._counted(_vector(entry, "CustomOptions")).tobytes(),
            )

        self._budgets.operators.spend(count := table.OperatorsLength())
        return FileGraph(
            [tensor(index) for index in indices(table, "Inputs")],
            [tensor(index) for index in indices(table, "Outputs")],
            [operator(table.Operators(index)) for index in range(count)],
        )

    def _operator_name(self, index: int) -> str:
        entry = _item(self._model, "OperatorCodes", index)
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return self._text(entry.CustomCode())
        return _OPERATORS.get(code, f"built-in operator {code}")

    def _options(self, entry: Any) -> Mapping[str, Any]:
        options: dict[str, Any] = defaultdict(int)
        for kind, table in (
            (_OPTIONS.get(entry.BuiltinOptionsType()), entry.BuiltinOptions()),
            (_MORE_OPTIONS.get(entry.BuiltinOptions2Type()), entry.BuiltinOptions2()),
        ):
            if kind and table and hasattr(tflite, kind):
                reader = _read_as(kind, table)
                for name, getter in _getters(kind).items():
                    value = getattr(reader, getter)()
                    plain = not isinstance(value, np.ndarray | bytes)
                    options[name] = value if plain else self._counted(value)
        return options

    def _tensor(self, table: Any) -> FileTensor:
        name = self._text(table.Name())
        kind = _TYPES.get(table.Type(), f"number {table.Type()}")
        dtype = dtype_named(kind, f"Tensor {name!r:.80}")
        offset, length = self._bytes_of(table.Buffer())
        shape = _shape(name, _vector(table, "Shape"))
        signature = _shape(name, _vector(table, "ShapeSignature"))
        quantisation = self._quantisation(name, table.Quantization(), dtype, shape)
        if not length and 0 not in shape:
            stated = signature if len(signature) == len(shape) else shape
            return FileTensor(name, dtype, stated, quantisation, variable=table.IsVariable())
        if None in shape:
            raise ModelError(f"Weight {name!r:.80} has a negative dimension.")
        sizes, sparsity = [size or 0 for size in shape], table.Sparsity()
        count = math.prod(sizes)
        if sparsity is None:
            needed = (count + 1) // 2 if kind == "INT4" else count * dtype.itemsize
            if length < needed:
                raise ModelError(
                    f"Weight {name!r:.80} has {length} bytes; its type and shape need {needed}."
                )
            if count and kind != "INT4":
                return FileTensor(name, dtype, shape, quantisation, offset)
        self._budgets.elements.spend(max(count, length))
        raw = self._file.read(offset, length) if count else b""
        values = _nibbles(raw) if kind == "INT4" else np.frombuffer(raw, dtype)
        dense = self._dense(values, sizes, sparsity) if sparsity else values[:count].reshape(sizes)
        return FileTensor(name, dtype, shape, quantisation, decoded=dense)

    def _bytes_of(self, index: int) -> tuple[int, int]:
        """A buffer's offset and length in the file. Buffer 0 is empty, and may be absent."""
        if index == 0 and not self._model.BuffersLength():
            return 0, 0
        buffer = _item(self._model, "Buffers", index)
        if buffer.Offset() > 1:
            return buffer.Offset(), buffer.Size()
        data = _vector(buffer, "Data")
        return (data.ctypes.data - self._start, len(data)) if len(data) else (0, 0)

    def _quantisation(
        self, name: str, table: Any, dtype: np.dtype[Any], shape: Sequence[int | None]
    ) -> Quantisation | None:
        if table is None or dtype.kind not in "iu":
            return None
        if table.DetailsType():
            raise UnsupportedError(f"Tensor {name!r:.80} is quantised in blocks or its own way.")
        scale, zero = (self._counted(_vector(table, each)) for each in ("Scale", "ZeroPoint"))
        if not scale.any():
            return None
        zero = np.broadcast_to(zero if len(zero) else 0, scale.shape)
        fits = np.iinfo(dtype).min <= int(zero.min()) and int(zero.max()) <= np.iinfo(dtype).max
        if not (fits and np.isfinite(scale).all()):
            raise ModelError(f"Tensor {name!r:.80} has a scale or zero point out of range.")
        if len(scale) == 1:
            return Quantisation(np.array(scale[0]), np.array(zero[0], dtype))
        axis = table.QuantizedDimension() if len(shape) > 1 else 0  # A bias may state its filter's.
        if not 0 <= axis < len(shape) or shape[axis] != len(scale):
            raise ModelError(f"Tensor {name!r:.80} has {len(scale)} scales for shape {shape}.")
        return Quantisation(np.array(scale), zero.astype(dtype), axis)

    def _dense(self, values: Array, shape: Sequence[int], table: Any) -> Array:
        def indices(kind: int, vector: Any) -> Array:
            if not (kind and vector and kind in _INDEX_VECTORS):
                raise ValueError("a sparse weight has no indices")
            return self._counted(_vector(_read_as(_INDEX_VECTORS[kind], vector), "Values"))

        def level(entry: Any) -> Level:
            if entry.Format() == tflite.DimensionType.DENSE:
                return int(entry.DenseSize())
            segments = indices(entry.ArraySegmentsType(), entry.ArraySegments())
            return segments, indices(entry.ArrayIndicesType(), entry.ArrayIndices())

        order, blocked = (_vector(table, each)[: 2 * MAX_RANK] for each in _SPARSE_FIELDS)
        levels = [level(_item(table, "DimMetadata", index)) for index in range(len(order))]
        return densified(values, shape, order.tolist(), blocked.tolist(), levels)

    def _text(self, raw: bytes | None) -> str:
        return str(self._counted(raw or b""), "utf-8")

    def _counted(self, value: _Sized) -> _Sized:
        self._budgets.bytes.spend(len(value) if isinstance(value, bytes) else value.nbytes)
        return value


_SPARSE_FIELDS = ("TraversalOrder", "BlockMap")


def dtype_named(kind: str, owner: str) -> np.dtype[Any]:
    """NumPy's type for one of the schema's. Weights of 4 bits are unpacked to bytes."""
    if kind in _NOT_ARRAYS or kind not in _TYPES.values():
        raise UnsupportedError(f"{owner} has the type {kind}, which Moorage does not translate.")
    return np.dtype("int8" if kind == "INT4" else kind.lower())


def _item(table: Any, vector: str, index: int) -> Any:
    if not 0 <= index < getattr(table, f"{vector}Length")():
        raise IndexError(f"there is no entry {index} among its {vector}")
    return getattr(table, vector)(index)


def _vector(table: Any, name: str) -> Array:
    """A view of the file. For a vector that is left out, the bindings give 0."""
    found = getattr(table, f"{name}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.int32)


def _read_as(kind: str, table: Any) -> Any:
    reader = getattr(tflite, kind)()
    reader.Init(table.Bytes, table.Pos)
    return reader


@cache
def _getters(kind: str) -> dict[str, str]:
    """The methods that read the fields of a table, by the fields' names in the schema."""
    methods = vars(getattr(tflite, kind)).items()
    bare = (name for name, f in methods if inspect.isfunction(f) and f.__code__.co_argcount == 1)
    return {
        re.sub("(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): name
        for name in bare
        if not name.endswith(("Length", "IsNone"))
    }


def _shape(name: str, sizes: Array) -> tuple[int | None, ...]:
    if len(sizes) > MAX_RANK:
        raise ModelError(f"Tensor {name!r:.80} has {len(sizes)} dimensions; the limit is 32.")
    return tuple(None if size < 0 else size for size in sizes.tolist())


def _nibbles(raw: bytes) -> Array:
    """Signed numbers of 4 bits, the low half of each byte first."""
    packed = np.frombuffer(raw, np.int8)
    return np.stack([packed << 4 >> 4, packed >> 4], axis=1).ravel()
