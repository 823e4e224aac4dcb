"""Puts convolutions and matrix products to the `Product` kernel."""

from moorage.plugins.compiler import Convolution, Launch, MatMul, PanelLayout
from moorage.plugins.sizes import known, typical
from moorage_cpu._jit.targets import Target
from moorage_cpu._kernels import narrow, thin
from moorage_cpu._kernels.factors import Factor, Matrix, Patches, Strides, Transposed, Windows
from moorage_cpu._kernels.geometry import Geometry, output_pitch
from moorage_cpu._kernels.padding import PADDED, pad
from moorage_cpu._kernels.panels import PACKED, Panels, Source
from moorage_cpu._kernels.product import Problem, Product, multiply
from moorage_cpu._kernels.tiles import Tile
from moorage_cpu._kernels.work import Processor, only_if

FEW_CHANNELS = 16
"""Below this, a loop over one tap's channels is too short to pay."""


def panels_for(groups: int, columns: int, depth: int, target: Target) -> Panels:
    return Panels(groups, columns, depth, Tile.covering(typical(columns), target).columns)


def matmul(task: MatMul, processor: Processor) -> list[Launch]:
    if isinstance(task.packing, PanelLayout) and task.packing.storage.bits < 32:
        direct: Launch | None = narrow.row_product(task, task.packing, processor)
    else:
        direct = None if task.packing else thin.thin_product(task, processor)
    if direct is None:
        return _by_panels(task, processor)
    few = task.input.shape[1] <= thin.MAX_ROWS
    packing = (each for one in _by_panels(task, processor) for each in only_if(few == 0, one))
    return [*packing, *only_if(few, direct)]


def _by_panels(task: MatMul, processor: Processor) -> list[Launch]:
    (batch, rows, depth), columns = task.input.shape, task.output.shape[2]
    left_group, row_stride, step_stride = task.input.strides
    factor = Matrix if known(step_stride == 1) or known(depth == 1) else Transposed
    launches, right, right_group = [], task.weights.buffer, 0
    if (panels := _packed(task)) is None:
        batch_stride, depth_stride, column_stride = task.weights.strides
        # Outside gradients, a run-time factor's width is often symbolic: it must not choose code.
        tile = Tile.covering(typical(columns) if factor is Transposed else 32, processor.target)
        panels = Panels(batch if batch_stride else 1, columns, depth, tile.columns)
        source = Source(batch_stride, column_stride, depth_stride)
        launches.append(panels.launch(right, source, processor))
        right, right_group = PACKED, panels.group_size if batch_stride else 0
    groups = (batch, left_group, right_group, rows * columns, 0)
    problem = Problem(rows, depth, columns, columns, *groups)
    kernel = Product(factor, _tile(panels, processor), task.epilogue)
    factors, strides = (task.input.buffer, right), Strides(row_stride, step_stride)
    return [*launches, multiply(task, kernel, problem, factors, strides, processor)]


def convolution(task: Convolution, processor: Processor) -> list[Launch]:
    filters, channels, taps_y, taps_x = task.weights.shape
    columns, depth = filters // task.groups, channels * taps_y * taps_x
    launches, left, right = [], task.input.buffer, task.weights.buffer
    if (panels := _packed(task)) is None:
        panels = panels_for(task.groups, columns, depth, processor.target)
        launches.append(panels.launch(right, Source.of(task), processor))
        right = PACKED
    geometry = Geometry.of(task)
    factor = _factor(geometry, channels)
    if factor is Patches and task.window.padded and geometry.padded:
        padding, geometry = pad(task.input, geometry, processor)
        launches.append(padding)
        left = PADDED
    rows = task.output.shape[0] * geometry.out_height * geometry.out_width
    groups = (task.groups, channels * geometry.channel_pitch, panels.group_size, columns, columns)
    problem = Problem(rows, depth, columns, output_pitch(task), *groups)
    record = Strides(task.input.shape[1], 1) if factor is Matrix else geometry
    kernel = Product(factor, _tile(panels, processor), task.epilogue)
    return [*launches, multiply(task, kernel, problem, (left, right), record, processor)]


def _packed(task: Convolution | MatMul) -> Panels | None:
    if isinstance(layout := task.packing, PanelLayout):
        return Panels(layout.groups, layout.columns, layout.depth, layout.width)
    return layout if isinstance(layout, Panels) else None


def _factor(geometry: Geometry, channels: int) -> type[Factor]:
    if channels < FEW_CHANNELS:
        return Patches
    return Matrix if geometry.pointwise else Windows


def _tile(panels: Panels, processor: Processor) -> Tile:
    return Tile.of(panels.width // processor.target.lanes, processor.target)
