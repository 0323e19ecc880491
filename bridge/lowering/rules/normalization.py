"""Normalization, where PyTorch's own decompositions do not serve."""

from __future__ import annotations

from typing import Any

import torch

from bridge.lowering.rules.common import aten
from bridge.lowering.table import decomposition


@decomposition(aten._native_batch_norm_legit.default)
def _batch_norm(x: torch.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float) -> Any:
    """Its schema says that it writes the running statistics, but it does so only in training."""
    if training:
        return NotImplemented
    return aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, False, *rest)[:3]
