"""Results that depend on a tensor that requires a gradient must not pass for constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from bridge.errors import BridgeError


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[Any], *inputs: torch.Tensor) -> Any:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        raise BridgeError("a compiled program has no gradient", fix="call the uncompiled function to differentiate it")


def refusing_gradients(results: list[Any], inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _NoGradient.apply(results, *inputs)
    return results
