"""Reductions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.rules.arithmetic import divide
from bridge.lowering.rules.common import at_least_1d, aten, axes, prims, wide
from bridge.lowering.table import decomposition, rule

Dims = int | Sequence[int] | None


def _reduce(name: str, out: Spec, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    reduced = hlo.reduce(name, hlo.convert(hlo.convert(x, out.dtype), wide(out.dtype)), axes(dim, x.ndim))
    return hlo.reshape(hlo.convert(reduced, out.dtype), out.shape)


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduce, "add"))
rule(aten.prod.dim_int)(functools.partial(_reduce, "multiply"))
decomposition(aten.prod.default)(lambda x, *, dtype=None: x.flatten().prod(0, dtype=dtype))
rule(aten.amax.default, aten.max.default)(functools.partial(_reduce, "maximum"))
rule(aten.amin.default, aten.min.default)(functools.partial(_reduce, "minimum"))


@rule(prims.xor_sum.default)
def _xor_sum(out: Spec, x: Tensor, dims: Sequence[int] | None, **_: Any) -> Tensor:
    return hlo.reduce("xor", hlo.convert(x, out.dtype), range(x.ndim) if dims is None else dims)


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(out: Spec, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = [] if isinstance(dim, Sequence) and not dim else axes(dim, x.ndim)
    return hlo.reshape(hlo.convert(hlo.reduce("or", hlo.convert(x, torch.bool), dims), out.dtype), out.shape)


@rule(aten.mean.default, aten.mean.dim)
def _mean(out: Spec, x: Tensor, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = _reduce("add", Spec(out.shape, wide(out.dtype)), x, dim)
    count = hlo.numel([x.shape[k] for k in axes(dim, x.ndim)])
    return hlo.convert(divide(total, hlo.full(out.shape, count, total.dtype)), out.dtype)


def _extreme_with_index(largest: bool, out: Sequence[Spec], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """As in PyTorch, NaN beats every number, and the first of equals wins."""
    x = at_least_1d(x)
    dim %= x.ndim

    def better(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        a_is_nan, b_is_nan = hlo.compare("NE", a, a), hlo.compare("NE", b, b)
        ties = hlo.compare("EQ", a, b) | (a_is_nan & b_is_nan)
        first = (a > b if largest else a < b) | (a_is_nan & ~b_is_nan) | (ties & (i < j))
        return [hlo.select(first, a, b), hlo.select(first, i, j)]

    initial = [hlo.extreme(x.dtype, largest=not largest), hlo.extreme(torch.int64, largest=True)]
    return [
        hlo.reshape(part, out[0].shape) for part in hlo.reduce_many([x, hlo.iota(x.shape, dim)], initial, [dim], better)
    ]


def _index_of_extreme(find: Any, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> torch.Tensor:
    if dim is None:
        return find(x.flatten(), 0).indices.view([1] * x.ndim * keepdim)
    return find(x, dim, keepdim).indices


rule(aten.max.dim)(functools.partial(_extreme_with_index, True))
rule(aten.min.dim)(functools.partial(_extreme_with_index, False))
decomposition(aten.argmax.default)(functools.partial(_index_of_extreme, torch.max))
decomposition(aten.argmin.default)(functools.partial(_index_of_extreme, torch.min))


@decomposition(aten.var.correction)
def _variance(x: torch.Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    dims = axes(dim, x.ndim)
    values = x.to(wide(x.dtype))
    centred = values - values.mean(dims, keepdim=True)
    squares = (centred * centred.conj()).real if x.is_complex() else centred * centred
    freedom = hlo.numel([x.shape[k] for k in dims]) - (1 if correction is None else correction)
    return (squares.sum(dims, keepdim=keepdim) / torch.sym_max(freedom, 0)).to(x.dtype.to_real())


@decomposition(aten.var_mean.correction)
def _variance_and_mean(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), x.mean(axes(dim, x.ndim), keepdim=keepdim)
