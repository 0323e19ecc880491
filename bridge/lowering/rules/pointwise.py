"""Elementwise ops of one operand."""

from __future__ import annotations

import functools
from typing import Any

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.rules.arithmetic import truncate
from bridge.lowering.rules.common import aten, is_integral, prims, spread, wide
from bridge.lowering.table import rule

_FUNCTIONS = {
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log": "log",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "tan": "tan",
    "tanh": "tanh",
    "sqrt": "sqrt",
    "rsqrt": "rsqrt",
    "sigmoid": "logistic",
    **{name: f"chlo.{name}" for name in ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: f"chlo.{name}" for name in ("erf", "erfc")},
}


def _function(name: str, out: Spec, x: Tensor) -> Tensor:
    x, compute = hlo.convert(x, wide(out.dtype)), functools.partial(hlo.unary, name)
    return hlo.convert(hlo.elementwise(compute, [x]) if name.startswith("chlo.") else compute(x), out.dtype)


for _name, _lowered in _FUNCTIONS.items():
    rule(getattr(aten, _name).default)(functools.partial(_function, _lowered))


def _round(name: str, out: Spec, x: Tensor) -> Tensor:
    if is_integral(x.dtype):
        return x
    return truncate(x) if name == "trunc" else hlo.unary(name, x)


for _name, _lowered in {"floor": "floor", "ceil": "ceil", "round": "round_nearest_even", "trunc": "trunc"}.items():
    rule(getattr(aten, _name).default)(functools.partial(_round, _lowered))


@rule(aten.abs.default)
def _abs(out: Spec, x: Tensor) -> Tensor:
    return hlo.unary("abs", x) if x.dtype.is_signed else x


@rule(aten.neg.default)
def _negate(out: Spec, x: Tensor) -> Tensor:
    return -x


@rule(aten.reciprocal.default)
def _reciprocal(out: Spec, x: Tensor) -> Tensor:
    return 1 / hlo.convert(x, out.dtype)


@rule(aten.relu.default)
def _relu(out: Spec, x: Tensor) -> Tensor:
    return hlo.binary("maximum", x, 0)


@rule(aten.isnan.default)
def _is_nan(out: Spec, x: Tensor) -> Tensor:
    return hlo.compare("NE", x, x)


@rule(aten.bitwise_not.default, aten.logical_not.default)
def _not(out: Spec, x: Tensor) -> Tensor:
    return ~hlo.convert(x, out.dtype)


@rule(aten._conj.default, aten._conj_physical.default, prims.conj.default)
def _conjugate(out: Spec, x: hlo.Operand) -> Tensor:
    return hlo.conjugate(spread(x, out))  # Gradient formulas pass Python's complex numbers on as they are.


@rule(aten._to_copy.default, prims.convert_element_type.default)
def _convert(out: Spec, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return hlo.convert(x, out.dtype)
