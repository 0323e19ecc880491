"""Ops that slide a window over a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch_mlir import ir

from bridge.adapters.mlir import stablehlo
from bridge.hlo.reductions import full_precision
from bridge.hlo.regions import Body, results_of, scalar_region
from bridge.hlo.shapes import pad
from bridge.hlo.tensor import Number, Shape, Tensor, constant, create, create_op, is_static, tensor_type


def _edges(low: Shape, high: Shape) -> ir.Attribute:
    return ir.DenseElementsAttr.get(np.array(list(zip(low, high, strict=True)), dtype=np.int64).reshape(-1, 2))


def convolution(
    x: Tensor,
    kernel: Tensor,
    shape: Shape,
    *,
    strides: Sequence[int],
    low: Sequence[int],
    high: Sequence[int],
    input_dilation: Sequence[int],
    kernel_dilation: Sequence[int],
    groups: int = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A cross-correlation of the given `shape`, in PyTorch's layout: (batch, channel, ...) with (out, in, ...)."""
    spatial = list(range(2, x.ndim))
    return create(
        "convolution",
        tensor_type(shape, dtype or x.dtype),
        [x, kernel],
        window_strides=strides,
        padding=_edges(low, high),
        lhs_dilation=input_dilation,
        rhs_dilation=kernel_dilation,
        dimension_numbers=stablehlo.ConvDimensionNumbers.get(0, 1, spatial, 1, 0, spatial, 0, 1, spatial),
        feature_group_count=groups,
        batch_group_count=1,
        **full_precision(x.dtype),
    )


def reduce_window(
    xs: Sequence[Tensor],
    initial: Sequence[Number],
    shape: Shape,
    body: Body,
    *,
    window: Sequence[int],
    low: Shape,
    high: Shape,
    strides: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
) -> list[Tensor]:
    """`reduce_many` over each window, which gives results of `shape`. The edges are padded with `initial`."""
    ones = [1] * len(window)
    if not is_static([*low, *high]):
        xs = [pad(x, value, low, high) for x, value in zip(xs, initial, strict=True)]
        low = high = [0] * len(window)
    op = create_op(
        "reduce_window",
        [tensor_type(shape, x.dtype) for x in xs],
        [*xs, *(constant(value, x.dtype) for value, x in zip(initial, xs, strict=True))],
        regions=1,
        window_dimensions=window,
        window_strides=strides or ones,
        window_dilations=dilation or ones,
        padding=_edges(low, high),
    )
    scalar_region(op.regions[0], [x.dtype for x in xs] * 2, body)
    return results_of(op)
