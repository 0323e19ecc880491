"""Views that PyTorch writes with strides. Values in the IR have none, so these become reshapes and indexing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bridge.errors import BridgeError
from bridge.lowering.rules.common import aten, axis, prims
from bridge.lowering.table import decomposition

Ints = Sequence[int]


@decomposition(aten.split_with_sizes.default)
def _split(x: torch.Tensor, sizes: Ints, dim: int = 0) -> list[torch.Tensor]:
    return [x.narrow(dim, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


@decomposition(aten.repeat.default)
def _repeat(x: torch.Tensor, repeats: Ints) -> torch.Tensor:
    sizes = [*[1] * (len(repeats) - x.ndim), *x.shape]
    tiles = x.reshape([length for size in sizes for length in (1, size)])
    tiles = tiles.expand([length for pair in zip(repeats, sizes, strict=True) for length in pair])
    return tiles.reshape([count * size for count, size in zip(repeats, sizes, strict=True)])


@decomposition(aten.roll.default)
def _roll(x: torch.Tensor, shifts: Ints, dims: Ints = ()) -> Any:
    """PyTorch's own calls itself for each further dimension, which the decomposer takes for a cycle."""
    if len(dims) < 2:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.roll(shift, dim)
    return x


def _diagonal_indices(matrices: torch.Tensor, offset: int) -> tuple[Any, ...]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = torch.arange(torch.sym_max(torch.sym_min(matrices.shape[-2] - row, matrices.shape[-1] - column), 0))
    return *[None] * (matrices.ndim - 2), steps + row, steps + column


@decomposition(aten.diagonal.default)
def _diagonal(x: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> torch.Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    return aten.index(matrices, _diagonal_indices(matrices, offset))


@decomposition(aten.diagonal_scatter.default)
def _diagonal_scatter(x: torch.Tensor, part: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    return aten.index_put(matrices, _diagonal_indices(matrices, offset), part.to(x.dtype)).movedim(
        (-2, -1), (dim1, dim2)
    )


@decomposition(aten.unfold.default)
def _unfold(x: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    dim = axis(dim, x.ndim)
    starts = torch.arange((x.shape[dim] - size) // step + 1) * step
    return aten.index(x, [*[None] * dim, starts[:, None] + torch.arange(size)]).movedim(dim + 1, -1)


def _memory_order(x: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost, for a tensor that fills its memory."""
    order = list(range(x.ndim)) if x.is_contiguous() else sorted(range(x.ndim), key=lambda dim: -x.stride()[dim])
    if not x.permute(order).is_contiguous():
        raise BridgeError("aten.as_strided reads a tensor that has gaps or overlaps in memory", fix="clone it first")
    return order


def _positions(x: torch.Tensor, sizes: Ints, strides: Ints, offset: int | None) -> torch.Tensor:
    start = offset or 0
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if guard_or_false(math.prod(sizes) > 0) and (guard_or_false(start < 0) or guard_or_false(last >= x.numel())):
        raise BridgeError("aten.as_strided reaches memory outside its tensor", fix="apply it to the whole tensor")
    positions = torch.full((), start, dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(size) * stride
    return positions


@decomposition(aten.as_strided.default, prims.as_strided.default)
def _as_strided(x: torch.Tensor, sizes: Ints, strides: Ints, offset: int | None = None) -> torch.Tensor:
    """`x` owns its memory, and `offset` counts from its first element: the decomposer sees to both."""
    return aten.index(x.permute(_memory_order(x)).flatten(), [_positions(x, sizes, strides, offset)])


@decomposition(aten.as_strided_scatter.default, prims.as_strided_scatter.default)
def _as_strided_scatter(x: torch.Tensor, part: torch.Tensor, sizes: Ints, strides: Ints, offset: Any = None) -> Any:
    order = _memory_order(x)
    memory = aten.index_put(x.permute(order).flatten(), [_positions(x, sizes, strides, offset)], part)
    return memory.reshape(x.permute(order).shape).permute([order.index(dim) for dim in range(x.ndim)])


@decomposition(aten.resize.default)
def _resize(x: torch.Tensor, sizes: Ints, *, memory_format: Any = None) -> Any:
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return aten.constant_pad_nd(x.flatten(), [0, math.prod(sizes) - x.numel()]).view(sizes)


for _copying, _view in {
    aten._conj_copy.default: aten._conj.default,
    aten._neg_view_copy.default: aten._neg_view.default,
    aten._reshape_copy.default: aten.reshape.default,
    aten.detach_copy.default: aten.detach.default,
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
    aten.view_as_complex_copy.default: aten.view_as_complex.default,
    aten.view_as_real_copy.default: aten.view_as_real.default,
}.items():
    decomposition(_copying)(_view)
