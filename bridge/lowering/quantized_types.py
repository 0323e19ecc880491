"""Quantization with constant parameters as `!quant.uniform` types. The `hybrid` stage prints them, and reads them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import before, source_line
from bridge.ir.dtypes import element_type, short_name, torch_dtype
from bridge.ir.passes import run_passes
from bridge.ir.patterns import convert_ops
from bridge.ir.walk import producer, replace, walk
from bridge.lowering.custom_ops import expand_custom_ops
from bridge.lowering.effects import COMPOSITE
from bridge.lowering.implementations import defaults, implementation_of
from bridge.lowering.quantization import DEQUANTIZE, FAKE, QUANTIZE, build
from bridge.ops.registry import definition_for

_STORAGE = {short_name(dtype): dtype for dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32)}
_TYPE = re.compile(r"!quant\.uniform<(\w+)(?:<(-?\d+):(-?\d+)>)?:f32(?::(\d+))?, \{?([^{}]*)\}?>")


class _Uniform(NamedTuple):
    """The parameters of a type. With no `axis` there is one scale and one zero point."""

    storage: torch.dtype
    low: int
    high: int
    axis: int | None
    scales: list[float]
    zeros: list[int]

    def tensor(self, like: ir.Type) -> ir.Type:
        pairs = ", ".join(f"{scale:.17e}:{zero}" for scale, zero in zip(self.scales, self.zeros, strict=True))
        rest = f", {pairs}" if self.axis is None else f":{self.axis}, {{{pairs}}}"
        element = ir.Type.parse(f"!quant.uniform<{short_name(self.storage)}<{self.low}:{self.high}>:f32{rest}>")
        return ir.RankedTensorType.get(like.shape, element)

    @staticmethod
    def of(kind: ir.Type) -> _Uniform | None:
        found = _TYPE.fullmatch(str(getattr(kind, "element_type", "")))
        if not found or found[1] not in _STORAGE:
            return None
        limits, pairs = torch.iinfo(_STORAGE[found[1]]), [part.partition(":") for part in found[5].split(",")]
        bounds = int(found[2] or limits.min), int(found[3] or limits.max)
        scales = [ir.FloatAttr(ir.Attribute.parse(f"{scale} : f64")).value for scale, _, _ in pairs]
        zeros = [int(zero or 0) for *_, zero in pairs]
        return _Uniform(_STORAGE[found[1]], *bounds, found[4] and int(found[4]), scales, zeros)  # type: ignore[arg-type]


def _kind(op: ir.Operation) -> str | None:
    name = op.attributes["name"].value if op.name == COMPOSITE else ""
    return next((kind for kind in (QUANTIZE, DEQUANTIZE, FAKE) if name.startswith(f"{kind}_per_")), None)


def _parameters(op: ir.Operation, kind: str) -> _Uniform | None:
    """None unless they are constants that a type can hold."""
    given: dict[str, Any] = {x.name: x.attr.value for x in op.attributes.get("composite_attributes", ())}
    if len(op.operands) != 3 or not given.keys() >= {"quant_min", "quant_max"}:  # It was kept whole, in its own form.
        return None
    x, scale, zero = map(hlo.Tensor, op.operands)
    low, high, result = given["quant_min"], given["quant_max"], hlo.Tensor(op.result)
    fitting = (d for d in _STORAGE.values() if torch.iinfo(d).min <= low and high <= torch.iinfo(d).max)
    real, storage = {QUANTIZE: (x, result.dtype), DEQUANTIZE: (result, x.dtype), FAKE: (x, next(fitting, None))}[kind]
    scales, zeros = hlo.constant_value(scale), hlo.constant_value(zero)
    if scales is None or zeros is None or real.dtype is not torch.float32 or storage not in _STORAGE.values():
        return None
    scales = scales.astype(np.float32) if kind == FAKE else scales
    is_valid = (scales > 1e-38) & (scales < 1e38) & (zeros >= low) & (zeros <= high) & (zeros.dtype.kind in "iu")
    is_stored = torch.iinfo(storage).min <= low < high <= torch.iinfo(storage).max  # type: ignore[arg-type]
    values = scales.ravel().tolist(), zeros.ravel().tolist()
    return _Uniform(storage, low, high, given.get("axis"), *values) if is_valid.all() and is_stored else None  # type: ignore[arg-type]


def _typed(op: ir.Operation) -> list[ir.Value] | None:
    if not (kind := _kind(op)) or not (uniform := _parameters(op, kind)):
        return None
    x, quantized = hlo.Tensor(op.operands[0]), uniform.tensor(op.result.type)
    source = producer(x.value)
    if kind != DEQUANTIZE:
        x = hlo.create("uniform_quantize", quantized, [x])
    elif source and source.name == "stablehlo.bitcast_convert" and source.operands[0].type == quantized:
        x = hlo.Tensor(source.operands[0])
    else:
        x = hlo.create("bitcast_convert", quantized, [x])
    return [hlo.create("bitcast_convert" if kind == QUANTIZE else "uniform_dequantize", op.result.type, [x]).value]


def _has_our_rule(op: ir.Operation) -> bool:
    definition = definition_for(op) if op.name.startswith((QUANTIZE, DEQUANTIZE)) else None
    return definition is not None and implementation_of(definition.op, native=True) in defaults.values()


def with_quantized_types(hybrid: ir.Operation) -> ir.Operation:
    """The module with its quantization as types, or else as composites. It is a copy if there is any."""
    if not any(_kind(op) or _has_our_rule(op) for op in walk(hybrid)):
        return hybrid
    module = hybrid.clone(ip=False).operation
    expand_custom_ops(module, native=False, only=_has_our_rule)
    convert_ops(module, {COMPOSITE: _typed})
    run_passes(module, ["cse", "symbol-dce"])
    return module


def _composite(kind: str, x: ir.Value, uniform: _Uniform, **more: Any) -> ir.Value:
    scales = torch.tensor(uniform.scales, dtype=torch.float64)
    scales = scales.float() if uniform.axis is not None and torch.equal(scales.float().double(), scales) else scales
    given = hlo.Tensor(x), hlo.constant(scales), hlo.constant(uniform.zeros), uniform.axis
    return build(kind, *given, quant_min=uniform.low, quant_max=uniform.high, dtype=uniform.storage, **more).value


def expand_quantized_types(module: ir.Operation) -> None:
    """Undo `with_quantized_types`, so that the text of a program rounds as the program did."""
    ops = walk(module)
    found = {x: uniform for op in ops for x in op.results if (uniform := _Uniform.of(x.type))}
    users = [(op, *op.operands, op.result) for op in ops if found and len(op.operands) == len(op.results) == 1]
    plans = [(op, found.get(x), found.get(y)) for op, x, y in users if x in found or y in found]
    names = {f"stablehlo.{name}" for name in ("uniform_quantize", "uniform_dequantize", "bitcast_convert")}
    for op in ops if found else ():
        if any(x in found for x in (*op.operands, *op.results)) and op.name not in names:
            cause = f"{op.name} computes in a quantized type"
            raise BridgeError(cause, fix="dequantize its operands first").at(source_line(op.location))
    for op, source, target in plans:
        with before(op):
            x = op.operands[0]
            if op.name != "stablehlo.bitcast_convert":
                x = _composite(DEQUANTIZE, x, source, out_dtype=torch.float32) if source else x
                x = _composite(QUANTIZE, x, target) if target else x
            dtype = target.storage if target else torch_dtype(op.result.type.element_type)
            if x.type.element_type != element_type(dtype):
                x = hlo.bitcast(hlo.Tensor(x), dtype).value
        replace(op, [x])
