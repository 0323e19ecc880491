"""Passing a `Number` to a torch function, so that it promotes as the Python number would."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import pytree
from bridge.adapters.torch_tracer import without_function_modes
from bridge.capture.modes.counters import as_counter, is_counter
from bridge.capture.modes.numbers import Number, as_tensor, kind_of

_PROMOTING = re.compile(
    "[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor)|true_divide|multiply|remainder|eq|ne|lt|le|gt|ge"
    "|lerp|where|clamp(_min|_max)?|clip"
)
"""The functions that take a 0-d tensor wherever they take a number."""
_FILLING = ("fill", "masked_fill", "setitem")
_FOR_EACH = ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp")
_FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64, torch.bool)
"""A kernel takes a number in these dtypes as it is. For narrower ones it keeps more bits."""


def _numbers_in(value: Any) -> list[Number]:
    if isinstance(value, Number):
        return [value]
    if isinstance(value, slice):
        return _numbers_in((value.start, value.stop, value.step))
    return [x for part in value for x in _numbers_in(part)] if isinstance(value, tuple | list) else []


def _symbolic(value: Any) -> Any:
    if not _numbers_in(value):
        return value
    if isinstance(value, Number):
        return value.need_value() if value.floats else value.symbolic()
    if isinstance(value, slice):
        return slice(*_symbolic((value.start, value.stop, value.step)))
    return (list if isinstance(value, list) else tuple)(map(_symbolic, value))


def _common_dtype(values: Sequence[Any]) -> torch.dtype:
    """The dtype in which these tensors and numbers meet."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    fractions = [x.dtype for x in tensors if x.is_floating_point() or x.is_complex()]
    ranked = [x.dtype for x in tensors if x.ndim and (x.dtype in fractions or not fractions)] or fractions
    kinds = set(map(kind_of, values))
    if float in kinds and not fractions:
        return torch.get_default_dtype()
    dtype = functools.reduce(torch.promote_types, ranked or [x.dtype for x in tensors], torch.bool)
    return torch.int64 if dtype is torch.bool and int in kinds else dtype


def _stacked(data: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(data, tuple | list):
        return torch.stack([_stacked(part, dtype) for part in data])
    return data.to(dtype) if isinstance(data, Tensor) else as_tensor(data, dtype).clone()


def _created(name: str, args: Sequence[Any], options: dict[str, Any]) -> Tensor | None:
    """The result of a function that makes a tensor of numbers."""
    if name not in ("tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "full_like", "new_full"):
        return None
    *before, data = (*args, options.pop("fill_value")) if "fill_value" in options else args
    if options.keys() - {"dtype", "device"} or _numbers_in(before):
        return None
    like = next((x for x in before if isinstance(x, Tensor)), None)
    inferred = torch.get_default_dtype() if name == "scalar_tensor" else _common_dtype(pytree.tree_leaves(data))
    made = _stacked(data, options.get("dtype") or (inferred if like is None else like.dtype))
    return made.expand(before[0].shape if name == "full_like" else before[-1]).clone() if "full" in name else made


def _operand(value: Any, dtype: torch.dtype, beside_counter: bool) -> Any:
    if not isinstance(value, Number):
        return value
    tensor = as_tensor(value, dtype)
    return as_counter(tensor.clone(), value.tensor if value.kind is float else None) if beside_counter else tensor


def _index(item: Any) -> Any:
    if isinstance(item, list) and _numbers_in(item):
        return _stacked(item, _common_dtype(item))
    return item.exact() if isinstance(item, Number) else item


def _for_each(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """One of the functions on lists of tensors that optimizers call, as a loop."""
    results = []
    for k in range(len(args[0])):
        given = [x[k] if isinstance(x, tuple | list) else x for x in args]
        scale = {"value": given.pop()} if name.startswith("addc") and len(given) == 4 else {}
        results.append(call_with_numbers(getattr(Tensor, name), given, {**kwargs, **scale}))
    return None if name.endswith("_") else tuple(results)


def call_with_numbers(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a torch function whose arguments may hold `Number`s."""
    if not _numbers_in((args, tuple(kwargs.values()))):
        return func(*args, **kwargs)
    name = getattr(func, "__name__", "").strip("_")
    if name.removeprefix("foreach_") in _FOR_EACH and name not in _FOR_EACH and isinstance(args[0], tuple | list):
        return _for_each(func.__name__.removeprefix("_foreach_"), args, kwargs)
    if (made := _created(name, args, dict(kwargs))) is not None:
        return made
    if isinstance(kwargs.get("alpha"), Number) and name in ("add", "sub") and len(args) == 2:
        scaled = call_with_numbers(torch.mul, (args[1], kwargs["alpha"]), {})
        return func(args[0], scaled, **{key: value for key, value in kwargs.items() if key != "alpha"})
    if isinstance(kwargs.get("value"), Number) and name in ("addcmul", "addcdiv") and len(args) == 3:
        scaled = call_with_numbers(torch.mul, (args[1], kwargs["value"]), {})
        step = scaled * args[2] if name == "addcmul" else scaled / args[2]
        return args[0].add_(step) if func.__name__.endswith("_") else args[0] + step
    given = [*args, *kwargs.values()]
    if name in ("getitem", "setitem"):
        given[1] = tuple(map(_index, args[1])) if type(args[1]) is tuple else _index(args[1])
    if name in _FILLING or (_PROMOTING.fullmatch(name) and not kwargs.keys() - {"min", "max", "other", "weight"}):
        with without_function_modes():
            dtype = args[0].dtype if name in _FILLING else _common_dtype(given[name == "where" :])
        if dtype in _FULL_PRECISION:
            beside_counter = any(isinstance(x, Tensor) and is_counter(x) for x in given)
            if name.startswith(("clamp", "clip")):  # Both bounds are tensors, or neither is.
                given = [as_tensor(x, dtype) if kind_of(x) else x for x in given]
            given = [_operand(x, dtype, beside_counter) for x in given]
    given = list(map(_symbolic, given))
    return func(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
