"""Weights as the bytes of a safetensors file."""

from __future__ import annotations

from collections.abc import Mapping

import safetensors
import safetensors.torch
import torch

from bridge.errors import summary
from bridge.ir.dtypes import describe
from bridge.runtime.executable import Parameter
from bridge.saving.archive import WEIGHTS, damaged


def packed(weights: Mapping[str, torch.Tensor]) -> bytes:
    # The format has no complex128, and refuses tensors that share memory.
    stored = {}
    for name, weight in weights.items():
        copy = weight.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        stored[name] = torch.view_as_real(copy) if copy.is_complex() else copy
    return safetensors.torch.save(stored)


def unpacked(data: bytes, wanted: Mapping[str, Parameter], path: str) -> dict[str, torch.Tensor]:
    """A tensor for each of `wanted`, in that order."""
    try:
        stored = safetensors.torch.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(path, f"{WEIGHTS} cannot be read ({summary(error)})") from None
    weights = {}
    for name, parameter in wanted.items():
        is_paired = parameter.dtype.is_complex
        kind = ((*parameter.shape, 2), parameter.dtype.to_real()) if is_paired else (parameter.shape, parameter.dtype)
        if name not in stored or (tuple(stored[name].shape), stored[name].dtype) != kind:
            raise damaged(path, f"it has no weight {name} of type {describe(parameter.shape, parameter.dtype)}")
        weight = stored.pop(name).clone()  # In PyTorch's own memory, which is aligned as XLA wants it.
        weights[name] = torch.view_as_complex(weight) if is_paired else weight
    return weights
