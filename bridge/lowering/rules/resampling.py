"""Windows whose places are computed: adaptive and fractional pooling, antialiased resizing, and grid sampling."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.lowering.rules.byte_images import ANTIALIASED_BYTES
from bridge.lowering.rules.common import aten, resized_dimensions, wide
from bridge.lowering.table import decomposition

Ints = Sequence[int]
_NEAREST = 1
_BORDER, _REFLECTION = 1, 2


def _windows(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """With `places` of shape (..., window, element), a tensor that ends in those two and lacks `dim`."""
    rows = x.movedim(dim, -1)
    taken = rows.gather(-1, places.flatten(-2).expand(*rows.shape[:-1], -1))
    return taken.unflatten(-1, places.shape[-2:])


def _adaptive_places(length: int, count: int) -> tuple[Tensor, Tensor]:
    """Each window's elements, filled up with its last one, and which of them are its own."""
    steps = torch.arange(count).unsqueeze(1)
    places = steps * length // count + torch.arange((length + count - 1) // count + 1)
    last = ((steps + 1) * length - 1) // count
    return torch.minimum(places, last), places <= last


@decomposition(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(x: Tensor, counts: Ints) -> Tensor:
    values = x.to(wide(x.dtype))
    for dim, count in zip(range(x.ndim - len(counts), x.ndim), counts, strict=True):
        if count == 0:
            values = values.narrow(dim, 0, 0)
        elif statically_known_true(x.shape[dim] % count == 0):
            values = values.unflatten(dim, (count, x.shape[dim] // count)).mean(dim + 1)
        else:
            places, is_own = _adaptive_places(x.shape[dim], count)
            values = (torch.where(is_own, _windows(values, dim, places), 0).sum(-1) / is_own.sum(-1)).movedim(-1, dim)
    return values.to(x.dtype)


def _largest(x: Tensor, places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Max pooling, one dimension at a time from the last. The first of equals wins, but the last of NaNs."""
    plane = x.shape[-len(places) :]
    positions = torch.arange(math.prod(plane)).view(plane).expand(x.shape)
    for back, table in enumerate(reversed(places), 1):
        values, candidates = _windows(x, -back, table), _windows(positions, -back, table)
        ranks = torch.where(values != values, torch.arange(values.shape[-1]), 0).amax(-1, keepdim=True)
        best = torch.maximum(ranks, values.argmax(-1, keepdim=True))
        x, positions = (part.gather(-1, best).squeeze(-1).movedim(-1, -back) for part in (values, candidates))
    return x, positions


@decomposition(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max(x: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
    return _largest(x, [_adaptive_places(*pair)[0] for pair in zip(x.shape[-len(counts) :], counts, strict=True)])


@decomposition(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def _fractional_max(x: Tensor, sizes: Ints, counts: Ints, draws: Tensor) -> tuple[Tensor, Tensor]:
    rank, tables = len(counts), []
    draws = (draws.flip(-1) if rank == 2 else draws).reshape(*x.shape[:-rank], *[1] * rank, rank)
    for k, (length, size, count) in enumerate(zip(x.shape[-rank:], sizes, counts, strict=True)):
        steps, stride = torch.arange(count), (length - size) / max(count - 1, 1)
        starts = ((steps + draws[..., k]) * stride).long() - (draws[..., k] * stride).long()
        tables.append(torch.where(steps == count - 1, length - size, starts).unsqueeze(-1) + torch.arange(size))
    return _largest(x, tables)


def _cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


def antialiased(
    radius: int, kernel: Callable[[Tensor], Tensor], x: Tensor, counts: Ints, align_corners: bool, *scales: Any
) -> Any:
    """Resize with a filter that widens as the image shrinks."""
    values = x.to(wide(x.dtype))
    what = "the image size of an antialiased interpolate"
    for dim, length, count, scale in resized_dimensions(x, counts, align_corners, scales, what):
        stretch = max(scale, 1)
        centres = (torch.arange(count, dtype=values.dtype).unsqueeze(1) + 0.5) * scale
        places = (centres - radius * stretch + 0.5).long() + torch.arange(2 * math.ceil(radius * stretch) + 1)
        distances = ((places - centres + 0.5) / stretch).abs()
        is_own = (distances < radius) & (places >= 0) & (places < length)
        weights = torch.where(is_own, kernel(distances), 0)
        terms = _windows(values, dim, places.clamp(0, length - 1)) * (weights / weights.sum(1, keepdim=True))
        values = torch.where(is_own, terms, 0).sum(-1).movedim(-1, dim)
    return values.to(x.dtype)


ANTIALIASED = {
    "_upsample_bilinear2d_aa": functools.partial(antialiased, 1, lambda x: 1 - x),
    "_upsample_bicubic2d_aa": functools.partial(antialiased, 2, _cubic),
    "_upsample_lanczos2d_aa": functools.partial(antialiased, 3, lambda x: x.sinc() * (x / 3).sinc()),
}


def _antialiased_by_dtype(name: str, x: Tensor, *rest: Any) -> Tensor:
    return (ANTIALIASED if x.is_floating_point() else ANTIALIASED_BYTES)[name](x, *rest)


for _name in ANTIALIASED:
    decomposition(getattr(aten, _name).default)(functools.partial(_antialiased_by_dtype, _name))


def _source_coordinate(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    x = (x + 1) / 2 * span if align_corners else ((x + 1) * span - 1) / 2
    if padding == _REFLECTION and span > 0:
        folded = (x - low).abs() % (2 * span)
        x = torch.minimum(folded, 2 * span - folded) + low
    return x.clamp(0, size - 1) if padding in (_BORDER, _REFLECTION) else x


@decomposition(aten.grid_sampler_3d.default)
def sample_volume(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Tensor:
    choices: list[Any] = []
    values, grid = x.flatten(2).to(wide(x.dtype)), grid.to(wide(x.dtype))
    for k, size in enumerate(x.shape[2:]):
        at = _source_coordinate(grid[..., 2 - k].flatten(1).unsqueeze(1), size, padding, align_corners)
        low = at.floor()
        choices.append([(at.round(), 1)] if interpolation == _NEAREST else [(low, low + 1 - at), (low + 1, at - low)])
    total: Any = 0
    for corner in itertools.product(*choices):
        position, is_inside, weight = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool), 1
        for (place, share), size in zip(corner, x.shape[2:], strict=True):
            is_inside = is_inside & (place >= 0) & (place < size)
            position, weight = position * size + place.long(), weight * share
        found = values.gather(2, torch.where(is_inside, position, 0).expand(-1, x.shape[1], -1))
        total = total + torch.where(is_inside, found * weight, 0)
    return total.view(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype)
