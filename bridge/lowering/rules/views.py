"""Views, copies, joins and slices. Values in the IR have no memory, so a view is just a new value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Operand, Size, Spec, Tensor
from bridge.lowering.rules.common import aten, axis, prims, spread
from bridge.lowering.table import rule


@rule(
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh.default,
    aten.lift_fresh_copy.default,
    prims.view_of.default,
)
def _same(out: Spec, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


@rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    prims.collapse_view.default,
    prims.split_dim.default,
    prims.squeeze.default,
)
def _reshape(out: Spec, x: Tensor, *_: Any) -> Tensor:
    return hlo.reshape(x, out.shape)


@rule(aten.permute.default, prims.transpose.default)
def _permute(out: Spec, x: Tensor, order: Sequence[int]) -> Tensor:
    return hlo.transpose(x, [axis(dim, x.ndim) for dim in order])


@rule(aten.expand.default)
def _expand(out: Spec, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return spread(x, out)


@rule(prims.broadcast_in_dim.default)
def _broadcast_in_dim(out: Spec, x: Tensor, shape: Any, dims: Sequence[int]) -> Tensor:
    return hlo.broadcast_in_dim(x, out.shape, dims)


@rule(aten.copy.default)
def _copy(out: Spec, old: Tensor, new: Operand, *_: Any) -> Tensor:
    return spread(new, out)


@rule(aten.flip.default)
def _flip(out: Spec, x: Tensor, dims: Sequence[int]) -> Tensor:
    return hlo.reverse(x, [axis(dim, x.ndim) for dim in dims]) if x.ndim else x


@rule(aten.cat.default)
def _concatenate(out: Spec, parts: Sequence[Tensor], dim: int) -> Tensor:
    # PyTorch lets a tensor of shape (0,) join any others.
    kept = [hlo.convert(part, out.dtype) for part in parts if part.ndim == len(out.shape)]
    return hlo.concatenate(kept, axis(dim, len(out.shape)))


def _slice_start(start: Size | None, size: Size) -> Size:
    if start is None:
        return 0
    if isinstance(start, int) and isinstance(size, int):
        return min(max(start + size if start < 0 else start, 0), size)
    position = hlo.as_tensor(start, torch.int64)
    return hlo.binary("minimum", hlo.binary("maximum", hlo.select(position < 0, position + size, position), 0), size)


@rule(aten.slice.Tensor)
def _slice(out: Spec, x: Tensor, dim: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    dim = axis(dim, x.ndim)
    return hlo.narrow(x, dim, _slice_start(start, x.shape[dim]), out.shape[dim], step)


@rule(aten.slice_scatter.default)
def _slice_scatter(out: Spec, x: Tensor, part: Tensor, dim: int, start: Size | None, end: Any, step: int) -> Tensor:
    dim, part = axis(dim, x.ndim), hlo.convert(part, out.dtype)
    start = _slice_start(start, x.shape[dim])
    if step == 1:
        return hlo.update_slice(x, part, hlo.with_size([0] * x.ndim, dim, start))
    order = [dim, *(k for k in range(x.ndim) if k != dim)]
    rows = hlo.iota([part.shape[dim]]) * step + start
    updated = hlo.scatter(hlo.transpose(x, order), [rows], hlo.transpose(part, order))
    return hlo.transpose(updated, [order.index(k) for k in range(x.ndim)])


@rule(aten.constant_pad_nd.default)
def _pad(out: Spec, x: Tensor, edges: Sequence[Size], value: Operand) -> Tensor:
    padded = [*edges, *[0] * (2 * x.ndim - len(edges))]
    return hlo.pad(x, value, padded[0::2][::-1], padded[1::2][::-1])


@rule(aten.view_as_real.default)
def _view_as_real(out: Spec, x: Tensor) -> Tensor:
    return hlo.stack([hlo.unary("real", x), hlo.unary("imag", x)], x.ndim)


@rule(aten.view_as_complex.default)
def _view_as_complex(out: Spec, x: Tensor) -> Tensor:
    return hlo.make_complex(hlo.pick(x, x.ndim - 1, 0), hlo.pick(x, x.ndim - 1, 1))


@rule(aten.view.dtype)
def _reinterpret(out: Spec, x: Tensor, dtype: Any) -> Tensor:
    """StableHLO casts bits between real numbers alone, and adds or removes a last dimension to change their width."""
    x = _view_as_real(out, x) if x.dtype.is_complex else x
    source = torch.uint8 if x.dtype is torch.bool else x.dtype
    target = torch.uint8 if out.dtype is torch.bool else out.dtype.to_real()
    shape = (*out.shape, 2) if out.dtype.is_complex else out.shape
    if source.itemsize == target.itemsize:
        bits = hlo.bitcast(hlo.convert(x, source), target)
    else:
        narrow, broad = sorted((source.itemsize, target.itemsize))
        count = hlo.numel(x.shape if source.itemsize == broad else shape)
        shapes = {broad: [count], narrow: [count, broad // narrow]}
        flat = hlo.reshape(hlo.convert(x, source), shapes[source.itemsize])
        bits = hlo.create("bitcast_convert", hlo.tensor_type(shapes[target.itemsize], target), [flat])
    bits = hlo.reshape(bits, shape)
    return _view_as_complex(out, bits) if out.dtype.is_complex else hlo.convert(bits, out.dtype)
