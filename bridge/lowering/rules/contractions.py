"""Matrix products."""

from __future__ import annotations

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.rules.common import aten, spread, wide
from bridge.lowering.table import rule


def _widened(out: Spec, *operands: Tensor) -> list[Tensor]:
    return [hlo.convert(operand, wide(out.dtype)) for operand in operands]


@rule(aten.mm.default, aten.mv.default, aten.dot.default)
def _product(out: Spec, a: Tensor, b: Tensor) -> Tensor:
    a, b = _widened(out, a, b)
    return hlo.convert(hlo.dot(a, b, ([a.ndim - 1], [0])), out.dtype)


@rule(aten.bmm.default)
def _batched_product(out: Spec, a: Tensor, b: Tensor) -> Tensor:
    a, b = _widened(out, a, b)
    return hlo.convert(hlo.dot(a, b, ([2], [1]), ([0], [0])), out.dtype)


@rule(aten.linear.default)
def _linear(out: Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, weight = _widened(out, x, weight)
    product = hlo.dot(x, weight, ([x.ndim - 1], [weight.ndim - 1]))
    return hlo.convert(product if bias is None else product + spread(bias, out, product.dtype), out.dtype)
