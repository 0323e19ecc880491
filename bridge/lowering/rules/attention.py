"""The fused attention kernel of PyTorch's CPU backend, and its gradient."""

from __future__ import annotations

import math

import torch

from bridge.lowering.rules.common import aten, wide
from bridge.lowering.table import decomposition


def _for_each_head(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """In grouped-query attention, several heads share a key and a value."""
    sharing = query.shape[1] // x.shape[1]
    return (x if sharing == 1 else x.repeat_interleave(sharing, 1)).to(wide(x.dtype))


def _scale(query: torch.Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    query: torch.Tensor, key: torch.Tensor, is_causal: bool, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    scores = query.to(wide(query.dtype)) @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        scores = torch.where(torch.arange(key.shape[2]) > torch.arange(query.shape[2])[:, None], -math.inf, scores)
    return scores if mask is None else scores + mask


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's own decomposition returns the weights where the kernel returns their log-sum-exp."""
    scores = _scores(query, key, is_causal, attn_mask, scale)
    peak = scores.amax(-1, keepdim=True)
    is_masked = peak == -math.inf  # A query that may see no key gives zeros.
    peak = torch.where(is_masked, 0, peak)
    weights = (scores - peak).exp()
    total = torch.where(is_masked, 1, weights.sum(-1, keepdim=True))
    return (weights @ _for_each_head(value, query) / total).to(query.dtype), (peak + total.log()).squeeze(-1)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    log_sum_exp: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, ...]:
    weights = (_scores(query, key, is_causal, attn_mask, scale) - log_sum_exp.unsqueeze(-1)).exp()
    grad = grad.to(weights.dtype)
    for_weights = grad @ _for_each_head(value, query).mT
    for_scores = weights * (for_weights - (grad * result).sum(-1, keepdim=True)) * _scale(query, scale)
    shared = for_scores.mT @ query.to(weights.dtype), weights.mT @ grad
    found = for_scores @ _for_each_head(key, query), *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared)
    return tuple(x.to(query.dtype) for x in found)
