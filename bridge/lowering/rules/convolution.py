"""Convolutions and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from bridge import hlo
from bridge.hlo import Spec, Tensor
from bridge.lowering.rules.common import aten, is_empty, per_dimension, spread, static, wide
from bridge.lowering.rules.contractions import narrowest
from bridge.lowering.table import decomposition, rule

Ints = Sequence[int]


def _as_forward_kernel(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's (in, out / groups, ...) weight as the (out, in / groups, ...) one that it equals."""
    inputs, outputs, *window = weight.shape
    grouped = hlo.reshape(weight, (groups, inputs // groups, outputs, *window))
    swapped = hlo.transpose(grouped, [0, 2, 1, *range(3, grouped.ndim)])
    return hlo.reverse(hlo.reshape(swapped, (groups * outputs, inputs // groups, *window)), range(2, weight.ndim))


@rule(aten.convolution.default)
def _convolution(
    out: Spec,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    rank, dtype = x.ndim - 2, wide(out.dtype)
    stride, low, dilation, extra, (groups,) = (
        static(values, "the stride, padding, dilation and groups of aten.convolution")
        for values in (*(per_dimension(v, rank) for v in (stride, padding, dilation, output_padding)), [groups])
    )
    x, weight = narrowest(x, weight)
    high, gaps = low, [1] * rank
    if transposed:
        window = static(weight.shape[2:], "the kernel size of a transposed aten.convolution")
        low = [step * (size - 1) - edge for step, size, edge in zip(dilation, window, low, strict=True)]
        high = [edge + more for edge, more in zip(low, extra, strict=True)]
        weight, stride, gaps = _as_forward_kernel(weight, groups), gaps, stride
    if is_empty(x, weight):
        result = spread(0, out, dtype)
    else:
        geometry: dict[str, Any] = {"low": low, "high": high, "input_dilation": gaps, "kernel_dilation": dilation}
        result = hlo.convolution(x, weight, out.shape, strides=stride, groups=groups, dtype=dtype, **geometry)
    if bias is not None:
        result = result + hlo.broadcast_in_dim(hlo.convert(bias, dtype), out.shape, [1])
    return hlo.convert(result, out.dtype)


@decomposition(aten._convolution.default)
def _with_backend_flags(*args: Any) -> torch.Tensor:
    return aten.convolution(*args[:9])


def _resized(x: torch.Tensor, skipped: Ints, sizes: Ints) -> torch.Tensor:
    """The spatial block of `sizes` that starts at `skipped`, with zeros where `x` ends early."""
    edges = [(-start, size + start - have) for start, size, have in zip(skipped, sizes, x.shape[2:], strict=True)]
    return aten.constant_pad_nd(x, [edge for pair in reversed(edges) for edge in pair])


@decomposition(aten.convolution_backward.default)
def _convolution_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias_sizes: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    zeros = [0] * (x.ndim - 2)
    stride, padding, dilation = (per_dimension(values, len(zeros)) for values in (stride, padding, dilation))

    def for_input() -> torch.Tensor:
        edges, skipped = (padding, zeros) if transposed or max(stride) == 1 else (zeros, padding)
        whole = aten.convolution(grad, weight, None, stride, edges, dilation, not transposed, zeros, groups)
        return _resized(whole, skipped, x.shape[2:])

    def for_weight() -> torch.Tensor:
        # The batch takes the place of the channels, and the stride that of the dilation.
        image, kernel = (grad, x) if transposed else (x, grad)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        whole = aten.convolution(image, kernel.transpose(0, 1), None, dilation, padding, stride, False, zeros, groups)
        return _resized(whole.transpose(0, 1), zeros, weight.shape[2:])

    if x.numel() == 0:
        found = [lambda: torch.zeros_like(x), lambda: torch.zeros_like(weight)]
    else:
        found = [for_input, for_weight]
    found.append(lambda: grad.sum([0, *range(2, grad.ndim)]))
    return tuple(compute() if is_wanted else None for compute, is_wanted in zip(found, wanted, strict=True))


@decomposition(aten.conv_tbc.default)
def _time_batch_channel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, pad: int = 0) -> torch.Tensor:
    return torch.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)
