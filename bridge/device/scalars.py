"""Numbers that change at each step, as an optimizer's do, passed as tensors: otherwise each value would compile."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch

from bridge.adapters.torch import OpOverload, schema
from bridge.adapters.torch_device import takes_numbers_as_tensors

_FORMULAS: dict[str, Callable[..., torch.Tensor]] = {
    "add": lambda x, y, alpha: x + y * alpha,
    "sub": lambda x, y, alpha: x - y * alpha,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "lerp": lambda x, y, weight: torch.lerp(x, y, weight),
}
_OVERLOADS = ("default", "Tensor", "Scalar")


def _in_place(formula: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, *rest: x.copy_(formula(x, *rest))


_FUNCTIONS = {
    getattr(packet, overload): _in_place(formula) if suffix else formula
    for name, formula in _FORMULAS.items()
    for suffix in ("", "_")
    for packet in [getattr(torch.ops.aten, name + suffix)]
    for overload in _OVERLOADS
    if overload in packet.overloads()
}


def callable_from_python(op: OpOverload, arguments: dict[str, Any]) -> dict[str, Any]:
    """C++ may pass a number for a tensor. It arrives here as a number, which most ops then refuse."""
    names = [a.name for a in schema(op).arguments if isinstance(arguments[a.name], Number) and str(a.type) == "Tensor"]
    if not names or takes_numbers_as_tensors(op):
        return arguments
    first = next(x for x in arguments.values() if isinstance(x, torch.Tensor))
    numbers = {name: arguments[name] for name in names}
    return arguments | {k: torch.tensor(x, dtype=torch.result_type(first, x), device="cpu") for k, x in numbers.items()}


def with_numbers_as_tensors(op: OpOverload, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any, Any]:
    """The same call, with no float among its arguments where that cannot change a dtype or a shape."""
    if op not in _FUNCTIONS or not any(type(x) is float for x in (*args, *kwargs.values())):
        return op, args, kwargs
    values = [*args, *(kwargs.get(a.name, a.default_value) for a in schema(op).arguments[len(args) :])]
    first, tensors = values[0], [x for x in values if isinstance(x, torch.Tensor)]
    is_plain = isinstance(first, torch.Tensor) and first.dtype in (torch.float32, torch.float64)
    if not is_plain or any(type(x) is complex for x in values):
        return op, args, kwargs
    if any(x.dtype is not first.dtype or x.shape not in ((), first.shape) for x in tensors):
        return op, args, kwargs
    lifted = [torch.tensor(x, dtype=first.dtype, device="cpu") if type(x) is float else x for x in values]
    return _FUNCTIONS[op], lifted, {}
