"""Turns a backend's launches, which speak of roles, into steps on a program's buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moorage.errors import PluginError
from moorage.plugins._program import Step
from moorage.plugins.compiler._claims import Launch
from moorage.plugins.compiler._patterns import TaskSite
from moorage.plugins.compiler._strides import StridedView

_BYTE = np.dtype(np.uint8)


def add_launches(site: TaskSite, launches: Sequence[Launch]) -> None:
    builder, places = site.builder, dict(site.roles)
    for position, launch in enumerate(launches):
        for role, size in launch.temporaries.items():
            places[role] = builder.temporary(f"{site.output.buffer}#{role}", _BYTE, (size,))
        _check(site, launch, places)
        later = {role for each in launches[position + 1 :] for role in each.buffers}
        scratch = [role for role in launch.temporaries if role not in later]
        kept = [r for r in launch.buffers if r not in site.roles and r in later]
        written = ["output"] * ("output" in launch.buffers) + kept

        first = not any("output" in each.buffers for each in launches[:position])
        fresh = [*launch.temporaries, *["output"] * first]
        read = [r for r in launch.buffers if r not in fresh]
        used = [places[role] for role in launch.buffers]
        builder.add(
            Step(
                label=launch.label,
                reads=tuple(places[role].buffer for role in read),
                writes=tuple(places[role].buffer for role in written),
                scratch=tuple(places[role].buffer for role in scratch),
                in_place=_overlays(site, launch) if first and "output" in written else (),
                dtype=launch.dtype,
                data=replace(
                    launch,
                    buffers=tuple(place.buffer for place in used),
                    offsets=tuple(place.offset * place.dtype.itemsize for place in used),
                ),
            )
        )


def _check(site: TaskSite, launch: Launch, places: dict[str, StridedView]) -> None:
    for role in launch.buffers:
        if role not in places:
            raise PluginError(
                f"A launch for {site.builder.nodes[0]} names the buffer {role!r}, which is "
                f"neither the task's nor a temporary. Choices: {', '.join(places)}."
            )


def _overlays(site: TaskSite, launch: Launch) -> tuple[tuple[str, str], ...]:
    """An input may be overwritten only if the kernel reads it through no other argument."""
    output = site.roles["output"]
    used = {role: site.roles[role] for role in launch.buffers if role in site.roles}
    offered = {
        role for role in launch.in_place if role in used and _alike(used[role], site, output)
    }
    read_elsewhere = {place.buffer for role, place in used.items() if role not in offered}
    reusable = [place for place in used.values() if place.buffer not in read_elsewhere]
    return site.builder.overlays(site.output, reusable)


def _alike(place: StridedView, site: TaskSite, output: StridedView) -> bool:
    forms = (output, site.output)
    return any(map(place.is_arranged_as, forms))
