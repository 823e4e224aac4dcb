"""Finds the code of a kernel: in memory, else on disk, else by compiling it."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from moorage.plugins import count_compiled, progress
from moorage.plugins.compiler import CodeCache
from moorage_cpu._jit.builder import Builder
from moorage_cpu._jit.linker import Code
from moorage_cpu._jit.targets import Target

_KEPT = 1024
"""How many kernels stay loaded though no bound program uses them. Most take one or two pages."""


def _generator_digest() -> str:
    """Any change to the generator's source retires its cached code. Empty if there is no source."""
    package = Path(__file__).parents[1]
    sources = sorted((*package.glob("_jit/*.py"), *package.glob("_kernels/**/*.py")))
    digest = hashlib.blake2b(b"".join(source.read_bytes() for source in sources), digest_size=16)
    return digest.hexdigest() if sources else ""


# Taken at import, so that a process which outlives an upgrade never files old code as new.
_GENERATOR = _generator_digest()


class Kernel(Protocol):
    """A hashable value whose `repr` says all that its code depends on."""

    def emit(self, k: Builder) -> None: ...


class Library:
    def __init__(self, target: Target, folder: str | None) -> None:
        import llvmlite

        self._target = target
        edition = f"{_GENERATOR} {llvmlite.__version__} {target.name}"
        self._disk = CodeCache("cpu", edition, folder if _GENERATOR else "")
        self._loaded: OrderedDict[Kernel, Code] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, kernels: Sequence[Kernel]) -> list[Code]:
        with self._lock:
            found = {kernel: self._find(kernel) for kernel in dict.fromkeys(kernels)}
            codes = {kernel: code for kernel, code in found.items() if code}
            missing = [kernel for kernel in found if kernel not in codes]
            for done, kernel in enumerate(missing, 1):
                codes[kernel] = self._compile(kernel)
                count_compiled(1)
                progress("Compiling kernels", done, len(missing))
            self._loaded.update(codes)
            while len(self._loaded) > _KEPT:
                self._loaded.popitem(last=False)
            return [codes[kernel] for kernel in kernels]

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _find(self, kernel: Kernel) -> Code | None:
        if code := self._loaded.pop(kernel, None):
            return code
        image = self._disk.read(repr(kernel))
        return Code(image) if image else None

    def _compile(self, kernel: Kernel) -> Code:
        from moorage_cpu._jit.llvm import assemble

        k = Builder(self._target)
        kernel.emit(k)
        image = assemble(k.text(), self._target)
        self._disk.write(repr(kernel), image)
        return Code(image)
