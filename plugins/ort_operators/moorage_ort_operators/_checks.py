"""What a definition needs to know of its inputs at the load, and how it refuses a node."""

from moorage.errors import ModelError, UnsupportedError
from moorage.plugins import Tensor

_WAY_OUT = (
    "Load the model as it was before onnxruntime's tools changed it, or write it without that"
)


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported. {_WAY_OUT}")


def refuse_given(**variants: object) -> None:
    """Refuse the first of these inputs that is there, or of these attributes that is set."""
    for name, value in variants.items():
        if value:
            raise unsupported(
                f"the input {name}" if isinstance(value, Tensor) else f"{name}={value}"
            )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def rank(tensor: Tensor) -> int:
    if tensor.shape is None:
        raise UnsupportedError(f"the rank of {tensor.name!r} is not known. State it with `shapes=`")
    return len(tensor.shape)


def fixed(tensor: Tensor, axis: int) -> int | None:
    """The size of an axis, if it is the same in every run."""
    dims = tensor.shape or ()
    dim = dims[axis] if -len(dims) <= axis < len(dims) else None
    return dim if isinstance(dim, int) else None


def size(tensor: Tensor, axis: int) -> int:
    if (dim := fixed(tensor, axis)) is None:
        raise UnsupportedError(
            f"axis {axis} of {tensor.name!r} must have a fixed size. Give one with `dims=`"
        )
    return dim
