"""The grouped products of a mixture of experts. Sizes must be fixed, so each expert is applied to every row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.lowering.implementations import Implementation, Route, defaults
from bridge.lowering.rules.common import aten
from bridge.lowering.table import decomposition


def _membership(rows: int, ends: Tensor) -> Tensor:
    """For each group and row, whether the row lies in the group. Some at the end may lie in none."""
    group = (torch.arange(rows).unsqueeze(1) >= ends).sum(1)
    return (group == torch.arange(len(ends)).unsqueeze(1)).unsqueeze(2)


def _by_rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return torch.where(_membership(x.shape[0], ends), x.expand(len(ends), -1, -1).bmm(weights), 0).sum(0)


def _by_sums(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """One product for each group of the columns of `a` and the rows of `b`."""
    is_member = _membership(b.shape[0], ends)
    return torch.where(is_member, a.T, 0).mT.bmm(torch.where(is_member, b, 0))


@decomposition(aten._grouped_mm.default)
def _grouped_product(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if a.ndim == 3:
        return a.bmm(b) if b.ndim == 3 else _by_rows(b.T, a.mT, offs).T
    return _by_rows(a, b, offs) if b.ndim == 3 else _by_sums(a, b, offs)


def _gradients(x: Tensor, weights: Tensor, ends: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return _by_rows(gradient, weights.mT, ends), _by_sums(x.T, gradient, ends)


# transformers calls these in place of PyTorch's op when it is compiled in any dtype but bfloat16.
defaults["transformers.grouped_mm_fallback.default"] = Implementation(Route.TORCH, _by_rows)
defaults["transformers.grouped_mm_fallback_backward.default"] = Implementation(Route.TORCH, _gradients)
