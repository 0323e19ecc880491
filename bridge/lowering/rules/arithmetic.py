"""Elementwise ops of two or more operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge import hlo
from bridge.errors import BridgeError
from bridge.hlo import Operand, Spec, Tensor
from bridge.ir.walk import producer
from bridge.lowering.rules.common import aten, is_integral, is_nan, promoted, spread, wide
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


def divide(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, correctly rounded.

    XLA multiplies by the reciprocal of a divisor that is constant or broadcast, which makes 49 / 49 less than 1.
    Choosing `a` itself where it is NaN changes no result, and hides what the divisor is.
    """
    known = None if b.dtype.is_complex else hlo.constant_value(b)
    is_power_of_two = known is not None and (abs(np.frexp(known.astype(np.float64))[0]) == 0.5).all()
    is_argument = producer(b.value) is None and b.type == a.type
    if not a.dtype.is_floating_point or is_power_of_two or is_argument:
        return a / b
    return a / hlo.select(is_nan(a), a, b)


def _require_nonzero(divisor: Tensor) -> None:
    known = hlo.constant_value(divisor)
    if is_integral(divisor.dtype) and (known is None or not known.all()):
        check(hlo.compare("NE", divisor, 0), "ZeroDivisionError: integer division by zero")


def _needs_flooring(rest: Tensor, divisor: Tensor) -> Tensor:
    # Sizes are computed with this too, and StableHLO's shape refinement folds no xor.
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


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
    return hlo.select(hlo.compare("EQ", b, 0), a / b, hlo.unary("round_nearest_even", divide(a - rest, b) - lower))


def truncate(x: Tensor) -> Tensor:
    return hlo.select(x < 0, hlo.unary("ceil", x), hlo.unary("floor", x))


@_arithmetic(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    _require_nonzero(b)
    return truncate(divide(a, b)) if rounding_mode and not is_integral(a.dtype) else divide(a, b)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since XLA reads only six bits of an exponent. Of negative powers, only those of ±1 are not 0."""

    def step(_: Tensor, result: Tensor, square: Tensor, bits: Tensor) -> list[Tensor]:
        return [hlo.select(hlo.convert(bits & 1, torch.bool), result * square, result), square * square, bits >> 1]

    result = hlo.for_loop(8 * base.dtype.itemsize, step, [hlo.full(base.shape, 1, base.dtype), base, exponent])[0]
    if not base.dtype.is_signed:
        return result
    return hlo.select((exponent >= 0) | hlo.compare("EQ", hlo.unary("abs", base), 1), result, 0)


@_arithmetic(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _power(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is torch.bool:
        return a | ~b
    return _integer_power(a, b) if is_integral(a.dtype) else hlo.binary("power", a, b)


_SIMPLE_POWERS: dict[Any, Callable[[Tensor], Tensor]] = {
    0: lambda x: hlo.full(x.shape, 1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: hlo.unary("sqrt", x),
    -0.5: lambda x: hlo.unary("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""The exponents that eager computes without `pow`, which shows at infinities and in the last bit."""


@rule(aten.pow.Tensor_Scalar)
def _power_of_number(out: Spec, x: Tensor, exponent: Operand) -> Tensor:
    x = spread(x, out, wide(out.dtype))
    if isinstance(exponent, int) and exponent < 0 and is_integral(out.dtype):
        raise BridgeError("integers to negative integer powers are not allowed", fix="convert the base to a float")
    simple = None if isinstance(exponent, Tensor) else _SIMPLE_POWERS.get(exponent)
    return hlo.convert(simple(x) if simple else _power(x, spread(exponent, out, x.dtype)), out.dtype)


@rule(aten.nextafter.default)
def _next_after(out: Spec, a: Tensor, b: Tensor) -> Tensor:
    return hlo.elementwise(functools.partial(hlo.binary, "chlo.next_after"), [spread(a, out), spread(b, out)])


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
    return hlo.make_complex(*(spread(part, out, out.dtype.to_real()) for part in (real, imaginary)))
