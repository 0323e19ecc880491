"""Sorting, order statistics and running totals. As in PyTorch, NaN is larger than every number."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.routines import routine, routine_if_large
from bridge.lowering.rules.common import at_least_1d, aten, axis, is_empty, is_nan, spread, wide
from bridge.lowering.table import decomposition, rule

Pair = tuple[torch.Tensor, torch.Tensor]


def _is_less(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.dtype.is_floating_point else a < b


@rule(aten.sort.stable)
def _sort(out: Sequence[Spec], x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    if x.ndim == 0:
        return [x, spread(0, out[1])]
    dim = axis(dim, x.ndim)
    before = (lambda a, b: _is_less(b, a)) if descending else _is_less
    return routine(
        "sort", lambda x: hlo.sort(x, [hlo.iota(x.shape, dim)], dim, before), x, dim=dim, descending=descending
    )


@decomposition(aten.sort.default)
def _unstable_sort(x: torch.Tensor, dim: int = -1, descending: bool = False) -> Pair:
    return torch.sort(x, stable=True, dim=dim, descending=descending)


@decomposition(aten.topk.default)
def _top(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    values, indices = _unstable_sort(x, dim, largest)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.ndim else (values, indices)


def _at_rank(ordered: Pair, rank: torch.Tensor, dim: int, keepdim: bool) -> Pair:
    values, indices = (part.gather(dim, rank) for part in ordered)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@decomposition(aten.kthvalue.default)
def _kth(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    rank = torch.full_like(x.sum(dim, keepdim=True), k - 1, dtype=torch.int64)
    return _at_rank(_unstable_sort(x, dim), rank, dim, keepdim)


def _median_along(skips_nan: bool, x: torch.Tensor, dim: int, keepdim: bool = False) -> Pair:
    """The lower of the two middle values; or else the first NaN, which sorts just after the numbers."""
    numbers = (x == x).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = torch.where((x != x).any(dim, keepdim=True), numbers, rank)
    return _at_rank(_unstable_sort(x, dim), rank, dim, keepdim)


def _median(skips_nan: bool, x: torch.Tensor) -> torch.Tensor:
    if x.numel() == 0:
        return torch.full((), math.nan).to(x.dtype)
    return _median_along(skips_nan, x.flatten(), 0)[0]


for _op, _skips_nan in ((aten.median, False), (aten.nanmedian, True)):
    decomposition(_op.default)(functools.partial(_median, _skips_nan))
    decomposition(_op.dim)(functools.partial(_median_along, _skips_nan))


@decomposition(aten.mode.default)
def _mode(x: torch.Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most frequent values, at its last place."""
    values, indices = _unstable_sort(x, dim)
    if x.ndim == 0:
        return values, indices
    places = torch.ones_like(indices).cumsum(dim) - 1
    run_starts = torch.where(values != values.roll(1, dim), places, 0).cummax(dim).values
    return _at_rank((values, indices), (places - run_starts).argmax(dim, keepdim=True), dim, keepdim)


def _running(name: str, out: Spec, x: Tensor, dim: int, **_: Any) -> Tensor:
    x = at_least_1d(hlo.convert(hlo.convert(x, out.dtype), wide(out.dtype)))
    dim = axis(dim, x.ndim)
    (totals,) = routine_if_large(x, "scan", lambda x: [hlo.cumulative(name, x, dim)], x, dim=dim, how=name)
    return hlo.reshape(hlo.convert(totals, out.dtype), out.shape)


rule(aten.cumsum.default)(functools.partial(_running, "add"))
rule(aten.cumprod.default)(functools.partial(_running, "multiply"))


def _running_extreme(direction: str, out: Sequence[Spec], x: Tensor, dim: int) -> list[Tensor]:
    def merge(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        later = is_nan(b) | hlo.compare(direction, b, a)
        return [hlo.select(later, b, a), hlo.select(later, j, i)]

    x = at_least_1d(x)
    dim = axis(dim, x.ndim)
    parts = routine_if_large(
        x, "scan", lambda x: hlo.scan([x, hlo.iota(x.shape, dim)], dim, merge), x, dim=dim, how=direction
    )
    return [hlo.reshape(part, out[0].shape) for part in parts]


rule(aten.cummax.default)(functools.partial(_running_extreme, "GE"))
rule(aten.cummin.default)(functools.partial(_running_extreme, "LE"))


def _log_add_exp(a: Tensor, b: Tensor) -> list[Tensor]:
    real_a, real_b = (hlo.convert(x, x.dtype.to_real()) for x in (a, b))
    high, low = hlo.select(real_a > real_b, a, b), hlo.select(real_a > real_b, b, a)
    both_infinite = hlo.compare("EQ", real_a, real_b) & ~hlo.unary("is_finite", real_a)
    return [hlo.select(both_infinite, a, high + hlo.unary("log_plus_one", hlo.unary("exponential", low - high)))]


@rule(aten.logcumsumexp.default)
def _running_log_sum_exp(out: Spec, x: Tensor, dim: int) -> Tensor:
    x = at_least_1d(hlo.convert(x, wide(out.dtype)))
    dim = axis(dim, x.ndim)

    def step(k: Tensor, totals: Tensor) -> list[Tensor]:
        (total,) = _log_add_exp(hlo.narrow(totals, dim, k, 1), hlo.narrow(totals, dim, k + 1, 1))
        return [hlo.update_slice(totals, total, hlo.with_size([0] * x.ndim, dim, k + 1))]

    # The branch of a complex logarithm depends on the order of the terms, so that must be eager's.
    in_order = x.dtype.is_complex and not is_empty(x)
    (totals,) = hlo.for_loop(x.shape[dim] - 1, step, [x]) if in_order else hlo.scan([x], dim, _log_add_exp)
    return hlo.reshape(hlo.convert(totals, out.dtype), out.shape)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    sequence: torch.Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> torch.Tensor:
    """The bisection that PyTorch makes, step for step, so that NaNs land in the same places."""
    dtype = torch.result_type(sequence, values)
    values = values.to(dtype) if isinstance(values, torch.Tensor) else torch.full((), values, dtype=dtype)
    sequence, length = (sequence if sorter is None else sequence.gather(-1, sorter)).to(dtype), sequence.shape[-1]
    wanted = values.flatten() if sequence.ndim == 1 else values
    low, high = torch.zeros_like(wanted, dtype=torch.int64), torch.full_like(wanted, length, dtype=torch.int64)
    for _ in range(length.bit_length() if isinstance(length, int) else 40):  # No tensor has 2**40 elements.
        middle = (low + high) >> 1
        found = sequence.gather(-1, middle.clamp(max=length - 1))
        stays = (found > wanted if right or side == "right" else found >= wanted) | (low == high)
        low, high = torch.where(stays, low, middle + 1), torch.where(stays, middle, high)
    return low.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(values: Any, boundaries: torch.Tensor, **options: bool) -> torch.Tensor:
    return _search(boundaries, values, **options)  # type: ignore[arg-type]
