"""Ops that move elements without changing them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence

import torch

from bridge.adapters.mlir import stablehlo
from bridge.hlo.regions import scalar_region
from bridge.hlo.tensor import (
    Operand,
    Shape,
    Size,
    Tensor,
    as_tensor,
    broadcast_shapes,
    broadcast_to,
    convert,
    create,
    create_op,
    is_static,
    size_vector,
    tensor_type,
)


def with_size(shape: Shape, dim: int, size: Size) -> tuple[Size, ...]:
    """Return `shape` with `size` at `dim`."""
    return (*shape[:dim], size, *shape[dim + 1 :])


def iota(shape: Shape, dim: int = 0, dtype: torch.dtype = torch.int64) -> Tensor:
    """Build a tensor of `shape` that holds each element's index along `dim`."""
    if is_static(shape):
        return create("iota", tensor_type(shape, dtype), [], iota_dimension=dim)
    return create("dynamic_iota", tensor_type(shape, dtype), [size_vector(shape)], iota_dimension=dim)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """Give `x` a shape with as many elements. No size may be -1."""
    result = tensor_type(shape, x.dtype)
    if is_static(shape):
        return x if result == x.type else create("reshape", result, [x])
    return create("dynamic_reshape", result, [x, size_vector(shape)])


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1 at `dim`, counted from the front."""
    shape = x.shape
    return reshape(x, (*shape[:dim], 1, *shape[dim:]))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Permute the dimensions: dimension k of the result is dimension `order[k]` of `x`."""
    if list(order) == list(range(x.ndim)):
        return x
    shape = x.shape
    return create("transpose", tensor_type([shape[dim] for dim in order], x.dtype), [x], permutation=order)


def reverse(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Flip `x` along `dims`."""
    return create("reverse", x.type, [x], dimensions=dims)


def slice(x: Tensor, starts: Shape, sizes: Shape, steps: Sequence[int] | None = None) -> Tensor:
    """`sizes` elements from `starts`, which must be in range: StableHLO clamps those known only at run time."""
    steps = steps or [1] * x.ndim
    result = tensor_type(sizes, x.dtype)
    if is_static(sizes) and not is_static(starts) and all(step == 1 for step in steps):
        indices = [as_tensor(start, torch.int64) for start in starts]
        return create("dynamic_slice", result, [x, *indices], slice_sizes=sizes)
    limits = [
        start + (size if step == 1 or (isinstance(size, int) and size == 0) else (size - 1) * step + 1)
        for start, size, step in zip(starts, sizes, steps, strict=True)
    ]
    if not is_static([*starts, *sizes]):
        return create("real_dynamic_slice", result, [x, size_vector(starts), size_vector(limits), size_vector(steps)])
    if result == x.type:
        return x
    return create("slice", result, [x], start_indices=starts, limit_indices=limits, strides=steps)


def narrow(x: Tensor, dim: int, start: Size, size: Size, step: int = 1) -> Tensor:
    """Take `size` elements from `start` along one dimension, as `slice` does."""
    steps = [step if k == dim else 1 for k in range(x.ndim)]
    return slice(x, with_size([0] * x.ndim, dim, start), with_size(x.shape, dim, size), steps)


def pick(x: Tensor, dim: int, index: Size) -> Tensor:
    """`x.select(dim, index)`, for an index in range."""
    shape = x.shape
    return reshape(narrow(x, dim, index, 1), (*shape[:dim], *shape[dim + 1 :]))


def update_slice(x: Tensor, update: Tensor, starts: Shape) -> Tensor:
    """Return `x` with `update` written at `starts`. StableHLO clamps those so that it fits."""
    return create("dynamic_update_slice", x.type, [x, update, *(as_tensor(start, torch.int64) for start in starts)])


def concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one dtype along `dim`, as `torch.cat` does."""
    if len(parts) == 1:
        return parts[0]
    shape = with_size(parts[0].shape, dim, builtins.sum(part.shape[dim] for part in parts))
    return create("concatenate", tensor_type(shape, parts[0].dtype), parts, dimension=dim)


def stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one type along a new dimension `dim`."""
    return concatenate([unsqueeze(part, dim) for part in parts], dim)


def pad(x: Tensor, value: Operand, low: Shape, high: Shape, interior: Sequence[int] | None = None) -> Tensor:
    """Add `value` before, after and between the elements; a negative edge removes elements."""
    interior = interior or [0] * x.ndim
    shape = [
        size + before + after + (gap and (size - 1) * gap if not isinstance(size, int) or size else 0)
        for size, before, after, gap in zip(x.shape, low, high, interior, strict=True)
    ]
    result, operands = tensor_type(shape, x.dtype), [x, as_tensor(value, x.dtype)]
    if is_static([*low, *high]):
        return create("pad", result, operands, edge_padding_low=low, edge_padding_high=high, interior_padding=interior)
    return create("dynamic_pad", result, [*operands, size_vector(low), size_vector(high), size_vector(interior)])


def _index_vectors(indices: Sequence[Tensor]) -> Tensor:
    shape = broadcast_shapes(*(index.shape for index in indices))
    return stack([broadcast_to(convert(index, torch.int64), shape) for index in indices], len(shape))


def gather(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[indices[0], indices[1], ...]`, for indices in range."""
    vectors = _index_vectors(indices)
    rank, leading, rest = vectors.ndim - 1, list(range(len(indices))), x.shape[len(indices) :]
    numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(rank, rank + len(rest))),
        collapsed_slice_dims=leading,
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=leading,
        index_vector_dim=rank,
    )
    result, sizes = tensor_type((*vectors.shape[:-1], *rest), x.dtype), (*[1] * len(indices), *rest)
    if is_static(sizes):
        return create("gather", result, [x, vectors], dimension_numbers=numbers, slice_sizes=sizes)
    return create("dynamic_gather", result, [x, vectors, size_vector(sizes)], dimension_numbers=numbers)


def take(x: Tensor, index: Tensor, dim: int) -> Tensor:
    """`x.index_select(dim, index)`, for a vector of indices in range."""
    taken = gather(transpose(x, [dim, *range(dim), *range(dim + 1, x.ndim)]), [index])
    return transpose(taken, [*range(1, dim + 1), 0, *range(dim + 1, x.ndim)])


def scatter(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Tensor:
    """`x` with `combine(old, update)`, or else the update, at the places that `gather` reads."""
    vectors = _index_vectors(indices)
    rank, leading, rest = vectors.ndim - 1, list(range(len(indices))), x.shape[len(indices) :]
    numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=list(range(rank, rank + len(rest))),
        inserted_window_dims=leading,
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=leading,
        index_vector_dim=rank,
    )
    updates = broadcast_to(updates, (*vectors.shape[:-1], *rest))
    op = create_op("scatter", [x.type], [x, vectors, updates], regions=1, scatter_dimension_numbers=numbers)
    scalar_region(op.regions[0], [x.dtype] * 2, lambda old, new: [combine(old, new) if combine else new])
    return Tensor(op.result)


def matrix_transpose(x: Tensor) -> Tensor:
    """Swap the last two dimensions, as `x.mT` does."""
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
