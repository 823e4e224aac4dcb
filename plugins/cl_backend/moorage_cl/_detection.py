"""The kernels at the end of a detector: suppression, and RoiAlign."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from moorage.plugins.compiler import Launch, NodeTask
from moorage_cl._dispatch import Dispatch, group_size, kernel_file
from moorage_cl._menus import Menu

if TYPE_CHECKING:
    from moorage_cl._device import Limits

_SUPPRESSION_INPUTS = {
    "boxes": "float",
    "scores": "float",
    "most": "long",
    "limit": "float",
    "least": "float",
}
_REGION_BUFFERS = {
    "output": "float",
    "input": "float",
    "boxes": "float",
    "owners": "long",
    "status": "int",
}
_IMAGE_AXES = ("images", "channels", "height", "width")
_IMAGE_STRIDES = ("image_stride", "channel_stride", "row_stride", "pixel_stride")


@dataclass(frozen=True, slots=True)
class FixedJob:
    """A job that has only one kernel."""

    dispatch: Dispatch

    def menu(self, limits: Limits) -> Menu:
        return Menu.of(self.dispatch)


def suppression(task: NodeTask, limits: Limits) -> list[Launch]:
    inputs, (picks, counts) = [view for view in task.inputs if view], task.outputs
    (images, classes, room), length = picks.shape, inputs[1].shape[2]
    given = dict(list(_SUPPRESSION_INPUTS.items())[: len(inputs)])
    dispatch = Dispatch(
        code=kernel_file("suppression"),
        operands={"picks": "int", "counts": "long", "lists": "int", **given},
        extent=(images * classes, 1, 1),
        group_size=group_size(limits, 64),
        macros={
            "CENTRED": bool(task.attributes["center_point_box"]),
            "THRESHOLDED": "least" in given,
        },
        numbers={"classes": classes, "length": length, "room": room},
    )
    buffers = (picks.buffer, counts.buffer, "lists", *(view.buffer for view in inputs))
    lists = {"lists": 4 * images * classes * length}
    return [
        Launch(kernel=FixedJob(dispatch), buffers=buffers, temporaries=lists, label="suppression")
    ]


def roi_align(task: NodeTask, limits: Limits) -> list[Launch] | None:
    (x, boxes, owners), (output,), given = filter(None, task.inputs), task.outputs, task.attributes
    if x.dtype != np.float32 or owners.dtype != np.int64:
        return None
    points, size = math.prod(output.shape), group_size(limits, 128)
    numbers = {
        **dict(zip(_IMAGE_AXES + _IMAGE_STRIDES, x.shape + x.strides, strict=True)),
        "points": points,
        "rows": output.shape[2],
        "columns": output.shape[3],
        "samples": given.get("sampling_ratio", 0),
        "scale_bits": int(np.float32(given.get("spatial_scale", 1.0)).view(np.int32)),
        "fault": task.fault,
    }
    centred = given.get("coordinate_transformation_mode") == "half_pixel"
    dispatch = Dispatch(
        code=kernel_file("regions"),
        operands=_REGION_BUFFERS,
        extent=(points, 1, 1),
        share=(size, 1),
        group_size=size,
        macros={"CENTRED": centred, "LARGEST": given.get("mode") == "max"},
        numbers=numbers,
    )
    buffers = (output.buffer, x.buffer, boxes.buffer, owners.buffer, "status")
    return [Launch(kernel=FixedJob(dispatch), buffers=buffers, label="regions")]


NODE_KERNELS = {"RoiAlign": roi_align, "Suppress": suppression}
