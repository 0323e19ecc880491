"""PyTorch's `FakeQuantize` and its observers of a range. Their own code decides in Python, and sizes its buffers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.ao import quantization as ao

from bridge.capture.context import Prepare, context
from bridge.graph.quantization import observe_and_fake_quantize, ranges_of
from bridge.support.patching import replacing_attribute

_OBSERVERS = (
    ao.MinMaxObserver,
    ao.MovingAverageMinMaxObserver,
    ao.PerChannelMinMaxObserver,
    ao.MovingAveragePerChannelMinMaxObserver,
)
_STATE = {"activation_post_process", "observer_enabled", "fake_quant_enabled", "scale", "zero_point", "ch_axis", "eps"}
_STATE |= {"min_val", "max_val", "quant_min", "quant_max", "averaging_constant", "qscheme", "dtype", "is_per_channel"}
"""What is read here on the program's behalf."""
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


def _size_for_channels(statistics: Sequence[Tensor], channels: int) -> None:
    """Give the real range, scale and zero point an element for each channel, as their first call in eager does."""

    def resize() -> None:
        for tensor, start in zip(statistics, (math.inf, -math.inf, 1, 0), strict=True):
            tensor.resize_(channels).fill_(start)

    raise Prepare(resize)


def fused_observer(x: Tensor, *args: Any) -> Tensor:
    """`torch.fused_moving_avg_obs_fake_quant`, as a function mode gets it."""
    weights: Any = context.fakes
    if args[2].numel() == 0 and weights and all(y is not None for y in weights.owners(args[2:6])):
        _size_for_channels(weights.owners(args[2:6]), int(x.shape[args[9]]))
    return observe_and_fake_quantize(x, *args)


def _parameters(observer: Any) -> tuple[Tensor, Tensor]:
    least, most = observer.min_val.clamp(max=0), observer.max_val.clamp(min=0)
    low, high = observer.quant_min, observer.quant_max
    if observer.qscheme in _SYMMETRIC:
        scale = torch.maximum(torch.maximum(-least, most) / ((high - low) / 2), observer.eps)
        middle = (low + high) // 2 if observer.has_customized_qrange else 128
        return scale, torch.full_like(scale, middle if observer.dtype in (torch.quint8, torch.uint8) else 0)
    scale = torch.maximum((most - least) / (high - low), observer.eps)
    return scale, (low - (least / scale).round()).clamp(low, high)


def _forward(module: Any, x: Tensor) -> Tensor:
    context.monitor.follow(_STATE)
    observer, axis = module.activation_post_process, module.ch_axis if module.is_per_channel else None
    if module.observer_enabled.tolist()[0]:
        if observer.min_val.numel() == 0:
            _size_for_channels(
                (observer.min_val, observer.max_val, module.scale, module.zero_point), int(x.shape[module.ch_axis])
            )
        rate, olds = getattr(observer, "averaging_constant", None), (observer.min_val, observer.max_val)
        for old, seen, extreme in zip(olds, ranges_of(x, axis), (torch.minimum, torch.maximum), strict=True):
            seen = seen.reshape(old.shape)
            old.copy_(extreme(old, seen) if rate is None else torch.where(old.isinf(), seen, old + rate * (seen - old)))
        for old, new in zip((module.scale, module.zero_point), _parameters(observer), strict=True):
            old.copy_(new)
    if not module.fake_quant_enabled.tolist()[0]:
        return x
    limits = observer.quant_min, observer.quant_max
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, *limits)
    return torch.fake_quantize_per_channel_affine(x, module.scale, module.zero_point, axis, *limits)


def observing_in_tensors(module: Any) -> contextlib.AbstractContextManager[None]:
    """For capture, give such a module a `forward` in torch ops. Its two switches are then constants."""
    is_plain = type(module).forward is ao.FakeQuantize.forward and "forward" not in vars(module)
    is_plain = is_plain and type(observer := module.activation_post_process) in _OBSERVERS
    if is_plain and not module.zero_point.is_floating_point() and observer.dtype is not torch.uint16:
        return replacing_attribute(module, "forward", functools.partial(_forward, module))
    return contextlib.nullcontext()
