"""Quantization in plain torch ops, with the roundings of eager's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SMALLEST_SCALE = 6.1e-5


def along(parameter: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """A scale or a zero point, to broadcast against `x`. With no axis it is one number."""
    return parameter.reshape(() if axis is None else (-1, *[1] * (x.ndim - 1 - axis % x.ndim)))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
    axis: int | None = None,
) -> Tensor:
    inverse = 1 / (scale.double() if axis is None else scale)
    steps = (_widened(x) * along(inverse, x, axis).to(torch.float32 if axis is None else scale.dtype)).round()
    return (steps + along(zero, x, axis).to(steps.dtype)).clamp(quant_min, quant_max).to(dtype)


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor, *, out_dtype: torch.dtype, axis: int | None = None, **_: Any
) -> Tensor:
    if axis is None:
        wide = torch.promote_types(out_dtype, torch.float32)
        steps = x.to(out_dtype) - along(zero, x, axis).to(out_dtype)
        return (steps.to(wide) * along(scale, x, axis).to(wide)).to(out_dtype)
    return ((x.to(torch.promote_types(torch.int32, zero.dtype)) - along(zero, x, axis)) * along(scale, x, axis)).to(
        out_dtype
    )


def _level(x: Tensor, scale: Tensor, zero: Tensor, axis: int | None) -> Tensor:
    steps, zero = _widened(x) * (1 / along(scale, x, axis).float()), along(zero, x, axis)
    return (steps + zero).round() if zero.is_floating_point() else steps.round() + zero


def fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor, *, quant_min: int, quant_max: int, axis: int | None = None
) -> Tensor:
    level = _level(x, scale, zero, axis)
    level = torch.where(level.isnan(), quant_min, level.clamp(quant_min, quant_max))
    return ((level - along(zero, x, axis)).float() * along(scale, x, axis).float()).to(x.dtype)


def is_in_range(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, axis: int | None = None) -> Tensor:
    """Where fake quantization does not clamp, and so lets the gradient through."""
    level = _level(x, scale, zero, axis)
    return (level >= low) & (level <= high)


def ranges_of(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each channel, or of all as one."""
    values = x.detach().float()
    rows = values.reshape(1, -1) if axis is None else values.movedim(axis, 0).reshape(x.shape[axis], -1)
    return rows.amin(1), rows.amax(1)


def _chosen_parameters(least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for a range of values, which is widened to hold zero."""
    is_centred = (least < 0) & (most > 0) & is_symmetric
    half = (high - low) // 2
    step = torch.maximum(least / -(half + 1), most / half).double()
    least = torch.where(is_centred, (step * -(half + 1)).float(), least.clamp(max=0))
    most = torch.where(is_centred, (step * half).float(), most.clamp(min=0))
    scale = ((most.double() - least) / (high - low)).float()
    scale = torch.where((1 / scale).isinf(), 0.1, scale)
    widening = (_SMALLEST_SCALE / scale).clamp(min=1)
    scale = scale.clamp(min=_SMALLEST_SCALE)
    below, above = ((end * widening).double() / scale for end in (least, most))
    zero = torch.where(abs(low) + below.abs() < abs(high) + above.abs(), low - below, high - above)
    zero = torch.where(is_centred, (low + high) / 2, zero)
    return scale, zero.round().clamp(low, high).int()


def observe_and_fake_quantize(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    is_symmetric: bool = False,
) -> Tensor:
    """`torch.fused_moving_avg_obs_fake_quant`, which updates the range, the scale and the zero point in place."""
    observes, quantizes = observes.reshape(()) != 0, quantizes.reshape(()) != 0
    for running, seen in zip((least, most), ranges_of(x, axis if per_channel else None), strict=True):
        seen = seen.reshape(running.shape)
        running.copy_(
            torch.where(observes, torch.where(running.isinf(), seen, running + rate * (seen - running)), running)
        )
    for old, new in zip((scale, zero), _chosen_parameters(least, most, low, high, is_symmetric), strict=True):
        old.copy_(torch.where(quantizes, new.reshape(old.shape), old))
    if per_channel:
        result = torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)
    else:
        result = torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)
    return torch.where(quantizes, result, x)
