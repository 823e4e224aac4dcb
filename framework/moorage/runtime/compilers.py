"""The packages that read and compile models, which an install for compiled files leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager

from moorage.errors import UnsupportedError


@contextmanager
def compilers(why: str) -> Iterator[None]:
    """Around the imports of work that needs them: a missing one becomes advice."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(
            f"{why}, and this install lacks the compilers ({error}). Install them with "
            "`pip install onnx llvmlite numba`, or install Moorage with all its dependencies."
        ) from None
