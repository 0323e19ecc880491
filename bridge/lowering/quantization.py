"""Quantization as named composites, with the scale and the zero point as operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge import hlo
from bridge.adapters.torch import OpOverload
from bridge.graph import quantization
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.passes.manager import observing_graphs
from bridge.graph.tracing import trace
from bridge.hlo import Spec, Tensor
from bridge.lowering.implementations import Implementation, Route, defaults
from bridge.lowering.importer import import_graph
from bridge.lowering.routines import build_composite
from bridge.lowering.rules.common import aten
from bridge.lowering.table import decomposition, rule, rules
from bridge.ops.definition import bind
from bridge.ops.verifier import fake_arguments

QUANTIZE, DEQUANTIZE, FAKE = "quantized_decomposed.quantize", "quantized_decomposed.dequantize", "aten.fake_quantize"
"""How the composites' names start."""
_MEANINGS: dict[str, Callable[..., torch.Tensor]] = {
    QUANTIZE: quantization.quantize,
    DEQUANTIZE: quantization.dequantize,
    FAKE: quantization.fake_quantize,
}


def _imported(function: Callable[..., torch.Tensor], *operands: Tensor) -> list[Tensor]:
    """Build a function in torch ops of a tensor, a scale and a zero point."""
    _, fakes = fake_arguments(dict(zip(("x", "scale", "zero"), operands, strict=True)))
    with observing_graphs(None):
        return import_graph(decompose(functionalize(trace(function, (), fakes).graph)[0], rules), operands)


def build(kind: str, x: Tensor, scale: Any, zero: Any, axis: int | None, **constants: Any) -> Tensor:
    """Build one of the three kinds of composite, for a whole tensor or for each channel along `axis`."""
    constants |= {} if axis is None else {"axis": axis % x.ndim}
    name = f"{kind}_per_{'tensor' if axis is None else 'channel'}{'_affine' if kind == FAKE else ''}"
    operands = [Tensor(y.value) if isinstance(y, Tensor) else hlo.constant(y) for y in (x, scale, zero)]
    body = functools.partial(_imported, functools.partial(_MEANINGS[kind], **constants))
    return build_composite(name, constants, operands, body)[0]


def _quantize(out: Spec, x: Tensor, scale: Any, zero: Any, *rest: Any, out_dtype: Any = None) -> Tensor:
    *axis, low, high, dtype = rest
    kind, own = (QUANTIZE, {}) if out_dtype is None else (DEQUANTIZE, {"out_dtype": out_dtype})
    zero = hlo.full(scale.shape, 0, torch.int32) if zero is None else zero
    return build(kind, x, scale, zero, axis[0] if axis else None, quant_min=low, quant_max=high, dtype=dtype, **own)


def _dequantize(out: Spec, *args: Any, **_: Any) -> Tensor:
    return _quantize(out, *args, out_dtype=out.dtype)


for _kind, _builder in ((QUANTIZE, _quantize), (DEQUANTIZE, _dequantize)):
    for _overload in ("tensor.default", "tensor.tensor", "channel.default"):
        defaults[f"{_kind}_per_{_overload}"] = Implementation(Route.BUILDER, _builder)


def _fake_arguments(op: OpOverload, *args: Any) -> list[Any]:
    """The scale, the zero point, the switch, the axis and the limits; None for those that the op lacks."""
    names = ("scale", "zero_point", "fake_quant_enabled", "axis", "quant_min", "quant_max")
    return list(map(bind(op, args, {}).get, names))


def _fake_rule(op: OpOverload, out: Any, x: Tensor, *args: Any) -> list[Tensor]:
    scale, zero, switch, axis, low, high = _fake_arguments(op, x, *args)
    scale, zero = (
        hlo.as_tensor(y, y.dtype if isinstance(y, Tensor) else dtype)
        for y, dtype in ((scale, torch.float32), (zero, torch.int32))
    )
    result = build(FAKE, x, scale, zero, axis, quant_min=low, quant_max=high)
    (mask,) = _imported(functools.partial(quantization.is_in_range, low=low, high=high, axis=axis), x, scale, zero)
    known = np.ones(()) if switch is None else hlo.constant_value(switch)
    if known is not None and known.all():
        return [result, mask]
    is_off = hlo.broadcast_to(hlo.compare("EQ", hlo.reshape(switch, ()), 0), x.shape)
    return [hlo.select(is_off, x, result), is_off | mask]


def _fake_decomposition(op: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    scale, zero, switch, axis, low, high = _fake_arguments(op, x, *args)
    if not isinstance(scale, torch.Tensor):
        scale, zero = torch.scalar_tensor(scale, dtype=torch.float32), torch.scalar_tensor(zero, dtype=torch.int32)
    result = quantization.fake_quantize(x, scale, zero, quant_min=low, quant_max=high, axis=axis)
    mask = quantization.is_in_range(x, scale, zero, low, high, axis)
    return (
        (result, mask) if switch is None else (torch.where(is_off := switch.reshape(()) == 0, x, result), is_off | mask)
    )


for _op in (
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
):
    rule(_op)(functools.partial(_fake_rule, _op))
    decomposition(_op)(functools.partial(_fake_decomposition, _op))
