"""Overrides for the torch functions that torch.export fails on or gets wrong, in calls that it captures correctly."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from bridge.adapters.torch import all_true, assert_true, is_custom, is_transforming, python_assert
from bridge.adapters.torch_autograd import set_grad_enabled
from bridge.adapters.torch_modes import DIFFERENTIATING_MARKS, VMAP_MARKS
from bridge.capture.context import MarksNeeded, context
from bridge.capture.modes.backward import backward, tensor_backward
from bridge.capture.modes.derivatives import autograd_grad
from bridge.capture.modes.grad_mode import GradModeTracker
from bridge.capture.observers import fused_observer
from bridge.errors import BridgeError
from bridge.ops.effects import require
from bridge.ops.registry import declaration_of

_OWNERS = WeakTensorKeyDictionary()
"""The tensor that each `.data` was taken from."""


def _check(holds: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    require(holds.all().bool(), message, error)


def _assert(condition: Any, message: Any) -> None:
    if isinstance(condition, Tensor):
        _check(condition.reshape(()), str(message), AssertionError)
    else:
        assert_true(condition if isinstance(condition, torch.SymBool) else bool(condition), lambda: str(message))


def _all_true(valid: Tensor) -> Any:
    """`torch.distributions` validates with this, and raises if it is false. That becomes a check at run time."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.distributions.distribution":
            name, parameter = type(frame.f_locals["self"]).__name__, frame.f_locals.get("param")
            problem = f"the parameter {parameter} breaks its constraint" if parameter else "a value is out of support"
            _check(valid, f"{name}: {problem}", ValueError)
            return True
    return all_true(valid)


def _equal(input: Tensor, other: Tensor) -> Any:
    return bool(input.shape == other.shape) and (input == other).all().item()


def _covariance(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    if input.ndim > 2 or input.dtype is torch.bool or (fweights is not None and fweights.is_floating_point()):
        raise BridgeError("cov takes a matrix of numbers, and integer fweights", fix="check its arguments")
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    weights = torch.ones(rows.shape[1], dtype=torch.int64)
    for given in (given for given in (fweights, aweights) if given is not None):
        if given.numel() != rows.shape[1]:
            raise BridgeError("cov needs one weight for each observation", fix="check fweights and aweights")
        weights = weights * given
        _check((given >= 0) & (weights.sum() != 0), "cov: weights cannot be negative, or sum to zero")
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).mH / freedom.clamp(min=0)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    covariance = _covariance(input)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    ratios = covariance / deviations.unsqueeze(1) / deviations
    if ratios.is_complex():
        return torch.complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1))
    return ratios.clamp(-1, 1)


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 0:
        raise BridgeError("combinations takes a vector, and an r of at least 0", fix="check its arguments")
    if r == 0:
        return input.new_empty(0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = list(choose(range(len(input)), r))
    return input[torch.tensor(chosen, dtype=torch.int64).view(len(chosen), r)]


def _get_data(x: Tensor) -> Tensor:
    alias = x.detach()
    _OWNERS[alias] = weakref.ref(x)
    return alias


def _set_data(x: Tensor, new: Tensor) -> None:
    """Refuse `x.data = new`, which torch.export would drop. The assignment that ends `x.data *= 2` is harmless."""
    is_own = new is x or (new in _OWNERS and _OWNERS[new]() is x)
    if not is_own or (new.shape, new.stride()) != (x.shape, x.stride()):
        cause = "assigning to .data gives a tensor other memory, which a program cannot do"
        raise BridgeError(cause, fix="write x.data.copy_(new)")


def need_marks(*_: Any, **__: Any) -> NoReturn:
    """Stop the capture, so that the next records marks. If this one does, it is inside Dynamo, and raises."""
    if context.notes.marks_transforms:
        cause = "a derivative or a hook cannot be captured here"
        raise BridgeError(cause, fix="use torch.func, and `if` or bridge.cond in place of torch.cond and its kin")
    raise MarksNeeded


def _autograd_grad(*args: Any, **kwargs: Any) -> Any:
    return (autograd_grad if context.notes.marks_transforms else need_marks)(*args, **kwargs)


def _dropout(function: Callable[..., Tensor], input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Tensor:
    """Where it drops nothing, eager returns the input itself, but the fake kernel returns a copy."""
    result = function(input, p, *args, **kwargs)
    is_training = args[0] if args else kwargs.get("training", kwargs.get("train", True))
    return result if is_training and p != 0 else input


def _on_a_copy(function: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For an op that always makes a new tensor in eager, but whose fake kernel may return the input."""
    return function(input.clone(), *args, **kwargs)


def _spellings(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    return [getattr(torch, name), packet, packet.default]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "equal": _equal,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all().item(),
    # PyTorch would bound the result by the size of the input alone.
    "masked_select": lambda input, mask: torch.masked_select(*torch.broadcast_tensors(input, mask)),
    "cov": _covariance,
    "corrcoef": _correlation,
}
_OVERRIDES: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): override for name, override in _FUNCTIONS.items() for owner in (torch, Tensor)},
    torch.autograd.backward: backward,
    Tensor.backward: tensor_backward,
    **dict.fromkeys((*DIFFERENTIATING_MARKS, Tensor.register_hook), need_marks),
    torch.autograd.grad: _autograd_grad,
    **{f: functools.partial(_dropout, f) for f in (torch.nn.functional.dropout, *_spellings("dropout"))},
    **{f: functools.partial(_on_a_copy, f) for f in (*_spellings("native_dropout"), *_spellings("channel_shuffle"))},
    python_assert: _assert,
    all_true: _all_true,
    **dict.fromkeys(_spellings("fused_moving_avg_obs_fake_quant"), fused_observer),
    torch.combinations: _combinations,
    Tensor.data.__get__: _get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}


class Overrides(TorchFunctionMode):
    """Runs each function's override in its place, and keeps the recorded grad mode right."""

    def __init__(self, grad_mode: GradModeTracker) -> None:
        super().__init__()
        self._grad_mode = grad_mode

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if func is set_grad_enabled:
                return self._grad_mode.switch(*args)
            self._grad_mode.before_op()
            context.notes.has_vmap |= func is VMAP_MARKS[0]
            if context.notes.has_vmap and is_custom(func) and is_transforming() and declaration_of(func).operands:
                need_marks()  # PyTorch would stack the opaque values.
            func = _OVERRIDES.get(func, func)
        return func(*args, **(kwargs or {}))
