"""Backward ops that have no decomposition, found by differentiating the decomposition of their forward op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import decompositions
from bridge.lowering.rules import recurrent, resampling
from bridge.lowering.rules.common import aten
from bridge.lowering.table import decomposition

Forward = Callable[..., Tensor]


def _pulled_back(forward: Forward, grad: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, grad, materialize_grads=True)


def _forward(name: str) -> Forward:
    return lambda *args: decompositions()[getattr(aten, name).default](*args)


def _resize_backward(forward: Forward, grad: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    return _pulled_back(lambda x: forward(x, counts, *options), grad, grad.new_zeros(shape))[0]


_RESIZES = [
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]
for _name, _resize in ({name: _forward(name) for name in _RESIZES} | resampling.ANTIALIASED).items():
    decomposition(getattr(aten, f"{_name}_backward").default)(functools.partial(_resize_backward, _resize))


def _first_input_backward(forward: Forward, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _pulled_back(lambda x: forward(x, *options), grad, x)[0]


for _name in ("replication_pad1d", "replication_pad2d", "replication_pad3d"):
    decomposition(getattr(aten, f"{_name}_backward").default)(functools.partial(_first_input_backward, _forward(_name)))


@decomposition(aten.multi_margin_loss_backward.default)
def _margin_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return _first_input_backward(_forward("multi_margin_loss"), grad, x, *options)


@decomposition(aten.multilabel_margin_loss_backward.default)
def _multilabel_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor) -> Tensor:
    return _pulled_back(lambda x: _forward("multilabel_margin_loss_forward")(x, target, reduction)[0], grad, x)[0]


def _adaptive_average_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _first_input_backward(resampling.adaptive_average, grad, x, grad.shape[-rank:])


def _grid_backward(forward: Forward, grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> list[Tensor | None]:
    *modes, (wants_input, _) = options
    for_input, for_grid = _pulled_back(lambda x, grid: forward(x, grid, *modes), grad, x, grid)
    return [for_input if wants_input else None, for_grid]


decomposition(aten._adaptive_avg_pool2d_backward.default)(functools.partial(_adaptive_average_backward, 2))
decomposition(aten._adaptive_avg_pool3d_backward.default)(functools.partial(_adaptive_average_backward, 3))
decomposition(aten.grid_sampler_2d_backward.default)(functools.partial(_grid_backward, _forward("grid_sampler_2d")))
decomposition(aten.grid_sampler_3d_backward.default)(functools.partial(_grid_backward, resampling.sample_volume))


@decomposition(aten._cdist_backward.default)
def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    whole = a.expand(*grad.shape[:-1], a.shape[-1])
    return _pulled_back(lambda a: torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1), grad, whole)[0]


@decomposition(aten._pdist_backward.default)
def _pairwise_distances_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _pulled_back(lambda x: torch.linalg.vector_norm(x[first] - x[second], p, -1), grad, x)[0]


@decomposition(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Sequence[Tensor]:
    return _pulled_back(lambda v, g: v * (g / torch.norm_except_dim(v, 2, dim)), grad, v, g)


@decomposition(aten.mkldnn_rnn_layer_backward.default)
def _lstm_backward(*arguments: Any) -> Sequence[Tensor]:
    inputs, results, grads = arguments[:7], arguments[7:10], arguments[10:13]
    reverse, has_biases = arguments[13], arguments[17]
    given = [torch.zeros_like(y) if grad is None else grad for y, grad in zip(results, grads, strict=True)]

    def flat(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors])

    return _pulled_back(lambda *leaves: flat(recurrent.lstm(leaves, reverse, has_biases)), flat(given), *inputs)
