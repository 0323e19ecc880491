"""A `torch.autograd.Function` as the ops of its `forward`, and its `backward` as the region of a custom gradient."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from bridge.capture.context import Interrupt, context
from bridge.capture.control_flow.closure_conversion import capture_region_op
from bridge.capture.modes.recording import stand_in
from bridge.errors import BridgeError
from bridge.graph.transforms import CUSTOM_GRADIENT

_ONCE = once_differentiable(lambda ctx: None).__code__


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _Context(FunctionCtx):
    """The `ctx` of one call. Which inputs want a gradient is not known yet, so all do."""

    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    saved_tensors: tuple[Any, ...] = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, args))

    def mark_dirty(self, *args: Tensor) -> None:
        raise BridgeError("it changes an input in place")


def _forward(cls: Any, ctx: _Context, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        if cls.setup_context is torch.autograd.Function.setup_context:
            return cls.forward(ctx, *args, **kwargs)
        returned = cls.forward(*args, **kwargs)
        (given := inspect.signature(cls.forward).bind(*args, **kwargs)).apply_defaults()
        cls.setup_context(ctx, given.args, returned)
        return returned


def _gradients(found: Any, args: Sequence[Any]) -> list[Tensor]:
    """What `backward` returned, as autograd fits it to the inputs."""
    found = found if isinstance(found, tuple) else (found,)
    if len(found) < len(args) or any(extra is not None for extra in found[len(args) :]):
        raise BridgeError(f"it returns {len(found)} gradients for {len(args)} inputs")
    pairs = [(x, gradient) for x, gradient in zip(args, found, strict=False) if _is_differentiable(x)]
    return [torch.zeros_like(x) if g is None else g.sum_to_size(x.shape).to(x.dtype, copy=True) for x, g in pairs]


def _with_backward(cls: Any, ctx: _Context, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    inputs = [stand_in(x) for x in args if _is_differentiable(x)]
    places = [
        k for k, y in enumerate(results) if _is_differentiable(y) and all(y is not x for x in ctx.non_differentiable)
    ]
    if not (inputs and places and torch.is_grad_enabled()):
        return list(results)
    backward, count = cls.backward if cls.vjp is torch.autograd.Function.vjp else cls.vjp, len(places)
    is_once = getattr(backward, "__code__", None) is _ONCE

    def region(*carries: Tensor) -> tuple[Tensor, ...]:
        # A saved result has the history that this very function gives it.
        own = {
            id(results[k]): y for k, y in zip(places, carries, strict=False) if all(results[k] is not x for x in args)
        }
        ctx.saved_tensors = tuple(None if x is None else own.get(id(x), x).clone() for x in ctx.to_save)
        given = dict(zip(places, carries[count:], strict=False))
        cotangents = [
            given.get(k, torch.zeros_like(y)).clone() if isinstance(y, Tensor) else None for k, y in enumerate(results)
        ]
        found = (backward.__wrapped__ if is_once else backward)(ctx, *cotangents)
        return *(x.clone() for x in carries[: 2 * count]), *_gradients(found, args)

    slots = [torch.zeros(results[k].shape, dtype=results[k].dtype) for k in places]
    carries = (*(results[k].clone() for k in places), *slots, *inputs)
    found = capture_region_op(CUSTOM_GRADIENT, (count, len(inputs), int(is_once)), [region], carries)
    tied = dict(zip(places, found, strict=False))
    return [tied.get(k, y) for k, y in enumerate(results)]


def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`cls.apply(*args)`. If it fails, the capture's notes name `cls`, so that the next can do without its backward."""
    context.notes.functions.append(cls)
    context.monitor.follow({"forward", "setup_context", "backward", "vjp"})
    try:
        returned = _forward(cls, ctx := _Context(args), args, kwargs)
        results = _with_backward(cls, ctx, args, returned if isinstance(returned, tuple) else [returned])
    except Exception as error:
        raise Interrupt(error) from None
    context.notes.functions.pop()
    return tuple(results) if isinstance(returned, tuple) else results[0]
