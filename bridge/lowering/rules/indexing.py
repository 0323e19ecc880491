"""Reading and writing by index.

Each index is checked. A program runs on after a failed check, so a bad index is also replaced by one in range: XLA
would clamp it, but other consumers of StableHLO would read out of bounds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.errors import BridgeError
from bridge.hlo import Size, Spec, Tensor
from bridge.lowering.routines import routine_if_large
from bridge.lowering.rules.arithmetic import floor_divide
from bridge.lowering.rules.common import at_least_1d, aten, axis, is_empty, is_integral, spread
from bridge.lowering.table import rule
from bridge.ops.effects import check


def checked(index: Size, size: Size, dim: int, *, wraps: bool = True) -> Any:
    """An index counted from the front, after a run-time check of its range; 0 where that fails."""
    if isinstance(index, int) and isinstance(size, int) and -size <= index < size:
        return index % size
    index = hlo.as_tensor(index, torch.int64)
    message = f"index {{}} is out of bounds for dimension {dim}" + (
        f" with size {size}" if isinstance(size, int) else ""
    )
    is_inside = (index >= (-size if wraps else 0)) & (index < size)
    check(is_inside, message, value=index, error=IndexError)
    return hlo.select(is_inside, hlo.select(index < 0, index + size, index) if wraps else index, 0)


@rule(aten.select.int)
def _select(out: Spec, x: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis(dim, x.ndim)
    return hlo.pick(x, dim, checked(index, x.shape[dim], dim))


@rule(aten.select_scatter.default)
def _select_scatter(out: Spec, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis(dim, x.ndim)
    starts = hlo.with_size([0] * x.ndim, dim, checked(index, x.shape[dim], dim))
    return hlo.update_slice(x, hlo.unsqueeze(hlo.convert(part, out.dtype), dim), starts)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Indexed:
    """Advanced indexing, with the indexed dimensions moved to the front."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None], *, wraps: bool = True) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise BridgeError(
                "aten.index with a boolean mask selects a number of elements that depends on the data",
                fix="use torch.where",
            )
        dims = list(given)
        self.order = [*dims, *(dim for dim in range(x.ndim) if dim not in given)]
        self.source = hlo.transpose(x, self.order)
        self.indices = [checked(index, x.shape[dim], dim, wraps=wraps) for dim, index in given.items()]
        rank = max(index.ndim for index in self.indices)
        # The result keeps the indices' dimensions in their place if they are adjacent, and else has them first.
        place = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
        self.result_order = [*range(rank, rank + place), *range(rank), *range(rank + place, rank + x.ndim - len(dims))]

    def read(self, out: Spec) -> Tensor:
        if 0 in self.source.type.shape:
            return hlo.full(out.shape, 0, out.dtype)
        return hlo.reshape(hlo.transpose(hlo.gather(self.source, self.indices), self.result_order), out.shape)

    def write(self, values: Tensor, combine: Any) -> Tensor:
        rank = len(self.result_order)
        values = hlo.reshape(values, (*[1] * rank, *values.shape)[values.ndim :])
        values = hlo.transpose(hlo.convert(values, self.source.dtype), _inverse(self.result_order))
        return hlo.transpose(hlo.scatter(self.source, self.indices, values, combine), _inverse(self.order))


@rule(aten.index.Tensor)
def _index(out: Spec, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _Indexed(x, indices).read(out)


@rule(aten.index_select.default)
def _index_select(out: Spec, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _Indexed(at_least_1d(x), [*[None] * axis(dim, x.ndim), index], wraps=False).read(out)


@rule(aten.embedding.default)
def _embedding(out: Spec, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _Indexed(table, [index], wraps=False).read(out)


def _dealt(values: Tensor, mask: Tensor, dim: int, rank: int) -> Tensor:
    """The values of `x[mask] = values`, a selection of `rank` dimensions, laid out where the mask is true."""
    shape = (*[1] * rank, *values.shape)[values.ndim :]
    count, values = shape[dim], hlo.reshape(values, shape)
    if hlo.is_one(count):
        return hlo.reshape(values, (*shape[:dim], *[1] * mask.ndim, *shape[dim + 1 :]))
    flat = hlo.convert(hlo.reshape(mask, [hlo.numel(mask.shape)]), torch.int64)
    chosen = hlo.reduce("add", flat, [0])
    check(hlo.compare("EQ", chosen, count), "shape mismatch: the mask selects {} places", value=chosen)
    if is_empty(values, mask):
        return hlo.constant(0)
    ranks = hlo.binary("maximum", hlo.binary("minimum", hlo.cumulative("add", flat, 0), count) - 1, 0)
    return hlo.reshape(hlo.take(values, ranks, dim), (*shape[:dim], *mask.shape, *shape[dim + 1 :]))


@rule(aten.index_put.default)
def _index_put(out: Spec, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    adding = functools.partial(hlo.combine, "add")
    *skipped, mask = indices
    is_mask = mask is not None and mask.dtype is torch.bool and all(index is None for index in skipped)
    if is_mask:
        assert mask is not None
        chosen = hlo.broadcast_in_dim(mask, out.shape, range(len(skipped), len(skipped) + mask.ndim))
        value = spread(_dealt(values, mask, len(skipped), x.ndim - mask.ndim + 1), out)
        return hlo.select(chosen, adding(x, value) if accumulate else value, x)
    return _Indexed(x, indices).write(values, adding if accumulate else None)


def _coordinates(index: Tensor, dim: int) -> list[Tensor]:
    """For each element of `index`, its own position, with its value along `dim`."""
    return [index if k == dim else hlo.iota(index.shape, k) for k in range(index.ndim)]


@rule(aten.gather.default)
def _gather(out: Spec, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    if 0 in index.type.shape:
        return hlo.full(out.shape, 0, out.dtype)
    x, index = at_least_1d(x), at_least_1d(index)
    dim = axis(dim, x.ndim)
    return hlo.reshape(hlo.gather(x, _coordinates(checked(index, x.shape[dim], dim, wraps=False), dim)), out.shape)


def _scatter(name: str | None, out: Spec, x: Tensor, dim: int, index: Tensor, source: hlo.Operand) -> Tensor:
    if 0 in index.type.shape:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    if isinstance(source, Tensor) and source.ndim:
        source = hlo.slice(source, [0] * x.ndim, index.shape)
    combine = functools.partial(hlo.combine, name) if name else None
    updates = hlo.full(index.shape, source, out.dtype)
    dim = axis(dim, x.ndim)

    def scatter(x: Tensor, along: Tensor, updates: Tensor) -> list[Tensor]:
        return [hlo.scatter(x, _coordinates(along, dim), updates, combine)]

    operands = x, checked(index, x.shape[dim], dim, wraps=False), updates
    found = routine_if_large(index, "scatter", scatter, *operands, dim=dim, how=name or "replace")
    return hlo.reshape(found[0], out.shape)


rule(aten.scatter.src, aten.scatter.value)(functools.partial(_scatter, None))
rule(aten.scatter_add.default)(functools.partial(_scatter, "add"))
_REDUCTIONS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    out: Spec, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    name = _REDUCTIONS["sum" if reduce == "mean" else reduce]
    if not include_self:
        x = _scatter(None, out, x, dim, index, hlo.identity(name, out.dtype))
    total = _scatter(name, out, x, dim, index, source)
    if reduce != "mean":
        return total
    counts = Spec(out.shape, torch.int64)
    count = _scatter("add", counts, spread(int(include_self), counts), dim, index, 1)
    divisor = hlo.convert(hlo.binary("maximum", count, 1), out.dtype)
    return floor_divide(total, divisor) if is_integral(out.dtype) else total / divisor
