"""How a circuit's state moves with its parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dialects.quantum import functions


def metric_tensor(fn: Callable[..., functions.Register]) -> Callable[..., torch.Tensor]:
    """Return a function that gives the Fubini-Study metric, Re(⟨∂i ψ|∂j ψ⟩ - ⟨∂i ψ|ψ⟩⟨ψ|∂j ψ⟩), of `fn(theta, *args)`.

    `fn` returns a register. The result has the shape of `theta` twice, behind the register's batch size. It is the
    whole matrix, so it takes a few states for each element of `theta`.
    """

    def metric(theta: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        def parts(angles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            state = functions.state(fn(angles, *args, **kwargs))
            return torch.cat([state.real, state.imag], -1), torch.cat([-state.imag, state.real], -1)

        theta = torch.as_tensor(theta)
        slopes, turned = torch.func.jacfwd(parts, has_aux=True)(theta)
        slopes = slopes.reshape(*turned.shape, theta.numel())
        phases = turned[..., None, :] @ slopes  # ⟨ψ|∂ψ⟩ is imaginary, since the norm is fixed.
        return (slopes.mT @ slopes - phases.mT @ phases).reshape((*turned.shape[:-1], *theta.shape, *theta.shape))

    return metric
