"""Matrix products. Narrow operands stay narrow, and the result has the type that PyTorch sums in."""

from __future__ import annotations

from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.ir.walk import producer
from bridge.lowering.rules.common import aten, spread, wide
from bridge.lowering.table import decomposition, rule

_REARRANGING = ("stablehlo.transpose", "stablehlo.reshape", "stablehlo.broadcast_in_dim")


def _before_widening(x: Tensor) -> Tensor:
    """`x` in the narrow dtype that it was converted from, if any."""
    op = producer(x.value)
    if op is None or op.name not in ("stablehlo.convert", *_REARRANGING):
        return x
    source = Tensor(op.operands[0])
    if op.name == "stablehlo.convert":
        is_exact = wide(source.dtype) is x.dtype or (source.dtype, x.dtype) == (torch.int8, torch.int32)
        return source if is_exact else x
    if (narrow := _before_widening(source)).dtype is x.dtype:
        return x
    kind = ir.RankedTensorType.get(x.type.shape, narrow.type.element_type)
    return hlo.create(op.name, kind, [narrow], **{name: op.attributes[name] for name in op.attributes})


def narrowest(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a product, before they were widened if both were in the same way."""
    narrow = _before_widening(a), _before_widening(b)
    return narrow if narrow[0].dtype is narrow[1].dtype else (a, hlo.convert(b, a.dtype))


@rule(aten.mm.default, aten.mv.default, aten.dot.default)
def _product(out: Spec, a: Tensor, b: Tensor) -> Tensor:
    return hlo.convert(hlo.dot(*narrowest(a, b), ([a.ndim - 1], [0]), dtype=wide(out.dtype)), out.dtype)


@rule(aten.bmm.default)
def _batched_product(out: Spec, a: Tensor, b: Tensor) -> Tensor:
    return hlo.convert(hlo.dot(*narrowest(a, b), ([2], [1]), ([0], [0]), wide(out.dtype)), out.dtype)


@rule(aten.linear.default)
def _linear(out: Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = hlo.dot(*narrowest(x, weight), ([x.ndim - 1], [weight.ndim - 1]), dtype=wide(out.dtype))
    return hlo.convert(product if bias is None else product + spread(bias, out, product.dtype), out.dtype)


@decomposition(aten._scaled_mm.default)
def _scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale: Any = None,
    dtype: Any = None,
    *_: Any,
) -> torch.Tensor:
    product = a.float() @ b.float() * (scale_a * scale_b)
    product = product if bias is None else product + bias
    dtype = dtype or a.dtype
    return (product / scale if scale is not None and dtype.itemsize == 1 else product).to(dtype)
