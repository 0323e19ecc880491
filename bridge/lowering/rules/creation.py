"""Ops that make a tensor from no other's values."""

from __future__ import annotations

from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Operand, Spec, Tensor
from bridge.lowering.rules.common import aten, is_integral, prims, spread
from bridge.lowering.table import decomposition, rule


@rule(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def _full(out: Spec, model: Any, value: Operand, **_: Any) -> Tensor:
    return spread(value, out)


@rule(aten.scalar_tensor.default)
def _scalar_tensor(out: Spec, value: Operand, **_: Any) -> Tensor:
    return spread(value, out)


@rule(
    aten.zeros.default,
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.empty_like.default,
    aten._efficientzerotensor.default,
)
def _zeros(out: Spec, *_: Any, **__: Any) -> Tensor:
    return spread(0, out)


def _progression(out: Spec, start: Operand, step: Operand) -> Tensor:
    exact = torch.int64 if is_integral(out.dtype) else torch.float64
    counts = hlo.iota(out.shape, 0, exact)
    if step != 1:
        counts = counts * spread(step, out, exact)
    return hlo.convert(counts if start == 0 else counts + spread(start, out, exact), out.dtype)


@rule(aten.arange.start_step)
def _arange(out: Spec, start: Operand, end: Operand, step: Operand, **_: Any) -> Tensor:
    return _progression(out, start, step)


@rule(prims.iota.default)
def _iota(out: Spec, length: Any, *, start: Operand, step: Operand, **_: Any) -> Tensor:
    return _progression(out, start, step)


@decomposition(aten.range.step, aten.range.default)
def _closed_range(start: float, end: float, step: float = 1, *, dtype: Any = None, **_: Any) -> torch.Tensor:
    counts = torch.arange(int((end - start) / step) + 1, dtype=torch.float64)
    return (start + counts * step).to(dtype or torch.get_default_dtype())
