"""Large `dot_general`s and convolutions as calls of the contraction kernels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.ir.walk import producer
from bridge.lowering.native.contraction import Axis, contract, lanes_of

_MIN_PRODUCTS = 1 << 16
"""Below so many multiplications XLA is quick enough, and no kernel has to be built."""


def _strides(shape: Sequence[Any]) -> list[int]:
    return list(torch.empty(shape, device="meta").stride())


def _storage(x: hlo.Tensor) -> tuple[hlo.Tensor, torch.Tensor]:
    """The tensor that `x` only rearranges or widens, and a meta tensor with the strides of `x` in that."""
    op, shape = producer(x.value), x.type.shape
    kind = op.name.removeprefix("stablehlo.") if op else None
    if op and kind in ("transpose", "reshape", "broadcast_in_dim", "convert"):
        source, view = _storage(inner := hlo.Tensor(op.operands[0]))
        if kind == "transpose":
            return source, view.permute(list(op.attributes["permutation"]))
        if kind == "broadcast_in_dim":
            moved = dict(
                zip(op.attributes["broadcast_dimensions"], zip(view.shape, view.stride(), strict=True), strict=True)
            )
            strides = [moved[dim][1] if dim in moved and moved[dim][0] > 1 else 0 for dim in range(x.ndim)]
            return source, torch.empty_strided(shape, strides, device="meta")
        if kind == "convert" and (inner.dtype, x.dtype) == (torch.bfloat16, torch.float32):
            return source, view
        if kind == "reshape":
            with contextlib.suppress(RuntimeError):  # No strides give that shape.
                return source, view.view(shape)
    return x, torch.empty(shape, device="meta")


def _is_worthwhile(op: ir.Operation, depth: int) -> bool:
    result = hlo.Tensor(op.result)
    is_static = all(value.type.has_static_shape for value in (*op.operands, op.result))
    has_kernel = result.dtype in (torch.float32, torch.float64)
    return is_static and has_kernel and math.prod(result.type.shape) * depth >= _MIN_PRODUCTS


def _call(op: ir.Operation, a: hlo.Tensor, b: hlo.Tensor, shape: hlo.Shape, *indices: list[Axis]) -> hlo.Tensor | None:
    dtype = hlo.Tensor(op.result).dtype
    stays_narrow = (b.dtype, dtype) == (torch.bfloat16, torch.float32)
    return contract(hlo.convert(a, dtype), b if stays_narrow else hlo.convert(b, dtype), shape, indices)


def dot(op: ir.Operation) -> list[ir.Value] | None:
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    groups = list(zip(numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions, strict=True))
    sums = list(zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True))
    if not _is_worthwhile(op, math.prod(op.operands[0].type.shape[i] for i, _ in sums)):
        return None
    (a, left), (b, right) = (_storage(hlo.Tensor(value)) for value in op.operands)
    free = [
        [d for d in range(x.ndim) if all(d != p[side] for p in groups + sums)] for side, x in enumerate((left, right))
    ]
    places = iter(_strides(shape := op.result.type.shape))
    indices = [
        [Axis(left.shape[i], left.stride(i), right.stride(j), next(places)) for i, j in groups],
        [Axis(left.shape[i], a=left.stride(i), c=next(places)) for i in free[0]],
        [Axis(right.shape[j], b=right.stride(j), c=next(places)) for j in free[1]],
        [Axis(left.shape[i], left.stride(i), right.stride(j)) for i, j in sums],
    ]
    rows, columns = (math.prod(axis.size for axis in index) for index in indices[1:3])
    if max(rows, columns) < lanes_of(torch.float32):
        return None
    if columns < min(rows, lanes_of(torch.float32)):  # Vectors run along the columns.
        a, b, indices = b, a, [[x._replace(a=x.b, b=x.a) for x in indices[j]] for j in (0, 2, 1, 3)]
    result = _call(op, a, b, shape, *indices)
    return None if result is None else [result.value]


def convolution(op: ir.Operation) -> list[ir.Value] | None:
    """For PyTorch's layout. The rows are a group's output channels, and the columns the places in all images."""
    x, kernel = map(hlo.Tensor, op.operands)
    spatial, given = list(range(2, x.ndim)), op.attributes
    usual = stablehlo.ConvDimensionNumbers.get(0, 1, spatial, 1, 0, spatial, 0, 1, spatial)
    is_usual = given["dimension_numbers"] == usual and given["batch_group_count"].value == 1 and spatial
    if not is_usual or "window_reversal" in given or not _is_worthwhile(op, math.prod(kernel.type.shape[1:])):
        return None
    names = ("window_strides", "lhs_dilation", "rhs_dilation")
    steps, gaps, dilation = (list(given[name]) if name in given else [1] * len(spatial) for name in names)
    low, high = np.array(given["padding"]).T.tolist() if "padding" in given else ([0] * len(spatial) for _ in "lh")
    groups, shape = given["feature_group_count"].value, list(op.result.type.shape)
    rows, channels = shape[1] // groups, kernel.type.shape[1]
    if rows == 1 and steps[-1] == 1:  # A depthwise one then runs along whole vectors.
        extra = -shape[-1] % lanes_of(hlo.Tensor(op.result).dtype)
        high[-1], shape[-1] = high[-1] + extra, shape[-1] + extra
    if any((*low, *high)) or max(gaps) > 1:
        x = hlo.pad(x, 0, [0, 0, *low], [0, 0, *high], [0, 0, *(gap - 1 for gap in gaps)])
    (a, weights), (b, images), places = _storage(kernel), _storage(x), _strides(shape)
    indices = [
        [Axis(groups, rows * weights.stride(0), channels * images.stride(1), rows * places[1])],
        [Axis(rows, a=weights.stride(0), c=places[1])],
        [
            Axis(shape[d], b=images.stride(d) * step, c=places[d])
            for d, step in zip([0, *spatial], [1, *steps], strict=True)
        ],
        [Axis(weights.shape[d], weights.stride(d), images.stride(d) * gap) for d, gap in enumerate([1, *dilation], 1)],
    ]
    result = _call(op, a, b, shape, *indices)
    return None if result is None else [hlo.slice(result, [0] * x.ndim, op.result.type.shape).value]
