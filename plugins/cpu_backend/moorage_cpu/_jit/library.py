"""Finds the code of a kernel: in memory, else on disk, else by compiling it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from moorage.errors import UnsupportedError
from moorage.plugins import count_compiled, progress
from moorage_cpu._jit.linker import Code
from moorage_cpu._jit.targets import Target

if TYPE_CHECKING:
    from moorage.plugins.compiler import CodeCache
    from moorage_cpu._jit.builder import Builder

_CACHED_KERNELS = 1024
"""How many kernels stay loaded though no bound program uses them. Most take one or two pages."""


@cache
def _generator_digest() -> str:
    """Any change to the generator's source retires its cached code. Empty if there is no source.

    It is taken once, so that a process which outlives an upgrade never files old code as new.
    """
    import hashlib

    package = Path(__file__).parents[1]
    sources = sorted((*package.glob("_jit/*.py"), *package.glob("_kernels/**/*.py")))
    digest = hashlib.blake2b(b"".join(source.read_bytes() for source in sources), digest_size=16)
    return digest.hexdigest() if sources else ""


class Kernel(Protocol):
    """A hashable value whose `repr` says all that its code depends on."""

    def emit(self, k: Builder) -> None: ...


class KernelLibrary:
    """The code of one target. A stored program has each kernel's object file in its place."""

    def __init__(self, target: Target, folder: str | None) -> None:
        self._target, self._folder = target, folder
        self._loaded: OrderedDict[Kernel | bytes, Code] = OrderedDict()
        self._images: dict[Kernel, bytes] = {}
        self._lock = threading.Lock()

    def load(self, kernels: Sequence[Kernel | bytes]) -> list[Code]:
        with self._lock:
            found = {kernel: self._loaded.pop(kernel, None) for kernel in dict.fromkeys(kernels)}
            codes = {kernel: code for kernel, code in found.items() if code}
            missing = [kernel for kernel in found if kernel not in codes]
            images = self._made([kernel for kernel in missing if not isinstance(kernel, bytes)])
            for kernel in missing:
                codes[kernel] = Code(kernel if isinstance(kernel, bytes) else images[kernel])
            self._loaded.update(codes)
            while len(self._loaded) > _CACHED_KERNELS:
                self._loaded.popitem(last=False)
            return [codes[kernel] for kernel in kernels]

    def images(self, kernels: Sequence[Kernel]) -> list[bytes]:
        """Their object files, which need not suit this processor. The library keeps them all."""
        with self._lock:
            self._images |= self._made([k for k in dict.fromkeys(kernels) if k not in self._images])
            return [self._images[kernel] for kernel in kernels]

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _disk(self) -> CodeCache:
        try:
            import llvmlite
        except ImportError as error:
            raise UnsupportedError(
                f"Backend 'cpu' has kernels to compile, and this install lacks its compiler "
                f"({error}). Install it with `pip install llvmlite`."
            ) from None

        from moorage.plugins.compiler import CodeCache

        edition = f"{_generator_digest()} {llvmlite.__version__} {self._target.name}"
        return CodeCache("cpu", edition, self._folder if _generator_digest() else "")

    def _made(self, kernels: Sequence[Kernel]) -> dict[Kernel, bytes]:
        images = {kernel: image for kernel in kernels if (image := self._disk.read(repr(kernel)))}
        missing = [kernel for kernel in kernels if kernel not in images]
        for done, kernel in enumerate(missing, 1):
            images[kernel] = self._compile(kernel)
            count_compiled(1)
            progress("Compiling kernels", done, len(missing))
        return images

    def _compile(self, kernel: Kernel) -> bytes:
        from moorage_cpu._jit.builder import Builder
        from moorage_cpu._jit.llvm import assemble

        k = Builder(self._target)
        kernel.emit(k)
        image = assemble(k.text(), self._target)
        self._disk.write(repr(kernel), image)
        return image
