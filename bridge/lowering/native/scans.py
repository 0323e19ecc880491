"""Running sums, products and extremes by a kernel. XLA takes several passes over the tensor for each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from bridge import hlo
from bridge import kernels as k
from bridge.lowering.native.rows import along_rows

_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_TOTALS = {"add": operator.add, "multiply": operator.mul}
_EXTREMES = {"GE": operator.ge, "LE": operator.le}


@functools.cache
def _target(how: str, dtype: torch.dtype) -> str:
    def total(row: k.Pointer, length: k.Value, values: k.Pointer) -> None:
        wide = torch.float64 if dtype.is_floating_point else dtype  # As in eager.
        running = k.variable(k.constant(int(how == "multiply"), wide))
        with k.loop(length) as j:
            running.set(_TOTALS[how](running, row[j].to(wide)))
            values[j] = running.to(dtype)

    def extreme(row: k.Pointer, length: k.Value, values: k.Pointer, indices: k.Pointer) -> None:
        best, place = k.variable(row[0]), k.variable(0)
        with k.loop(length) as j:
            wins = (row[j] != row[j]) | _EXTREMES[how](row[j], best)
            best.set(k.select(wins, row[j], best))
            place.set(k.select(wins, j, place))
            values[j], indices[j] = best, place

    scan: Callable[..., None] = total if how in _TOTALS else extreme

    def rows(_: k.Value, start: k.Value, stop: k.Value, x: k.Pointer, length: k.Value, *results: k.Pointer) -> None:
        with k.loop(start * length, stop * length, length) as first:
            scan(x + first, length, *(result + first for result in results))

    def kernel(frame: k.Frame) -> None:
        results = [frame.result(j, kind) for j, kind in enumerate([dtype, torch.int64][: 1 + (how in _EXTREMES)])]
        k.parallel(frame.operand_shape(0)[0], rows, frame.operand(0, dtype), frame.operand_shape(0)[1], *results)

    name = f"bridge_scan_{how}_{str(dtype).removeprefix('torch.')}"
    return k.Library(name, {"run": kernel}, sources=[__name__]).target("run")


def scan(x: hlo.Tensor, *, dim: int, how: str) -> list[hlo.Tensor] | None:
    """The running totals, or the running extremes and their indices."""

    def call(rows: hlo.Tensor) -> list[hlo.Tensor]:
        types = [rows.type, hlo.tensor_type(rows.shape, torch.int64)][: 1 + (how in _EXTREMES)]
        return hlo.custom_call(_target(how, x.dtype), types, [rows])

    return along_rows(call, x, dim) if x.dtype in _DTYPES and how in (*_TOTALS, *_EXTREMES) else None
