"""The backend: it turns each program into one shared library, and calls its functions."""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from moorage.errors import BackendError, UnsupportedError
from moorage.plugins import compiler as c
from moorage.plugins import count_compiled
from moorage_c import convolution
from moorage_c.expressions import TYPES
from moorage_c.nests import nest_source

COMPILE = ["cc", "-O2", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC", "-xc", "-", "-lm"]
HEADERS = "#include <stdbool.h>\n#include <stdint.h>\n#include <tgmath.h>\n"


@dataclass(frozen=True)
class Stored(c.Compiled):
    """A program's `data` in a compiled file."""

    binary: bytes


class CBackend(c.Compiler):
    id = "c"

    def open(self, options):
        if not shutil.which("cc"):
            raise BackendError("There is no C compiler, `cc`, on the PATH.")
        version = subprocess.run(["cc", "-v"], capture_output=True, text=True).stderr
        self.cache = c.CodeCache(self.id, f"{version} {COMPILE}")
        self.libraries = {}

    def why_not(self, node):
        if missing := c.formula_dtypes(node).difference(TYPES):
            return f"it has no {', '.join(sorted(missing))}"
        return super().why_not(node)

    def claim(self, anchor, options):
        return convolution.claim(anchor)

    def pack_weights(self, note, weights):
        return convolution.pack(weights)

    def launches(self, task, options):
        return [convolution.launch(task)]

    def store(self, prepared, program):
        data = program.data
        return replace(program, data=Stored(data.options, data.status, self.binary(program)))

    def machines(self, options):
        return [{"processor": platform.machine()}]

    def fit(self, machine):
        if machine["processor"] != platform.machine():
            raise UnsupportedError(f"it is for {machine['processor']}")
        return ()

    def bind(self, program, memory):
        kernels = kernels_of(program)
        if kernels not in self.libraries:
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(self.binary(program))
                self.libraries[kernels] = ctypes.CDLL(file.name)
        calls = list(calls_of(iter(program.steps), self.libraries[kernels], memory))

        def run():
            for call in calls:
                call()
            if status := program.data.status:
                status.check(fetch(memory[status.buffer], np.int32))

        return run

    def binary(self, program):
        if isinstance(program.data, Stored):
            return program.data.binary
        source = HEADERS + "".join(map(function_source, kernels_of(program)))
        if not (binary := self.cache.read(source)):
            self.cache.write(source, binary := compiled(source))
            count_compiled(len(kernels_of(program)))
        return binary


def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        done = subprocess.run([*COMPILE, "-o", path], input=source, capture_output=True, text=True)
        if done.returncode:
            raise BackendError(f"cc failed: {done.stderr}")
        return path.read_bytes()


def calls_of(steps, library, memory):
    """A call for each step, up to the end of the loop that they are in."""
    for step in steps:
        match step.data:
            case c.Launch() as launch:
                pointers = [span.region.pointer(span.offset) for span in launch.spans(memory)]
                buffers = (ctypes.c_void_p * len(pointers))(*pointers)
                arguments = (ctypes.c_int64 * len(launch.arguments))(*launch.arguments)
                yield partial(library[f"k{launch.kernel.digest}"], buffers, arguments)
            case c.Repeat() as loop:
                yield partial(repeat, loop, list(calls_of(steps, library, memory)), memory)
            case c.Again():
                return


def repeat(loop, calls, memory):
    for _ in range(loop.count):
        if loop.condition and not fetch(memory[loop.condition], np.uint8):
            break
        for call in calls:
            call()


def fetch(span, dtype):
    value = np.zeros(1, dtype)
    span.region.read(span.offset, value.view(np.uint8))
    return value.item()


def kernels_of(program):
    launches = (step.data for step in program.steps if isinstance(step.data, c.Launch))
    return tuple(dict.fromkeys(launch.kernel for launch in launches))


def function_source(kernel):
    write = nest_source if isinstance(kernel, c.Nest) else convolution.convolution_source
    return f"void k{kernel.digest}(void **b, const int64_t *a) {{\n{write(kernel)}\n}}\n"
