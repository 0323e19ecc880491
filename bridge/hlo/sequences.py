"""Ops that treat one dimension as a sequence: sorting and running totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from bridge.hlo.reductions import combine, identity
from bridge.hlo.regions import Body, results_of, scalar_region, while_loop
from bridge.hlo.shapes import iota, take, with_size
from bridge.hlo.tensor import Tensor, as_tensor, binary, broadcast_in_dim, constant, create_op, select
from bridge.hlo.windows import reduce_window


def sort(keys: Tensor, others: Sequence[Tensor], dim: int, before: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """`keys` and `others` in the stable order in which `before(a, b)` says that key `a` comes first."""
    xs = [keys, *others]
    op = create_op("sort", [x.type for x in xs], xs, regions=1, dimension=dim, is_stable=True)
    scalar_region(op.regions[0], [x.dtype for x in xs for _ in "ab"], lambda a, b, *_: [before(a, b)])
    return results_of(op)


def scan(xs: Sequence[Tensor], dim: int, merge: Body) -> list[Tensor]:
    """Each prefix along `dim`, reduced by the associative `merge(*earlier, *later)`, in log2(length) steps."""
    if 0 in xs[0].type.shape:
        return list(xs)
    shape = xs[0].shape
    length, positions = as_tensor(shape[dim], torch.int64), iota([shape[dim]])

    def double(distance: Tensor, *values: Tensor) -> list[Tensor]:
        earlier = [take(value, binary("maximum", positions - distance, 0), dim) for value in values]
        has_earlier = broadcast_in_dim(positions >= distance, shape, [dim])
        merged = merge(*earlier, *values)
        return [distance * 2, *(select(has_earlier, *pair) for pair in zip(merged, values, strict=True))]

    return while_loop(lambda distance, *_: distance < length, double, [constant(1), *xs])[1:]


def cumulative(name: str, x: Tensor, dim: int) -> Tensor:
    """The running `reduce(name, ...)` along `dim`."""
    length, zeros = x.type.shape[dim], [0] * x.ndim

    def merge(a: Tensor, b: Tensor) -> list[Tensor]:
        return [combine(name, a, b)]

    if length <= 0:  # A window's size cannot be dynamic.
        return scan([x], dim, merge)[0]
    window, low = [length if k == dim else 1 for k in range(x.ndim)], with_size(zeros, dim, length - 1)
    return reduce_window([x], [identity(name, x.dtype)], x.shape, merge, window=window, low=low, high=zeros)[0]
