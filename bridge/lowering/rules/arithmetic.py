"""Elementwise ops of two or more operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Operand, Spec, Tensor
from bridge.lowering.rules.common import aten, is_integral, promoted, spread, wide
from bridge.lowering.table import rule
from bridge.ops.effects import check


def _arithmetic(*targets: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Enter `compute(a, b, ...)`, which gets both operands in the result's shape and in the dtype to compute in."""

    def enter(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def lower(out: Spec, a: Operand, b: Operand, *args: Any, **kwargs: Any) -> Tensor:
            operands = spread(a, out, wide(out.dtype)), spread(b, out, wide(out.dtype))
            return hlo.convert(compute(*operands, *args, **kwargs), out.dtype)

        rule(*targets)(lower)
        return compute

    return enter


def _scaled(x: Tensor, alpha: Operand) -> Tensor:
    if not isinstance(alpha, Tensor) and alpha == 1:
        return x
    return hlo.combine("multiply", x, hlo.full(x.shape, alpha, x.dtype))


@_arithmetic(aten.add.Tensor, aten.add.Scalar)
def _add(a: Tensor, b: Tensor, alpha: Operand) -> Tensor:
    return hlo.combine("add", a, _scaled(b, alpha))


@_arithmetic(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(a: Tensor, b: Tensor, alpha: Operand) -> Tensor:
    return a - _scaled(b, alpha)


def _require_nonzero(divisor: Tensor) -> None:
    known = hlo.constant_value(divisor)
    if is_integral(divisor.dtype) and (known is None or not known.all()):
        check(hlo.compare("NE", divisor, 0), "ZeroDivisionError: integer division by zero")


def _needs_flooring(rest: Tensor, divisor: Tensor) -> Tensor:
    return hlo.compare("NE", rest, 0) & ((rest < 0) ^ (divisor < 0))


@_arithmetic(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: Tensor, b: Tensor) -> Tensor:
    _require_nonzero(b)
    return a % b


@_arithmetic(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    """Python's `%`, whose result has the divisor's sign."""
    rest = _fmod(a, b)
    return hlo.select(_needs_flooring(rest, b), rest + b, rest)


@_arithmetic(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Python's `//`."""
    rest = _fmod(a, b)
    lower = hlo.convert(_needs_flooring(rest, b), a.dtype)
    if is_integral(a.dtype):
        return a // b - lower
    return hlo.select(hlo.compare("EQ", b, 0), a / b, hlo.unary("round_nearest_even", (a - rest) / b - lower))


def truncate(x: Tensor) -> Tensor:
    return hlo.select(x < 0, hlo.unary("ceil", x), hlo.unary("floor", x))


@_arithmetic(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    _require_nonzero(b)
    return truncate(a / b) if rounding_mode and not is_integral(a.dtype) else a / b


@_arithmetic(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is torch.bool:
        return a | ~b
    return hlo.binary("power", a, b)


for _name, _targets in {
    "multiply": (aten.mul.Tensor, aten.mul.Scalar),
    "maximum": (aten.maximum.default,),
    "minimum": (aten.minimum.default,),
    "atan2": (aten.atan2.default,),
    "and": (aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, aten.logical_and.default),
    "or": (aten.bitwise_or.Tensor, aten.bitwise_or.Scalar, aten.logical_or.default),
    "xor": (aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar, aten.logical_xor.default),
    "shift_left": (aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar),
}.items():
    _arithmetic(*_targets)(functools.partial(hlo.combine, _name))


@_arithmetic(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar)
def _shift_right(a: Tensor, b: Tensor) -> Tensor:
    return hlo.binary("shift_right_arithmetic" if a.dtype.is_signed else "shift_right_logical", a, b)


def _compare(direction: str, out: Spec, a: Operand, b: Operand) -> Tensor:
    dtype = promoted(a, b)
    return hlo.compare(direction, spread(a, out, dtype), spread(b, out, dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_compare, _name.upper()))


@rule(aten.where.self)
def _where(out: Spec, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return hlo.select(spread(condition, out, torch.bool), spread(a, out), spread(b, out))


@rule(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Spec, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = spread(x, out)
    for name, bound in (("maximum", low), ("minimum", high)):
        x = x if bound is None else hlo.combine(name, x, spread(bound, out))
    return x


@rule(aten.complex.default)
def _complex(out: Spec, real: Tensor, imaginary: Tensor) -> Tensor:
    return hlo.make_complex(real, imaginary)
