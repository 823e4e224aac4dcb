"""The one kernel of convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from moorage.plugins.compiler import Convolution, Epilogue, Launch, MatMul, PanelLayout
from moorage.plugins.sizes import SymInt, maximum, minimum, where
from moorage_cpu._jit.builder import Builder, Variable
from moorage_cpu._jit.values import BYTE, Pointer, Value
from moorage_cpu._kernels.factors import MAX_BLOCK_ROWS, Factor
from moorage_cpu._kernels.narrow import MAX_STEPS, Form, Reader, Records
from moorage_cpu._kernels.output import Output, output_buffers
from moorage_cpu._kernels.sums import carry_pass
from moorage_cpu._kernels.tiles import LINE, Block, Tile
from moorage_cpu._kernels.work import (
    Processor,
    arguments,
    ceil_div,
    launch,
    part,
    round_up,
    unravel,
)

_CACHED_FLOATS = 1024 * 1024
"""A left factor up to this size can be read again for each panel, without waiting for memory."""


class Problem(NamedTuple):
    """Several products of [rows, depth] by [depth, columns]: a batch, or a convolution's groups."""

    rows: int
    depth: int
    columns: int
    out_pitch: int
    groups: int
    left_group: int
    """How many elements lie between one group's left factor and the next's."""
    right_group: int
    out_group: int
    channel_group: int


class _Cut(NamedTuple):
    """How the work is shared out. An item is a block of rows by a bundle of panels."""

    blocks: int
    panels: int
    bundles: int
    by_panel: int
    """Whether neighbouring items have their panels in common, rather than their rows."""
    pass_depth: int


@dataclass(frozen=True, slots=True)
class Product:
    """The kernel that multiplies floats.

    Buffers: the left factor, the packed right one, and the output's.
    """

    factor: type[Factor]
    tile: Tile
    epilogue: Epilogue
    form: Form | None = None
    """That of narrow weights. Each pass over them is first widened on the stack."""

    def emit(self, k: Builder) -> None:
        a = arguments(k, Problem, _Cut, Records, self.factor.record)
        group, number = unravel(k.item, a.blocks * a.bundles)
        by_panel = a.by_panel > 0
        outer, inner = unravel(number, k.select(by_panel, a.blocks, a.bundles))
        top, bottom = part(a.rows, a.blocks, k.select(by_panel, inner, outer))
        panels = part(a.panels, a.bundles, k.select(by_panel, outer, inner))

        factor = self.factor(k, a, k.buffer(0) + group * a.left_group, (top, bottom))
        block, output = Block(k, self.tile, bottom - top), Output(k, self.epilogue, 2)
        sums, highs = (k.stack(MAX_BLOCK_ROWS * self.tile.columns) for _ in range(2))
        # Sums wait between passes. After a single pass, each tile can use the same few lines.
        sums_pitch = k.select(a.depth > a.pass_depth, self.tile.columns, 0)
        with k.nonempty_loop(*panels) as number, k.nonempty_loop(0, a.depth, a.pass_depth) as done:
            column, steps = number * self.tile.columns, k.min(a.depth - done, a.pass_depth)
            if self.form:
                start = k.buffer(1, BYTE) + (group * a.panels + number) * a.panel_bytes
                panel = Reader(k, self.form, self.tile.vectors, a, start).widened(done, steps)
            else:
                right = group * a.right_group + column * a.depth + done * self.tile.columns
                panel = block.panel(k.buffer(1) + right, steps)
            left = factor.steps(done, steps)
            last, passes = (done + steps).equals(a.depth), done // a.pass_depth
            for rows in block.tiles():
                place = sums + rows.first * sums_pitch
                block.multiply(left, panel, rows, place, resume=done > 0)
                count = rows.count * self.tile.columns
                carry_pass(k, place, highs + rows.first * sums_pitch, count, passes, last)
                with k.when(last):
                    corner = group * a.out_group + (top + rows.first) * a.out_pitch + column
                    tile_store = TileStore(
                        k, self.tile, output, place, corner, a.out_pitch, rows.count
                    )
                    tile_store.store(group * a.channel_group + column, a.columns - column)


@dataclass(frozen=True, slots=True)
class TileStore:
    """Takes one tile's sums to the output, and fetches the lines that the next tile will need."""

    k: Builder
    tile: Tile
    output: Output
    sums: Pointer
    corner: Value
    pitch: Value
    rows: Value

    def store(self, channel: Value, columns: Value) -> None:
        k, width = self.k, self.tile.columns
        for case in k.cases([columns >= width]):
            if case == 0:
                self._store(channel, [k.number(at) for at in range(0, width, k.lanes)], None)
            else:
                with k.nonempty_loop(0, columns, k.lanes) as column:
                    self._store_one(channel, column, columns - column)

    def _store_one(self, channel: Value, column: Value, left: Value) -> None:
        """A mask does not keep a load from waiting for the stores that its unused lanes cover."""
        k = self.k
        for case in k.cases([left.equals(k.lanes // 2)]):
            if case == 0:
                with k.halved():
                    self._store(channel, [column], None)
            else:
                self._store(channel, [column], k.first(left))

    def _store(self, channel: Value, columns: Sequence[Value], mask: Value | None) -> None:
        k, below = self.k, self.rows * self.pitch
        stores = [self.output.channels(channel + column, mask) for column in columns]
        offset = Variable(self.corner)
        with k.nonempty_loop(0, self.rows * self.tile.columns, self.tile.columns) as row:
            for column, store in zip(columns, stores, strict=True):
                store((self.sums + row + column).load(k.lanes), offset.value + column)
            for column in columns[:: LINE // k.lanes]:
                self.output.prefetch(offset.value + below + column)
            offset.value += self.pitch


def multiply(
    task: Convolution | MatMul,
    kernel: Product,
    problem: Problem,
    factors: tuple[str, str],
    record: Sequence[int],
    processor: Processor,
) -> Launch:
    """`factors` names the two buffers, and `record` describes the left one to the kernel."""
    # Few rows wait for their weights, which two threads fetch twice as fast from their own caches.
    rows = maximum(problem.rows, kernel.tile.lanes // 2)
    cycles = problem.groups * kernel.tile.cycles(rows, problem.columns, problem.depth)
    cut = _cut(problem, kernel.tile, cycles, processor)
    work = processor.work(problem.groups * cut.blocks * cut.bundles, cycles)
    buffers = (*factors, *output_buffers(task))
    records, dtype = Records(), "float32"
    if isinstance(layout := task.packing, PanelLayout) and layout.storage.bits < 32:
        kernel, records = replace(kernel, form=Form.of(layout)), Records.of(layout)
        cut, dtype = (
            cut._replace(pass_depth=round_up(cut.pass_depth, MAX_STEPS)),
            layout.storage.dtype,
        )
    numbers = (problem, cut, records, record)
    return replace(
        launch(kernel, work, buffers, *numbers, in_place=task.epilogue.residuals), dtype=dtype
    )


def _cut(problem: Problem, tile: Tile, cycles: int, processor: Processor) -> _Cut:
    pieces, threads = processor.pieces(cycles), processor.width(cycles)
    panels = ceil_div(problem.columns, tile.columns)
    fewest = ceil_div(problem.rows, MAX_BLOCK_ROWS)
    # The larger factor is dealt among the threads and read once; the smaller stays in cache.
    by_panel = (problem.columns > problem.rows) & (problem.rows * problem.depth <= _CACHED_FLOATS)
    bundles = where(by_panel, panels, minimum(panels, ceil_div(pieces, problem.groups * fewest)))
    if isinstance(cycles, SymInt):
        blocks = _even_blocks(problem.rows, problem.groups * bundles, tile, processor.threads)
    else:
        blocks = _best_blocks(problem.rows, problem.groups * bundles, tile, threads)
    return _Cut(blocks, panels, bundles, where(by_panel, 1, 0), tile.depth(problem.depth))


def _best_blocks(rows: int, items_each: int, tile: Tile, threads: int) -> int:
    """Into how many blocks to cut the rows, by trying each number that might be best."""

    def time(blocks: int) -> int:
        """Each block pays about two rows for meeting its panels, and more if its tiles are low."""
        height = ceil_div(rows, blocks)
        rounds = 4 * ceil_div(items_each * blocks, threads) + (threads > 1)
        return rounds * (2 * height + 4 + ceil_div(height, tile.rows))

    fewest = ceil_div(rows, MAX_BLOCK_ROWS)
    finest = max(fewest, min(fewest + 2 * threads, rows // (2 * tile.rows)))
    return min(range(fewest, finest + 1), key=time)


def _even_blocks(rows: int, items_each: int, tile: Tile, threads: int) -> int:
    """The same for open sizes, where a search would make most of a variant's expressions.

    A few items are cut into equal shares for the threads. Many even out by themselves.
    """
    fewest = ceil_div(rows, MAX_BLOCK_ROWS)
    if threads == 1:
        return fewest
    items = items_each * fewest
    even = minimum(round_up(fewest, threads), maximum(fewest, rows // (2 * tile.rows)))
    return where((items < 8 * threads) & (items % threads > 0), even, fewest)
