"""Model formats other than ONNX: what a plugin says of one, and how a file finds its reader.

Every runtime imports this module, so it needs onnx only once a file is read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from moorage.errors import ModelError, MoorageError, PluginError
from moorage.formats.lookalikes import HEAD_BYTES
from moorage.formats.sources import THIS_FILE, Source
from moorage.graph.limits import check_shape

if TYPE_CHECKING:
    import onnx


class ModelFile:
    """The file, or the bytes, that a format reads. Nothing in it can be trusted."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.name = source.name
        """What to call it at the start of an error's message."""
        self.size = source.size

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Exactly these bytes; by default, all to the end."""
        length = self.size - offset if length is None else length
        self._check_range(offset, length)
        return self._source.array(offset, length).tobytes()

    def weight(
        self, name: str, dtype: DTypeLike, shape: Sequence[int], offset: int
    ) -> onnx.TensorProto:
        """An initializer whose little-endian, row-major bytes stay here until they are needed."""
        import onnx

        check_shape(f"Weight {name!r}", shape)
        self._check_range(offset, math.prod(shape) * np.dtype(dtype).itemsize)
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        weight = onnx.TensorProto(name=name, data_type=kind, dims=shape)
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=THIS_FILE)
        weight.external_data.add(key="offset", value=str(offset))
        return weight

    def _check_range(self, offset: int, length: int) -> None:
        if not 0 <= offset <= offset + length <= self.size:
            raise ModelError(
                f"{self.name} is truncated or damaged: it has {self.size} bytes, and refers to "
                f"those from {offset} to {offset + length}. Export or download it again."
            )


@dataclass(frozen=True, eq=False)
class ModelFormat:
    """A kind of model file that a plugin translates to ONNX."""

    name: str
    _: KW_ONLY
    recognises: Callable[[bytes], bool]
    """Whether a file that starts with these bytes, 512 at most, is of this format."""
    read: Callable[[ModelFile], onnx.ModelProto]
    """The translation. It raises `ModelError` for damage, and `UnsupportedError` for a gap."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise PluginError(f"A model format's name is a string, not {self.name!r}.")
        if not (callable(self.recognises) and callable(self.read)):
            raise PluginError(f"`recognises` and `read` of format {self.name!r} must be functions.")


@dataclass(frozen=True)
class Formats:
    """One runtime's model formats, each with the name of its plugin."""

    offered: Sequence[tuple[ModelFormat, str]] = ()
    absent: str = ""
    """Sentences about the plugins that are not loaded, and might have brought more."""

    def __str__(self) -> str:
        names = ", ".join(["ONNX", *(each.name for each, _ in self.offered)])
        return f"This runtime reads: {names}.{self.absent}"

    def recognising(self, source: Source) -> list[tuple[ModelFormat, str]]:
        head, found = source.read(0, HEAD_BYTES), []
        for each, plugin in self.offered:
            with _blamed(plugin, source):
                if each.recognises(head):
                    found.append((each, plugin))
        return found

    def translated(self, source: Source) -> onnx.ModelProto | None:
        """The model as ONNX; None if no format knows it."""
        import onnx

        if not (found := self.recognising(source)):
            return None
        if len(found) > 1:
            rivals = " and ".join(f"{each.name} (plugin {plugin!r})" for each, plugin in found)
            raise PluginError(f"{source.name} is claimed as {rivals}. Allow only one of them.")
        each, plugin = found[0]
        with _blamed(plugin, source):
            try:
                model = each.read(ModelFile(source))
            finally:
                source.check_unchanged()
        if not isinstance(model, onnx.ModelProto):
            raise PluginError(
                f"Plugin {plugin!r} read {source.name} as {model!r:.60}; it must be a ModelProto."
            )
        return model


@contextmanager
def _blamed(plugin: str, source: Source) -> Iterator[None]:
    try:
        yield
    except (MoorageError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{source.name} cannot be read: plugin {plugin!r} raised {type(error).__name__} "
            f"({error!s:.300})."
        ) from error
