"""Giving a program the binaries of its kernels, and its tuned tiles, for a compiled file."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from moorage.plugins import Prepared, Program, Step
from moorage.plugins.compiler import Launch, Status
from moorage.plugins.sizes import known
from moorage_cl._binding import VECTOR_BYTES, Operand, Request, Work, bind_kernels
from moorage_cl._device import driver_errors
from moorage_cl._dispatch import NARROW_INDICES, is_open
from moorage_cl._library import Binaries, KernelLibrary
from moorage_cl._tuner import Tuner
from moorage_cl._tuning_file import Choice


class Stored(NamedTuple):
    """The `data` of a stored program."""

    status: Status | None
    binaries: Binaries
    choices: Mapping[str, Choice]
    """The tuned tiles that its products may use. It never times any itself."""


def stored(prepared: Prepared, program: Program, library: KernelLibrary, tuner: Tuner) -> Program:
    """With every kernel that a shape may pick, in memory that the framework places.

    A caller's tensor that starts off a vector's boundary may call for another.
    """
    with driver_errors("allocate memory"):
        placeholder = cl.Buffer(library.device.context, cl.mem_flags.READ_WRITE, 1)
    misaligned, level = _misaligned(program), program.data.options["tuning"]
    sizes = {**program.buffers, **{each.name: each.nbytes for each in prepared.constants}}
    requests, choices = list[Request](), dict[str, Choice]()
    for step in (step for step in program.steps if isinstance(step.data, Launch)):
        menu = step.data.kernel
        for work in _works(step, sizes, placeholder, misaligned):
            if (
                level != "none"
                and work.tiling
                and work.tiling.timeable
                and not is_open(*work.sizes)
            ):
                name = work.tiling.name.format(*map(int, work.tiling.key))
                tuner.tune({name: work}, (), level)
            tuned = tuner.matching(work.tiling) if work.tiling else {}
            choices |= {name: Choice(tuple(tile), level) for name, tile in tuned.items()}
            tiles = (*work.tiling.tiles, *tuned.values()) if work.tiling else (None,)
            ranged = NARROW_INDICES <= menu.reach <= library.device.largest_buffer
            words = np.zeros(len(work.words), np.int64)
            for tile, wide in itertools.product(dict.fromkeys(tiles), {False, ranged}):
                requests.append(Request(work, words, tile, wide))
    recorder = library.recording()
    bind_kernels(requests, recorder)  # which also finds what the driver holds to smaller groups
    return replace(program, data=Stored(program.data.status, recorder.binaries(), choices))


def _works(
    step: Step, sizes: Mapping[str, int], buffer: cl.Buffer, misaligned: set[str]
) -> Iterator[Work]:
    launch, menu = step.data, step.data.kernel
    alignments = {all(known(skip % VECTOR_BYTES == 0) for skip in launch.offsets)}
    if misaligned.intersection(launch.buffers):
        alignments.add(False)
    for dispatch, aligned in itertools.product(menu.dispatches, sorted(alignments)):
        operands = [Operand(buffer, 0, sizes[name], aligned) for name in launch.buffers]
        yield Work(dispatch, menu.tiling, operands)


def _misaligned(program: Program) -> set[str]:
    """The buffers that a plan may lay inside others, off a vector's boundary."""
    copies = [step.copy for step in program.steps if step.copy]
    shifts = (each.target_offset - each.source_offset for each in copies)
    if all(known(shift % VECTOR_BYTES == 0) for shift in shifts):
        return set()
    pairs = [(each.source, each.target) for each in copies]
    found = {name for pair in pairs for name in pair}
    overlays = [pair for step in program.steps for pair in step.in_place]
    while more := {name for pair in overlays if found.intersection(pair) for name in pair} - found:
        found |= more
    return found
