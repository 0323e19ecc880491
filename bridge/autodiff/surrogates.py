"""Functions that equal an op and are differentiated in its place, where PyTorch's formula for it does not serve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import OpOverload

aten = torch.ops.aten


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, mask = indices
    if mask is None or mask.dtype is not torch.bool or any(index is not None for index in skipped):
        return aten.index_put.default(x, indices, values, accumulate)
    dim, rank = len(skipped), x.ndim - mask.ndim + 1
    values = values.reshape((*[1] * rank, *values.shape)[values.ndim :])
    if values.shape[dim] > 1:
        values = values.index_select(dim, (mask.flatten().cumsum(0) - 1).clamp(0, values.shape[dim] - 1))
        values = values.unflatten(dim, mask.shape)
    else:
        values = values.sum(dim, keepdim=True).unflatten(dim, [1] * mask.ndim)
    chosen = mask.reshape(*mask.shape, *[1] * (rank - dim - 1))
    return torch.where(chosen, x + values if accumulate else values, x)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return torch.where(torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True), value.to(x.dtype), x)


def _scatter(op: OpOverload) -> Callable[..., Tensor]:
    def by_parts(x: Tensor, part: Tensor, *where: Any) -> Tensor:
        if not x.is_complex():
            return op(x, part, *where)
        part = part.to(x.dtype)
        return torch.complex(op(x.real, part.real, *where), op(x.imag, part.imag, *where))

    return by_parts


SURROGATES: dict[OpOverload, Callable[..., Any]] = {
    # Only the in-place twin has a formula.
    aten.copy.default: lambda old, new, *_: old.clone().copy_(new),
    aten.zero.default: lambda x: x.clone().zero_(),
    # These formulas make tensors whose shapes depend on the data.
    aten.index_put.default: _index_put,
    aten.index_fill.int_Tensor: _index_fill,
    # These have none for complex numbers, though the changes in place that they stand for do.
    **{op.default: _scatter(op.default) for op in (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter)},
}
