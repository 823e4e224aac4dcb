"""BLAKE2b, without `hashlib` where that can be: it loads OpenSSL, which takes 5 ms and 3 MiB."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hashlib import blake2b
else:
    try:
        from _blake2 import blake2b
    except ImportError:
        from hashlib import blake2b

__all__ = ["blake2b"]
