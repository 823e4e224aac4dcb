"""The exceptions of onnxruntime, and which of them stands for each of Moorage's."""

from moorage import errors


class Fail(errors.MoorageError):
    """A failure that has no class of its own."""


class InvalidArgument(errors.InputError):
    """An input, or the name of an output, is wrong."""


class NoSuchFile(errors.FileError):
    """The model's file cannot be read."""


class InvalidProtobuf(errors.ModelError):
    """The file is not an ONNX model."""


class InvalidGraph(errors.ModelError):
    """The model breaks a rule of ONNX."""


class NotImplemented(errors.UnsupportedError):
    """The request is valid, but Moorage cannot meet it."""


class RuntimeException(errors.MoorageError, RuntimeError):
    """Memory ran out, or a binding or an option was misused."""


class EPFail(errors.BackendError):
    """A backend is unavailable, or its device failed."""


class EngineError(errors.MoorageError):
    """Never raised here. Libraries name it, and the next three, in `except` clauses."""


class ModelLoaded(errors.MoorageError):
    """Never raised here."""


class NoModel(errors.MoorageError):
    """Never raised here."""


class NotFound(errors.MoorageError):
    """Never raised here."""


class MissingNameError(errors.UnsupportedError, AttributeError):
    """A part of onnxruntime that Moorage lacks. `hasattr` says False for it."""

    def __str__(self) -> str:
        return f"onnxruntime.{self.args[0]} is not supported by moorage.ort, which stands in here."


_COUNTERPARTS: dict[type[Exception], type[errors.MoorageError]] = {
    errors.InputError: InvalidArgument,
    errors.FileError: NoSuchFile,
    errors.ModelError: InvalidGraph,
    errors.UnsupportedError: NotImplemented,
    errors.OutOfMemoryError: RuntimeException,
    errors.BackendError: EPFail,
}


def translated(error: errors.MoorageError) -> errors.MoorageError:
    """The error as onnxruntime's users would catch it, with Moorage's message."""
    if type(error).__module__ == __name__:
        return type(error)(*error.args)
    kinds = (theirs for ours, theirs in _COUNTERPARTS.items() if isinstance(error, ours))
    return next(kinds, Fail)(str(error))
