"""Resizing uint8 images as eager does: with weights in 16-bit fixed point, rounding to bytes after each direction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.lowering.rules.common import aten, resized_dimensions
from bridge.lowering.table import decomposition

Filter = Callable[[np.ndarray], np.ndarray]
"""From distances to weights."""


def _cubic(a: float, x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def _plain_weights(radius: int, kernel: Filter, length: int, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each window's first place, and its weights. Those that fall outside the image go to its edge."""
    centres = np.maximum(centres, 0) if radius == 1 else centres
    left = np.minimum(np.floor(centres), length - 1)
    steps = np.arange(1 - radius, radius + 1)
    places = np.clip(left + steps, 0, length - 1).astype(np.int64)
    weights = np.zeros(places.shape)
    rows = np.arange(len(places))[:, None]
    np.add.at(weights, (rows, places - places[:, :1]), kernel(abs(steps - np.clip(centres - left, 0, 1))))
    return places[:, :1], weights


def _antialiased_weights(
    radius: int, kernel: Filter, length: int, count: int, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    centres, stretch = (np.arange(count)[:, None] + 0.5) * scale, max(scale, 1)
    first = np.maximum((centres - radius * stretch + 0.5).astype(np.int64), 0)
    places = first + np.arange(2 * math.ceil(radius * stretch) + 1)
    distances = abs((places - centres + 0.5) * (1 / stretch))
    weights = np.where((distances < radius) & (places < length), kernel(distances), 0)
    return first, weights / weights.cumsum(1)[:, -1:]


def _filtered(x: Tensor, dim: int, first: np.ndarray, weights: np.ndarray) -> Tensor:
    bits = next((k for k in range(22) if int(0.5 + weights.max() * 2 ** (k + 1)) >= 2**15), 22)
    fixed = torch.tensor(np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32))
    places = torch.tensor(np.minimum(first + np.arange(weights.shape[1]), int(x.shape[dim]) - 1))
    totals = (x.movedim(dim, -1)[..., places].int() * fixed).sum(-1, dtype=torch.int32)
    return ((totals + (1 << (bits - 1))) >> bits).clamp(0, 255).byte().movedim(-1, dim)


def _resized(
    radius: int, kernel: Filter, is_antialiased: bool, x: Tensor, counts: Sequence[int], corners: bool, *factors: Any
) -> Any:
    if x.dtype is not torch.uint8:
        return NotImplemented
    what = "the image size of a uint8 interpolate"
    for dim, length, count, scale in reversed(resized_dimensions(x, counts, corners, factors, what)):
        if is_antialiased:
            x = _filtered(x, dim, *_antialiased_weights(radius, kernel, length, count, scale))
        else:
            steps = np.arange(count)[:, None]
            centres = scale * steps if corners else scale * (steps + 0.5) - 0.5
            x = _filtered(x, dim, *_plain_weights(radius, kernel, length, centres))
    return x.clone()


def _by_size_or_factors(op: Any, x: Tensor, counts: Any, corners: bool, factors: Any) -> Any:
    if x.dtype is not torch.uint8:
        return NotImplemented
    counts = counts or [int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    return op(x, counts, corners, *factors or ())


ANTIALIASED_BYTES = {
    "_upsample_bilinear2d_aa": functools.partial(_resized, 1, lambda x: 1 - x, True),
    "_upsample_bicubic2d_aa": functools.partial(_resized, 2, functools.partial(_cubic, -0.5), True),
    "_upsample_lanczos2d_aa": functools.partial(_resized, 3, lambda x: np.sinc(x) * np.sinc(x / 3), True),
}
for _op, _resize in {
    aten.upsample_bilinear2d: functools.partial(_resized, 1, lambda x: 1 - x, False),
    aten.upsample_bicubic2d: functools.partial(_resized, 2, functools.partial(_cubic, -0.75), False),
}.items():
    decomposition(_op.default)(_resize)
    decomposition(_op.vec)(functools.partial(_by_size_or_factors, _resize))
