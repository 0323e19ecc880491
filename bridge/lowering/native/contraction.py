"""The kernels for products and convolutions. Each is `c[g, m, n] = sum over k of a[g, m, k] * b[g, k, n]`.

An index may stand for several dimensions, each with any stride in each tensor. The kernels turn those into tables of
offsets, so a transpose or a convolution's windows need no copy of their own.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from bridge import hlo
from bridge import kernels as k
from bridge.kernels.lanes import transposed

_ROWS, _VECTORS = 6, 2  # The tile of results that stays in registers.
_DEPTH, _PANELS = 256, 16  # The block of b that stays in the L2 cache.
_STRIPS = 8
_MAX_DIMENSIONS = 8
_MIN_SHARED_WORK = 1 << 17
GROUP, ROW, COLUMN, SUM = range(4)
CONTRACTIONS = "bridge_contraction"
"""How the names of these kernels start."""


class Axis(NamedTuple):
    """One dimension of an index: its size, and its stride in `a`, `b` and `c`."""

    size: int
    a: int = 0
    b: int = 0
    c: int = 0


def lanes_of(dtype: torch.dtype) -> int:
    return k.vector_bytes() // dtype.itemsize


@dataclasses.dataclass
class _Operands:
    """What every thread reads. `tables` starts with each index's count and its three tables' places."""

    a: k.Pointer
    b: k.Pointer
    c: k.Pointer
    tables: k.Pointer

    def count(self, index: int) -> k.Value:
        return self.tables[4 * index]

    def offsets(self, index: int, tensor: str) -> k.Pointer:
        return self.tables + self.tables[4 * index + 1 + "abc".index(tensor)]

    def of_group(self, group: k.Value) -> tuple[k.Pointer, k.Pointer, k.Pointer]:
        a, b, c = (getattr(self, name) + self.offsets(GROUP, name)[group] for name in "abc")
        return a, b, c


def _build_tables(axes: k.Pointer, tables: k.Pointer) -> None:
    free = k.variable(16)
    with k.loop(4) as index, k.loop(3) as tensor:
        table, count = tables + free, k.variable(1)
        tables[4 * index + 1 + tensor], table[0] = free, 0
        with k.loop(_MAX_DIMENSIONS) as dim:
            axis = axes + (index * _MAX_DIMENSIONS + dim) * 4
            size, stride, known = axis[0], axis[1 + tensor], count.get()
            with k.loop(1, size) as step, k.loop(known) as j:
                table[step * known + j] = table[j] + step * stride
            count.set(known * size)
        tables[4 * index] = count
        free.set(free + count)


def _load(b: k.Pointer, offset: k.Value | int, lanes: int | None = None) -> k.Value:
    """Elements of `b`, where int16 stands for bfloat16."""
    value = b.load(offset, lanes)
    return k.bitcast(value.to(torch.int32) << 16, torch.float32) if b.dtype is torch.int16 else value


def _zeros(dtype: torch.dtype) -> k.Variable:
    return k.variable(k.constant([0.0] * lanes_of(dtype), dtype))


def _is_run(offsets: k.Pointer, count: k.Value, length: int) -> k.Value:
    """Whether there are `length` offsets, and they follow one another."""
    holds = k.variable(count >= length)
    with k.loop(1, k.minimum(count, length)) as j:
        holds.set(holds & (offsets[j] == offsets[0] + j))
    return holds.get()


@k.function
def _pack(
    panel: k.Pointer, b: k.Pointer, columns: k.Pointer, count: k.Value, sums: k.Pointer, depth: k.Value, whole: k.Value
) -> None:
    """Copy a vector's worth of columns. If fewer are left, the last is repeated.

    The first `whole` of the `sums` come in runs of a vector's length.
    """
    lanes = lanes_of(panel.dtype)
    with k.when(_is_run(columns, count, lanes)):
        start = b + columns[0]
        with k.loop(depth) as p:
            panel[p * lanes * _VECTORS] = _load(start, sums[p], lanes)
    with k.otherwise():
        starts = [b + columns[k.minimum(count - 1, lane)] for lane in range(lanes)]
        with k.loop(0, whole, lanes) as p:
            for step, vector in enumerate(transposed([_load(start, sums[p], lanes) for start in starts])):
                panel[(p + step) * lanes * _VECTORS] = vector
        with k.loop(whole, depth) as p:
            offset = sums[p]
            for lane, value in enumerate([_load(start, offset) for start in starts]):
                panel[p * lanes * _VECTORS + lane] = value


def _tile(tile: k.Pointer, rows: Sequence[k.Pointer], panel: k.Pointer, depth: k.Value, vectors: int) -> None:
    lanes = lanes_of(tile.dtype)
    totals = [[_zeros(tile.dtype) for _ in range(vectors)] for _ in rows]
    with k.loop(depth) as p:
        columns = [panel.load((p * _VECTORS + j) * lanes, lanes) for j in range(vectors)]
        for row, line in zip(rows, totals, strict=True):
            factor = row[p]
            for column, total in zip(columns, line, strict=True):
                total.set(total + column * factor)

    for i, line in enumerate(totals):
        for j, total in enumerate(line):
            tile[(i * _VECTORS + j) * lanes] = total


@k.function
def _block(
    a: k.Pointer, c: k.Pointer, packed: k.Pointer, tables: k.Pointer, bounds: k.Pointer, are_runs: k.Pointer
) -> None:
    """Multiply some rows of `a` with the packed block of `b`."""
    given, lanes = _Operands(a, packed, c, tables), lanes_of(a.dtype)
    first_row, last_row, first_column, columns, first_sum, depth = (bounds[j] for j in range(6))
    width, sums, places = (
        lanes * _VECTORS,
        given.offsets(SUM, "a") + first_sum,
        given.offsets(COLUMN, "c") + first_column,
    )
    tile, sliver = k.allocate(_ROWS * width, a.dtype), k.allocate(_ROWS * _DEPTH, a.dtype)
    is_run = k.variable(True)
    with k.loop(1, depth) as p:
        is_run.set(is_run & (sums[p] == sums[0] + p))
    with k.loop(first_row, last_row, _ROWS) as row:
        sources = [a + given.offsets(ROW, "a")[k.minimum(row + i, last_row - 1)] for i in range(_ROWS)]
        with k.when(~is_run), k.loop(depth) as p:
            for number, value in enumerate([source[sums[p]] for source in sources]):
                sliver[number * _DEPTH + p] = value
        starts = [k.select(is_run, (x + sums[0]).address, (sliver + i * _DEPTH).address) for i, x in enumerate(sources)]
        rows = [k.Pointer.at(start, a.dtype) for start in starts]
        with k.loop(0, columns, width) as column:
            with k.when(columns - column > lanes):
                _tile(tile, rows, packed + column * _DEPTH, depth, _VECTORS)
            with k.otherwise():
                _tile(tile, rows, packed + column * _DEPTH, depth, 1)
            with k.loop(k.minimum(last_row - row, _ROWS)) as i:
                line = c + given.offsets(ROW, "c")[row + i]
                for j in range(0, width, lanes):
                    with k.when(are_runs[(column + j) // lanes] != 0):
                        _add(line + places[column + j], tile.load(i * width + j, lanes), first_sum)
                    with k.otherwise(), k.loop(j, k.minimum(columns - column, j + lanes)) as lane:
                        _add(line + places[column + lane], tile[i * width + lane], first_sum)


def _add(place: k.Pointer, value: k.Value, first_sum: k.Value) -> None:
    with k.when(first_sum == 0):
        place[0] = value
    with k.otherwise():
        place[0] = place.load(0, value.lanes) + value


def _units(given: _Operands) -> tuple[k.Value, k.Value]:
    """Whether threads share out the rows and not the columns, and how many tiles a group has that way."""
    by_rows, width = given.count(ROW) > given.count(COLUMN), lanes_of(given.a.dtype) * _VECTORS
    return by_rows, k.select(
        by_rows, (given.count(ROW) + _ROWS - 1) // _ROWS, (given.count(COLUMN) + width - 1) // width
    )


def _in_blocks(_: k.Value, start: k.Value, stop: k.Value, *pointers: k.Pointer) -> None:
    given = _Operands(*pointers)
    lanes, (by_rows, units) = lanes_of(given.a.dtype), _units(given)
    width = lanes * _VECTORS
    packed, bounds = k.allocate(_PANELS * width * _DEPTH, given.a.dtype), k.allocate(6, torch.int64)
    are_runs = k.allocate(_PANELS * _VECTORS, torch.int64)
    with k.loop(start // units, (stop + units - 1) // units) as group:
        low, high, (a, b, c) = k.maximum(start - group * units, 0), stop - group * units, given.of_group(group)
        bounds[0] = k.select(by_rows, low * _ROWS, 0)
        bounds[1] = k.select(by_rows, k.minimum(high * _ROWS, given.count(ROW)), given.count(ROW))
        last = k.select(by_rows, given.count(COLUMN), k.minimum(high * width, given.count(COLUMN)))
        with k.loop(k.select(by_rows, 0, low * width), last, _PANELS * width) as column:
            columns = k.minimum(last - column, _PANELS * width)
            with k.loop(_PANELS * _VECTORS) as j:
                is_run = _is_run(given.offsets(COLUMN, "c") + column + j * lanes, columns - j * lanes, lanes)
                are_runs[j] = is_run.to(torch.int64)
            with k.loop(0, given.count(SUM), _DEPTH) as first:
                depth, sums = k.minimum(given.count(SUM) - first, _DEPTH), given.offsets(SUM, "b") + first
                whole = k.variable(0)
                with k.repeat_while(lambda: _is_run(sums + whole, depth - whole, lanes)):
                    whole.set(whole + lanes)
                with k.loop(0, columns, lanes) as j:
                    panel = packed + j // width * width * _DEPTH + j % width
                    _pack(panel, b, given.offsets(COLUMN, "b") + column + j, columns - j, sums, depth, whole)
                bounds[2], bounds[3], bounds[4], bounds[5] = column, columns, first, depth
                _block(a, c, packed, given.tables, bounds, are_runs)


def _strips(given: _Operands, size: int) -> k.Value:
    return (given.count(COLUMN) + size * _STRIPS - 1) // (size * _STRIPS)


def _each_strip(given: _Operands, start: k.Value, stop: k.Value, size: int, body: Callable[..., None]) -> None:
    """For products with few rows: `body` gets a row of `a`, and `_STRIPS` places in `b` and `c` of `size` columns."""
    with k.loop(start, stop) as unit, k.loop(given.count(ROW)) as row:
        (a, b, c), first = given.of_group(unit // _strips(given, size)), unit % _strips(given, size) * size * _STRIPS
        columns = [k.minimum(first + j * size, given.count(COLUMN) - size) for j in range(_STRIPS)]
        sources = [b + given.offsets(COLUMN, "b")[column] for column in columns]
        targets = [c + given.offsets(ROW, "c")[row] + given.offsets(COLUMN, "c")[column] for column in columns]
        body(a + given.offsets(ROW, "a")[row], sources, targets)


def _along_columns(_: k.Value, start: k.Value, stop: k.Value, *pointers: k.Pointer) -> None:
    """The columns come in whole vectors, each contiguous in `b` and `c`."""
    given = _Operands(*pointers)

    def body(a: k.Pointer, sources: list[k.Pointer], targets: list[k.Pointer]) -> None:
        totals, in_a, in_b = [_zeros(a.dtype) for _ in sources], given.offsets(SUM, "a"), given.offsets(SUM, "b")
        with k.loop(given.count(SUM)) as p:
            factor, offset = a[in_a[p]], in_b[p]
            for source, total in zip(sources, totals, strict=True):
                total.set(total + _load(source, offset, total.lanes) * factor)
        for target, total in zip(targets, totals, strict=True):
            target[0] = total

    _each_strip(given, start, stop, lanes_of(given.a.dtype), body)


def _along_sums(_: k.Value, start: k.Value, stop: k.Value, *pointers: k.Pointer) -> None:
    """What is summed is contiguous in `a` and `b`, and a whole number of vectors."""
    given = _Operands(*pointers)

    def body(a: k.Pointer, sources: list[k.Pointer], targets: list[k.Pointer]) -> None:
        totals, lanes = [_zeros(a.dtype) for _ in sources], lanes_of(a.dtype)
        with k.loop(0, given.count(SUM), lanes) as p:
            factors = a.load(p, lanes)
            for source, total in zip(sources, totals, strict=True):
                (source + p + given.count(SUM) * _STRIPS).prefetch()
                total.set(total + _load(source, p, lanes) * factors)
        for target, total in zip(targets, totals, strict=True):
            target[0] = k.vector_sum(total)

    _each_strip(given, start, stop, 1, body)


_UNITS: dict[Callable[..., None], Callable[[_Operands], k.Value]] = {
    _in_blocks: lambda given: _units(given)[1],
    _along_columns: lambda given: _strips(given, lanes_of(given.a.dtype)),
    _along_sums: lambda given: _strips(given, 1),
}


@functools.cache
def _target(method: Callable[..., None], stored: torch.dtype) -> str:
    dtype, raw = (torch.float32, torch.int16) if stored is torch.bfloat16 else (stored, stored)

    def kernel(frame: k.Frame) -> None:
        pointers = frame.operand(0, dtype), frame.operand(1, raw), frame.result(0, dtype), frame.result(1, torch.int64)
        given = _Operands(*pointers)
        _build_tables(frame.operand(2, torch.int64), given.tables)
        work = given.count(GROUP) * given.count(ROW) * given.count(COLUMN) * given.count(SUM)
        k.parallel(given.count(GROUP) * _UNITS[method](given), method, *pointers, worthwhile=work > _MIN_SHARED_WORK)

    name = f"{CONTRACTIONS}{method.__name__}_{str(stored).removeprefix('torch.')}"
    return k.Library(name, {"run": kernel}, sources=[__name__]).target("run")


def count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """The axes from the innermost outward, with those joined that continue one another."""
    merged: list[Axis] = []
    for axis in (axis for axis in reversed(axes) if axis.size > 1):
        if merged and axis[1:] == tuple(stride * merged[-1].size for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def contract(a: hlo.Tensor, b: hlo.Tensor, shape: hlo.Shape, indices: Sequence[Sequence[Axis]]) -> hlo.Tensor | None:
    """Build the call. `indices` has the axes of `GROUP`, `ROW`, `COLUMN` and `SUM`, outermost first.

    `b` has the dtype of `a`, or is bfloat16 beside float32. None if an index has too many dimensions.
    """
    axes, lanes = list(map(_merged, indices)), lanes_of(a.dtype)
    if max(map(len, axes)) > _MAX_DIMENSIONS:
        return None
    method: Callable[..., None] = _in_blocks
    if count(axes[ROW]) < _ROWS - 1:
        if [(x.size % lanes, x.a, x.b) for x in axes[SUM]] == [(0, 1, 1)]:
            method = _along_sums
        elif [(x.size % lanes, x.b, x.c) for x in axes[COLUMN][:1]] == [(0, 1, 1)]:
            method = _along_columns
    table = [list(axis) for index in axes for axis in (*index, *[Axis(1)] * (_MAX_DIMENSIONS - len(index)))]
    results = [hlo.tensor_type(shape, a.dtype), hlo.tensor_type([16 + 3 * sum(map(count, axes))], torch.int64)]
    return hlo.custom_call(_target(method, b.dtype), results, [a, b, hlo.constant(table)])[0]
