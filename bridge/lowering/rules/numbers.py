"""Python numbers that are known only at run time: `.item()`, sizes, arithmetic on them, and asserts."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Operand, Size, Spec, Tensor
from bridge.lowering.rules import arithmetic, pointwise  # noqa: F401  Their rules serve for numbers too.
from bridge.lowering.rules.common import aten, axis
from bridge.lowering.table import rule, rules
from bridge.ops.effects import check


def _as_number(number: Operand) -> Tensor:
    return number if isinstance(number, Tensor) else hlo.Scalar(hlo.constant(number).value)


def _like_tensors(op: Any, kwargs: dict[str, Any], out: Spec, *numbers: Operand) -> Tensor:
    return hlo.convert(rules[op](out, *map(_as_number, numbers), **kwargs), out.dtype)


for _function, _op in {
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    operator.abs: aten.abs.default,
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    operator.xor: aten.bitwise_xor.Tensor,
    operator.lshift: aten.bitwise_left_shift.Tensor,
    operator.rshift: aten.bitwise_right_shift.Tensor,
    **{getattr(operator, name): getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    math.floor: aten.floor.default,
    math.ceil: aten.ceil.default,
    math.trunc: aten.trunc.default,
    torch.sym_int: aten.trunc.default,
    torch.sym_float: aten._to_copy.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_not: aten.logical_not.default,
    torch.sym_ite: aten.where.self,
}.items():
    rule(_function)(functools.partial(_like_tensors, _op, {}))
rule(operator.add)(functools.partial(_like_tensors, aten.add.Tensor, {"alpha": 1}))
rule(operator.sub)(functools.partial(_like_tensors, aten.sub.Tensor, {"alpha": 1}))
rule(operator.getitem)(lambda out, parts, position: parts[position])


@rule(torch.sym_sum)
def _sum(out: Spec, numbers: list[Size]) -> Size:
    return sum(numbers)


@rule(aten.item.default, aten._local_scalar_dense.default)
def _item(out: Spec, x: Tensor) -> Tensor:
    return hlo.convert(hlo.reshape(x, ()), out.dtype)


@rule(aten.sym_size.int)
def _size(out: Spec, x: Tensor, dim: int) -> Size:
    return x.shape[axis(dim, x.ndim)]


@rule(aten.sym_numel.default)
def _numel(out: Spec, x: Tensor) -> Size:
    return hlo.numel(x.shape)


@rule(aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default)
def _assert(out: None, holds: Operand, message: str = "an assert failed") -> None:
    if holds is not True:
        check(hlo.as_tensor(holds, torch.bool), message.replace("{}", "{ }"))


@rule(aten._assert_tensor_metadata.default, aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
def _settled_by_capture(out: None, *_: Any, **__: Any) -> None:
    return None
