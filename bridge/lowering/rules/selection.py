"""Masks, bags, segments and histograms, written with gather and scatter."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import decompositions, off_the_record
from bridge.lowering.rules.common import aten, axis, require
from bridge.lowering.table import decomposition

_SUM, _MEAN, _MAX = range(3)  # The modes of an embedding bag.


def _along(vector: Tensor, dim: int, like: Tensor) -> Tensor:
    """A vector laid along `dim` of `like`."""
    return vector.reshape([size if k == dim % like.ndim else 1 for k, size in enumerate(like.shape)]).expand(like.shape)


@decomposition(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@decomposition(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Tensor:
    source = torch.atleast_1d(source)
    return torch.atleast_1d(x).scatter_reduce(dim, _along(index, dim, source), source, reduce, **options).view(x.shape)


def _without_wrapping(op: Any, position: int, *args: Any, **kwargs: Any) -> Any:
    """Eager refuses a negative index here, but PyTorch's decomposition counts it from the end."""
    require(args[position] >= 0, f"{op}: an index is negative")
    return decompositions()[op](*args, **kwargs)


for _op, _position in {aten.index_add: 2, aten.index_copy: 2, aten.max_unpool2d: 1, aten.max_unpool3d: 1}.items():
    decomposition(_op.default)(functools.partial(_without_wrapping, _op.default, _position))


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    filling = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(torch.atleast_1d(x), [*[None] * axis(dim, x.ndim), index.flatten()], filling).view(x.shape)


@decomposition(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index])


def _ranks(mask: Tensor) -> Tensor:
    """For each element of a flat mask, how many true ones precede it."""
    return mask.cumsum(0) - mask.long()


@decomposition(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "masked_scatter: the source has fewer elements than the mask selects")
    padded = aten.constant_pad_nd(source.flatten(), [0, 1])
    return torch.where(mask, padded[_ranks(mask.flatten()).clamp(max=source.numel())].view(x.shape), x)


def _compacted(values: Tensor, mask: Tensor, size: int, fill: int) -> Tensor:
    """The values that a flat mask selects, cut or filled to `size`. One spare place takes the others."""
    places = torch.where(mask, _ranks(mask), size).clamp(max=size)
    return values.new_full([size + 1], fill).scatter(0, places, values)[:size]


@decomposition(aten.masked_scatter_backward.default)
def _masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    return _compacted(grad.flatten(), mask.expand(grad.shape).flatten(), math.prod(sizes), 0).view(sizes)


@decomposition(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.ndim == 0:
        return x.new_empty((size, 0), dtype=torch.int64)
    grids = (_along(torch.arange(length), dim, x).flatten() for dim, length in enumerate(x.shape))
    return torch.stack([_compacted(grid, x.flatten() != 0, size, fill_value) for grid in grids], 1)


@decomposition(aten.repeat_interleave.Tensor)
def _repeated_positions(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    require((repeats >= 0) & (repeats.sum() == output_size), "repeat_interleave: the repeats must sum to output_size")
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(repeats.dtype)


@decomposition(aten.segment_reduce.default)
def _segment_reduce(
    x: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, initial: Any = None, **_: Any
) -> Tensor:
    axis %= x.ndim
    offsets = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0]) if offsets is None else offsets.long()
    lengths, count = offsets.diff(), offsets.shape[-1] - 1
    require((lengths >= 0) & (offsets[..., -1:] <= x.shape[axis]), "segment_reduce: the segments do not fit the data")
    trailing = (..., *[None] * (x.ndim - axis - 1))
    # Elements before the first offset and after the last fall into two spare segments.
    segments = torch.searchsorted(offsets, torch.arange(x.shape[axis]).expand(x.shape[: axis + 1]), right=True)
    name, neutral = {"max": ("amax", -math.inf), "min": ("amin", math.inf), "prod": ("prod", 1)}.get(reduce, ("sum", 0))
    start = x.new_full((*x.shape[:axis], count + 2, *x.shape[axis + 1 :]), neutral if initial is None else initial)
    total = start.scatter_reduce(axis, segments[trailing].expand(x.shape), x, name).narrow(axis, 1, count)
    return total / lengths[trailing].clamp(min=int(initial is not None)) if reduce == "mean" else total


def _bags(indices: Tensor, offsets: Tensor, count: int, padding: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each index's bag; the same with a spare bag for those that do not count; and the sizes of the bags."""
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0]), right=True) - 1
    kept = torch.where(indices == padding, count, bags.clamp(max=count))
    return bags, kept, kept.new_zeros(count + 1).scatter_add(0, kept, torch.ones_like(kept))[:count]


def _enter_embedding_bag(op: Any) -> None:
    @decomposition(op)
    def embed(
        table: Tensor,
        indices: Tensor,
        offsets: Tensor,
        by_frequency: bool = False,
        mode: int = _SUM,
        sparse: bool = False,
        scales: Tensor | None = None,
        includes_end: bool = False,
        padding: int = -1,
    ) -> list[Tensor]:
        require(offsets[:1] == 0, "embedding_bag: offsets[0] has to be 0")
        require(
            (offsets.diff() >= 0).all() & (offsets <= indices.shape[0]), "embedding_bag: the offsets are out of order"
        )
        count, rows = offsets.shape[0] - includes_end, aten.embedding(table, indices)
        bags, kept, sizes = _bags(indices, offsets, count, padding)
        rows = rows if scales is None else rows * scales.unsqueeze(1)
        places, start = _along(kept, 0, rows), table.new_zeros(count + 1, table.shape[1])
        reduced = start.scatter_reduce(0, places, rows, ("sum", "mean", "amax")[mode], include_self=False)
        winners = sizes
        if mode == _MAX:
            ranks = torch.where(rows == reduced[kept], torch.arange(rows.shape[0]).unsqueeze(1), rows.shape[0])
            first = torch.full(start.shape, rows.shape[0]).scatter_reduce(0, places, ranks, "amin")
            winners = aten.constant_pad_nd(indices, [0, 1])[first[:count]]
        with off_the_record():  # The shapes of the results kept for the gradient depend on which kernel would run.
            wanted = op(table, indices, offsets, by_frequency, mode, sparse, scales, includes_end, padding)
        found = zip((reduced[:count], bags, sizes, winners), wanted, strict=True)
        return [aten.constant_pad_nd(x, [0, like.shape[-1] - x.shape[-1]]).to(like.dtype) for x, like in found]


_enter_embedding_bag(aten._embedding_bag.default)
_enter_embedding_bag(aten._embedding_bag_forward_only.default)


@decomposition(aten._embedding_bag_backward.default)
def _embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    saved_bags: Tensor,
    saved_sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_frequency:
        return NotImplemented
    _, kept, sizes = _bags(indices, offsets, grad.shape[0], padding)
    zeros, sizes = grad.new_zeros(rows, grad.shape[1]), sizes.unsqueeze(1)
    if mode == _MAX:
        return zeros.scatter_add(0, winners.long(), torch.where(sizes > 0, grad, 0))
    shares = aten.constant_pad_nd(grad / sizes if mode == _MEAN else grad, [0, 0, 0, 1])[kept]
    return zeros.index_add(0, indices, shares if scales is None else shares * scales.unsqueeze(1))


@decomposition(aten._embedding_bag_per_sample_weights_backward.default)
def _bag_scales_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, saved_bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    kept = _bags(indices, offsets, grad.shape[0], padding)[1]
    return (aten.constant_pad_nd(grad, [0, 0, 0, 1])[kept] * table[indices]).sum(1)


@decomposition(aten.embedding_renorm.default)
def _renormalized(table: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return aten.index_put(table, [indices.flatten()], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


def _outer_edges(x: Tensor, bounds: Any, margin: float, if_empty: tuple[int, int]) -> tuple[Tensor, Tensor]:
    if bounds is None and x.numel() > 0:
        low, high = x.min(), x.max()
    else:
        low, high = (x.new_full((), bound) for bound in bounds or if_empty)
    require(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _counted(bins: Tensor, is_inside: Tensor, count: int, weights: Tensor) -> Tensor:
    places = torch.where(is_inside, bins.clamp(max=count - 1), count).flatten()
    return weights.new_zeros(count + 1).scatter_add(0, places, weights.flatten())[:count]


@decomposition(aten.histc.default)
def _histc(x: Tensor, count: int = 100, lowest: float = 0, highest: float = 0) -> Tensor:
    low, high = _outer_edges(x, None if lowest == highest else (lowest, highest), 1, (0, 0))
    return _counted(((x - low) * count / (high - low)).long(), (x >= low) & (x <= high), count, torch.ones_like(x))


def _counted_between(columns: Any, edges: Any, weight: Tensor | None, density: bool) -> Tensor:
    """A histogram with one dimension for each of the points' coordinates."""
    cells, is_inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    shape = [own.shape[0] - 1 for own in edges]
    for x, own, count in zip(columns, edges, shape, strict=True):
        cells = cells * count + (torch.searchsorted(own, x, right=True) - 1).clamp(max=count - 1)
        is_inside = is_inside & (x >= own[0]) & (x <= own[-1])
    weight = torch.ones_like(columns[0]) if weight is None else weight
    counts = _counted(cells, is_inside, math.prod(shape), weight).view(shape)
    if not density:
        return counts
    return functools.reduce(
        torch.div, (_along(own.diff(), dim, counts) for dim, own in enumerate(edges)), counts / counts.sum()
    )


def _even_edges(x: Tensor, count: int, bounds: Any) -> Tensor:
    return torch.linspace(*_outer_edges(x, bounds, 0.5, (0, 1)), count + 1, dtype=x.dtype)


@decomposition(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def _histogram(x: Tensor, edges: Any = 100, *, range: Any = None, weight: Any = None, density: bool = False) -> Any:
    edges = edges if isinstance(edges, Tensor) else _even_edges(x, edges, range)
    return _counted_between([x], [edges], weight, density), edges.clone()


@decomposition(aten._histogramdd_bin_edges.default)
def _edges_of_points(points: Tensor, counts: list[int], *, range: Any = None, **_: Any) -> list[Tensor]:
    return [_even_edges(points[..., k], count, range and range[2 * k : 2 * k + 2]) for k, count in enumerate(counts)]


@decomposition(aten._histogramdd_from_bin_tensors.default)
def _histogram_of_points(points: Tensor, edges: list[Tensor], *, weight: Any = None, density: bool = False) -> Tensor:
    return _counted_between(points.unbind(-1), edges, weight, density)


@decomposition(aten._histogramdd_from_bin_cts.default)
def _even_histogram_of_points(points: Tensor, counts: list[int], *, range: Any = None, **options: Any) -> Tensor:
    return _histogram_of_points(points, _edges_of_points(points, counts, range=range), **options)
