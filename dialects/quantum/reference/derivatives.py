"""The ops' derivatives in eager, which PyTorch takes from a plain formula for each op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from bridge import ext
from dialects.quantum.ir.definition import Kernel
from dialects.quantum.ir.register import LIBRARY


def register_derivatives(op: Any, formula: Kernel) -> None:
    """Differentiate `op` as `formula(*draws, **arguments)`: its first result, given the others, with no checks."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.arguments = {
            key: None if torch.is_tensor(value) else value for key, value in ext.bind(op, inputs, {}).items()
        }
        draws = list(output[1:]) if isinstance(output, tuple) else []
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs), *draws)

    def backward(ctx: Any, cotangent: torch.Tensor, *_: Any) -> tuple[Any, ...]:
        saved, wants_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that a tensor passed twice gets each of its two gradients once.
            tensors: Mapping[str, Any] = {
                k: t.view_as(t) for k, t in zip(ctx.arguments, saved, strict=False) if t is not None
            }
            wanted = [key for key, tensor in tensors.items() if tensor.requires_grad]
            result = formula(*saved[len(ctx.arguments) :], **{**ctx.arguments, **tensors})
            found = torch.autograd.grad(
                result, [tensors[key] for key in wanted], cotangent, create_graph=wants_graph, allow_unused=True
            )
        gradients = dict(zip(wanted, found, strict=True))
        return tuple(
            gradients.get(key, [None] * len(needs) if isinstance(needs, list) else None)
            for key, needs in zip(ctx.arguments, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(op, backward, setup_context=remember, lib=LIBRARY)
