"""Arithmetic on a loop's counter as Python does it: in double precision, with `2 ** -i` a fraction.

The counter is a 0-d int64 tensor, so PyTorch computes `0.3 * 2**i` in float32. Such a result keeps PyTorch's dtype, and
carries its exact value beside it, for whatever can make use of that: a float64 operand, a conversion or a gate.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_EXACT = "_exact_value"
"""On a tensor that stands for a Python number: its value in double precision, or None if the tensor is exact."""
_GROWING = re.compile("r?(add|sub|mul)|neg|abs")
_ARITHMETIC = re.compile(
    "r?(add|sub|mul|div|truediv|floordiv|mod|pow)|true_divide|floor_divide|remainder|neg|abs|reciprocal"
    "|sin|cos|tan|exp|exp2|log|log2|sqrt|floor|ceil|round|eq|ne|lt|le|gt|ge"
)
_CONVERSIONS = {"to", "type", "type_as", "as_tensor", "double", "cdouble", "long", "int", "item", "float"}
_NUMBERS = (bool, int, float, complex)


def as_counter(tensor: torch.Tensor, exact: torch.Tensor | None = None) -> torch.Tensor:
    """Mark a 0-d tensor as standing for a Python number, whose value is `exact` if the tensor rounds it."""
    setattr(tensor, _EXACT, exact)
    return tensor


def is_counter(tensor: torch.Tensor) -> bool:
    """Whether a tensor stands for a Python number."""
    return hasattr(tensor, _EXACT)


def exact_value(tensor: torch.Tensor) -> torch.Tensor:
    """Return in double precision a value that was computed from a loop's counter and numbers; any other as it is."""
    exact = getattr(tensor, _EXACT, None)
    return tensor if exact is None else exact


def _is_inexact(value: Any) -> bool:
    return getattr(value, _EXACT, None) is not None


def _is_fractional(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _in_double(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return exact if _is_fractional(exact := exact_value(value)) else exact.double()


def _among_numbers(func: Callable[..., Any], name: str, args: Sequence[Any]) -> torch.Tensor:
    result, exact = func(*args), None
    has_fraction = any(_is_inexact(x) or isinstance(x, float) for x in args)
    if result.dtype is torch.bool:
        return func(*map(_in_double, args)) if has_fraction else result
    # A power of integers may be a fraction, or too large for 64 bits.
    if _is_fractional(result) or "pow" in name or (has_fraction and _GROWING.fullmatch(name)):
        exact = func(*map(_in_double, args))
        result = exact.to(result.dtype, copy=True) if _is_fractional(result) else result
    setattr(result, _EXACT, exact)
    return result


def _beside(value: Any, other: torch.Tensor) -> Any:
    """An operand as it is to meet the floating-point tensor `other`."""
    if not _is_inexact(value) or (_is_fractional(value) and other.dtype.to_real() is not torch.float64):
        return value
    exact = exact_value(value)
    return exact if exact.is_complex() else exact.to(other.dtype.to_real())


def _converted(func: Callable[..., Any], number: torch.Tensor, rest: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = func(number, *rest, **kwargs)
    if not isinstance(result, torch.Tensor):
        return func(exact_value(number)) if _is_fractional(number) and not isinstance(result, str) else result
    if result is number or not (_is_fractional(number) or _is_fractional(result)):
        return result
    return exact_value(number).to(result.dtype, copy=True)


class CounterArithmetic(TorchFunctionMode):
    """Keeps and uses the exact values of the tensors that stand for Python numbers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not any(hasattr(x, _EXACT) for x in args):
            return func(*args, **kwargs)
        spelling = getattr(func, "__name__", "")
        name = spelling.strip("_")
        is_in_place = (
            spelling == f"{name}_" or name == "setitem" or (name[:1] == "i" and _ARITHMETIC.fullmatch(name[1:]))
        )
        if is_in_place and hasattr(args[0], _EXACT):
            return self._in_place(func, name.removeprefix("i"), args, kwargs)
        if name in _CONVERSIONS and _is_inexact(args[0]):
            return _converted(func, args[0], args[1:], kwargs)
        is_arithmetic = _ARITHMETIC.fullmatch(name.removeprefix("i"))
        if is_arithmetic and not kwargs and all(hasattr(x, _EXACT) or type(x) in _NUMBERS for x in args):
            return _among_numbers(func, name, args)
        others = (x for x in args if isinstance(x, torch.Tensor) and not hasattr(x, _EXACT) and _is_fractional(x))
        if (is_arithmetic or name == "where") and (other := next(others, None)) is not None:
            args = [_beside(x, other) for x in args]
        elif name == "setitem" and _is_fractional(args[0]):
            args = [*args[:2], _beside(args[2], args[0])]
        return func(*args, **kwargs)

    def _in_place(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        new = None
        if _ARITHMETIC.fullmatch(name) and hasattr(torch.Tensor, name):
            new = self.__torch_function__(getattr(torch.Tensor, name), (), args, kwargs)
        result = func(*args, **kwargs)
        if hasattr(new, _EXACT):
            setattr(args[0], _EXACT, getattr(new, _EXACT))
        else:
            delattr(args[0], _EXACT)
        return result
