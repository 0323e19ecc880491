"""Ops that make a tensor from no other's values."""

from __future__ import annotations

from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Operand, Spec, Tensor
from bridge.lowering.rules.common import as_tensor, aten, is_integral, prims, spread
from bridge.lowering.table import decomposition, rule

_KINDS_OF_ENDS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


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
    if dtype is not None and is_integral(dtype):
        start, end, step = int(start), int(end), int(step)
    counts = torch.arange(int((end - start) / step) + 1, dtype=torch.float64)
    return (start + counts * step).to(dtype or torch.get_default_dtype())


def _fused_multiply_add(step: torch.Tensor, counts: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """With one rounding: the products are exact, in float64 or by halves of the step."""
    if step.dtype is torch.float32:
        return (start.double() + step.double() * counts).float()
    high = (step.view(torch.int64) & -(1 << 27)).view(torch.float64)
    return start + high * counts + (step - high).nan_to_num(0) * counts


@decomposition(*(getattr(aten.linspace, name) for name in _KINDS_OF_ENDS))
def _evenly_spaced(start: Any, end: Any, steps: int, *, dtype: Any = None, **_: Any) -> Any:
    """Rounds as eager does, since these values often become indices."""
    dtype = dtype or torch.get_default_dtype()
    is_complex = any(x.is_complex() if torch.is_tensor(x) else isinstance(x, complex) for x in (start, end))
    if is_complex or not (is_integral(dtype) or dtype in (torch.float32, torch.float64)):
        return NotImplemented
    if steps < 2:
        return as_tensor(start, dtype).repeat(steps)
    first, last = (as_tensor(x, dtype).to(torch.float64 if is_integral(dtype) else dtype) for x in (start, end))
    places = torch.arange(steps)
    from_first = places < steps // 2
    step, counts = (last - first) / (steps - 1), torch.where(from_first, places, places - (steps - 1))
    return _fused_multiply_add(step, counts, torch.where(from_first, first, last)).to(dtype)


@decomposition(*(getattr(aten.logspace, name) for name in _KINDS_OF_ENDS))
def _single_power(start: Any, end: Any, steps: int, base: float = 10, *, dtype: Any = None, **_: Any) -> Any:
    """PyTorch's decomposition cuts the start to an integer, which eager does only for more steps."""
    if steps != 1 or dtype is None or not is_integral(dtype):
        return NotImplemented
    return (base ** as_tensor(start, torch.float64)).to(dtype).view(1)
