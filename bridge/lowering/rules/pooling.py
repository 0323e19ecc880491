"""Pooling over windows of a fixed size."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Number, Shape, Spec, Tensor
from bridge.lowering.rules.arithmetic import divide
from bridge.lowering.rules.common import aten, is_nan, per_dimension, spread, static, wide
from bridge.lowering.table import decomposition, rule

Ints = Sequence[int]
_MAX_UNROLLED = 9


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Where the windows lie, in every dimension, between an input of shape `source` and a result of shape `result`."""

    source: Shape
    result: Shape
    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @staticmethod
    def of(rank: int, source: Shape, result: Shape, size: Ints, stride: Ints, padding: Ints, gap: Ints) -> _Windows:
        def listed(values: Ints, leading: int) -> list[int]:
            spatial = static(per_dimension(values, rank), f"the window of a pooling op in {rank} dimensions")
            return [leading] * (len(source) - rank) + spatial

        return _Windows(source, result, listed(size, 1), listed(stride or size, 1), listed(padding, 0), listed(gap, 1))

    def _is_pooled(self, dim: int) -> bool:
        return (self.size[dim], self.stride[dim]) != (1, 1)

    def _overhang(self, dim: int) -> hlo.Size:
        """How far the last window reaches past the input. With `ceil_mode`, that may be more than the padding."""
        if not self._is_pooled(dim):
            return 0
        reach = (self.result[dim] - 1) * self.stride[dim] + (self.size[dim] - 1) * self.dilation[dim] + 1
        return reach - self.padding[dim] - self.source[dim]

    def reduce(self, xs: Sequence[Tensor], initial: Sequence[Number], body: Any) -> list[Tensor]:
        high = [max(edge, 0) if isinstance(edge, int) else edge for edge in map(self._overhang, range(len(self.size)))]
        geometry: dict[str, Any] = {"window": self.size, "strides": self.stride, "dilation": self.dilation}
        return hlo.reduce_window(xs, initial, self.result, body, low=self.padding, high=high, **geometry)

    def members(self, x: Tensor, fill: Number) -> Iterator[Tensor]:
        """For each place in a window, the elements at that place."""
        x = hlo.pad(x, fill, self.padding, [max(self._overhang(dim), 0) for dim in range(x.ndim)])
        for place in itertools.product(*map(range, self.size)):
            yield hlo.slice(x, list(map(operator.mul, place, self.dilation)), self.result, self.stride)

    def distribute(self, shares: Tensor) -> Tensor:
        """For each input element, the sum of the shares of the windows that hold it."""
        dims = range(len(self.size))
        low = [self.size[dim] - 1 - self.padding[dim] for dim in dims]
        high = [self.size[dim] - 1 - self._overhang(dim) for dim in dims]
        spaced, zeros = hlo.pad(shares, 0, low, high, [step - 1 for step in self.stride]), [0] * len(dims)
        return hlo.reduce_window([spaced], [0], self.source, _add, window=self.size, low=zeros, high=zeros)[0]

    def divisor(self, counts_padding: bool, override: int | None, dtype: torch.dtype) -> Tensor:
        if override:
            return hlo.full(self.result, override, dtype)
        count = hlo.full(self.result, 1, torch.int64)
        for dim in filter(self._is_pooled, range(len(self.size))):
            margin = self.padding[dim] if counts_padding else 0
            start = hlo.iota([self.result[dim]]) * self.stride[dim] - self.padding[dim]
            end = hlo.binary("minimum", start + self.size[dim], self.source[dim] + margin)
            count = count * hlo.broadcast_in_dim(end - hlo.binary("maximum", start, -margin), self.result, [dim])
        return hlo.convert(count, dtype)


def _add(a: Tensor, b: Tensor) -> list[Tensor]:
    return [a + b]


def _max_pool(
    rank: int, out: Sequence[Spec], x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Tensor]:
    windows = _Windows.of(rank, x.shape, out[0].shape, size, stride, padding, dilation)
    lowest, plane = hlo.extreme(x.dtype, largest=False), x.shape[-rank:]
    is_small = hlo.is_static(x.shape) and math.prod(windows.size) <= _MAX_UNROLLED and 0 < hlo.numel(x.shape) < 2**31
    kind = torch.int32 if is_small else torch.int64
    positions = hlo.broadcast_to(hlo.reshape(hlo.iota([hlo.numel(plane)], 0, kind), plane), x.shape)

    def better(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        """As in PyTorch, the first of equals wins, but the last of NaNs."""
        first = (a > b) | (hlo.compare("EQ", a, b) & (i < j)) | (is_nan(a) & (~is_nan(b) | (i > j)))
        return [hlo.select(first, a, b), hlo.select(first, i, j)]

    nowhere = hlo.extreme(kind, largest=True)
    if is_small:  # XLA fuses these, and is slow at a window over two tensors.
        members = map(list, zip(windows.members(x, lowest), windows.members(positions, nowhere), strict=True))
        indices = functools.reduce(lambda best, other: better(*best, *other), members)[1]
    else:
        indices = windows.reduce([x, positions], [lowest, nowhere], better)[1]
    # The values have a reduction of their own, so that unused indices cost nothing.
    (values,) = windows.reduce([x], [lowest], lambda a, b: [hlo.combine("maximum", a, b)])
    return [values, hlo.convert(indices, torch.int64)]


def _average_pool(
    rank: int, out: Spec, x: Tensor, size: Ints, stride: Ints, padding: Ints, ceil_mode: bool, *counting: Any
) -> Tensor:
    windows = _Windows.of(rank, x.shape, out.shape, size, stride, padding, [1])
    (total,) = windows.reduce([hlo.convert(x, wide(out.dtype))], [0], _add)
    return hlo.convert(divide(total, windows.divisor(counting[0], counting[1], total.dtype)), out.dtype)


def _average_pool_backward(
    rank: int, out: Spec, grad: Tensor, x: Tensor, size: Ints, stride: Ints, padding: Ints, ceil: bool, *counting: Any
) -> Tensor:
    windows = _Windows.of(rank, out.shape, grad.shape, size, stride, padding, [1])
    shares = hlo.convert(grad, wide(out.dtype)) / windows.divisor(counting[0], counting[1], wide(out.dtype))
    return spread(windows.distribute(shares), out)


def _max_pool_backward(rank: int, grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Every kind of max pooling gives the indices as its last argument."""
    planes = grad.new_zeros((*x.shape[:-rank], math.prod(x.shape[-rank:])))
    return planes.scatter_add(-1, rest[-1].flatten(-rank), grad.flatten(-rank)).reshape(x.shape)


@rule(aten.max_pool2d_with_indices_backward.default)
def _unchecked_max_pool_backward(out: Spec, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """The indices are the pooling's own, so they need none of the checks of `scatter_add`."""
    planes, area, count = hlo.numel(x.shape[:-2]), hlo.numel(x.shape[-2:]), hlo.numel(grad.shape[-2:])
    places = hlo.reshape(rest[-1], (planes, count)) + hlo.iota((planes, count)) * area
    zeros = hlo.full([hlo.numel(x.shape)], 0, out.dtype)
    return hlo.reshape(hlo.scatter(zeros, [places], hlo.reshape(grad, (planes, count)), operator.add), out.shape)


for _rank in (2, 3):
    rule(getattr(aten, f"max_pool{_rank}d_with_indices").default)(functools.partial(_max_pool, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d").default)(functools.partial(_average_pool, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d_backward").default)(functools.partial(_average_pool_backward, _rank))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        _backward = getattr(aten, f"{_name.format(_rank)}_backward").default
        decomposition(_backward)(functools.partial(_max_pool_backward, _rank))
