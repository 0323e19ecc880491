"""Weights in the safetensors format."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import safetensors
import safetensors.torch
import torch

from bridge.ir.dtypes import describe
from bridge.runtime.executable import Parameter


def serialize(
    weights: Mapping[str, torch.Tensor], paired: Collection[torch.dtype], metadata: dict[str, str] | None = None
) -> bytes:
    """A safetensors file. Weights of a `paired` dtype become real, with a last dimension of 2."""
    copies = {
        name: weight.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        for name, weight in weights.items()
    }
    return safetensors.torch.save(
        {name: torch.view_as_real(w) if w.dtype in paired else w for name, w in copies.items()}, metadata
    )


def take_weights(stored: dict[str, torch.Tensor], wanted: Mapping[str, Parameter]) -> dict[str, torch.Tensor]:
    """Move each of `wanted` out of a file's tensors. Raises a `LookupError` that describes one which is not there."""
    weights = {}
    for name, parameter in wanted.items():
        # A copy is aligned as XLA wants it, and stays as it is if the file changes.
        weight = stored.pop(name).clone() if name in stored else None
        shape, dtype = parameter.shape, parameter.dtype
        if weight is not None and dtype.is_complex and (weight.shape, weight.dtype) == ((*shape, 2), dtype.to_real()):
            weight = torch.view_as_complex(weight)
        if weight is None or (weight.shape, weight.dtype) != (shape, dtype):
            raise LookupError(f"no weight {name} of type {describe(shape, dtype)}")
        weights[name] = weight
    return weights
