"""Writing a file so that a reader sees the old content or the new, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from moorage.errors import FileError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{os.urandom(8).hex()}.part"
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or device stays what it is
            with Path(path).open("wb") as file:
                yield file
            return
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except FileError:  # about another file, which the block read
        raise
    except OSError as error:
        raise FileError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
