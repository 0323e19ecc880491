"""Tensors to JAX's devices and back: by DLPack where both can reach the memory, and else through the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from bridge.adapters.torch_deferred import Deferred
from bridge.ir.dtypes import to_numpy
from bridge.runtime.alignment import ALIGNMENT

_TORCH_TYPES = {"cpu": "cpu", "gpu": "cuda"}
"""PyTorch's name for each of JAX's platforms that it shares memory with."""


def _can_share(device: torch.device, sharding: Any) -> bool:
    return _TORCH_TYPES.get(next(iter(sharding.device_set)).platform) == device.type


@contextlib.contextmanager
def exchanging_with(device: torch.device) -> Iterator[None]:
    """DLPack orders PyTorch's current stream and XLA's on each tensor that crosses, but only on the current device."""
    with jax.enable_x64(True), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if torch.cuda.is_initialized():
            # XLA may reuse the memory of an earlier result that PyTorch has freed, but is still to read.
            torch.cuda.synchronize()
        yield


def _same(array: jax.Array) -> jax.Array:
    return array


def _resharded(array: jax.Array, sharding: Any) -> jax.Array:
    # Across processes, `device_put` does not take every sharding that the partitioner chooses.
    is_there = array.sharding.is_equivalent_to(sharding, array.ndim)
    return array if is_there else jax.jit(_same, out_shardings=sharding)(array)


def to_jax(tensor: torch.Tensor, sharding: Any) -> jax.Array:
    if isinstance(tensor, Deferred):
        return _resharded(tensor.held, sharding)
    if not (_can_share(tensor.device, sharding) and sharding.is_fully_addressable and tensor.numel()):
        array = to_numpy(tensor.cpu())
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)
    # The two views give a dimension of size 1 the stride that XLA expects.
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(tensor.shape)
    return jax.device_put(jax.dlpack.from_dlpack(plain.clone() if plain.data_ptr() % ALIGNMENT else plain), sharding)


def to_torch(array: jax.Array, dtype: torch.dtype, device: torch.device, mesh: jax.sharding.Mesh) -> torch.Tensor:
    if not (array.is_fully_replicated or array.is_fully_addressable):
        array = _resharded(array, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    if array.is_fully_replicated and _can_share(device, array.sharding):
        return torch.from_dlpack(array.addressable_data(0)).to(device)
    # As bytes, since PyTorch does not take NumPy's bfloat16.
    return torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).view(dtype).view(array.shape).to(device)
