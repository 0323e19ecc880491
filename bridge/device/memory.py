"""The device's kernels that compute nothing: allocation, views and copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge.adapters import torch_device
from bridge.adapters.torch import OpOverload
from bridge.backends.placement import on_device, on_host, registration
from bridge.errors import BridgeError

aten = torch.ops.aten
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


def require_index(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise BridgeError(f"there is no device {device}", fix=f"use {device.type}:0")


def _placed(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    require_index(device)
    # Autograd's own thread for the device exists only if no backward pass came before the registration.
    torch.autograd.set_multithreading_enabled(False)
    return on_device(tensor)


def _allocating(op: OpOverload, *args: Any, device: torch.device | None = None, **kwargs: Any) -> torch.Tensor:
    return _placed(op(*args, device="cpu", **kwargs), device)


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    on_host(target).copy_(on_host(source))
    return target


def _to_copy(x: torch.Tensor, *, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    """PyTorch's own kernel would ask for pinned memory if the copy need not block."""
    device = device or x.device
    copy = aten._to_copy.default(on_host(x), device=on_host(device), **kwargs)
    return copy if on_host(device) == device else _placed(copy, device)


def _reserve(tensor: torch.Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int]) -> None:
    last = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    needed = (last + 1) * tensor.element_size()
    if all(size) and needed > storage.nbytes():
        torch_device.grow_storage(storage, needed)


def _set(tensor: torch.Tensor, storage: Any, offset: int = 0, size: Any = None, stride: Any = ()) -> torch.Tensor:
    assert registration.device is not None
    storage = storage.untyped()
    if storage.device.type == "cpu":
        storage = torch_device.device_storage(storage, registration.device)
    size = [storage.nbytes() // tensor.element_size()] if size is None else size
    stride = stride or torch.empty(size, device="meta").stride()
    _reserve(tensor, storage, offset, size, stride)
    return torch_device.run_cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, offset, size, stride)


def resize(tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, stride)


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    **{op: functools.partial(_allocating, op) for op in (aten.empty.memory_format, aten.empty_strided.default)},
    **{
        op: functools.partial(torch_device.run_cpu_kernel, op)
        for op in (*(getattr(aten, name).default for name in _VIEWS), aten.is_set_to.default)
    },
    aten.copy_.default: _copy,
    aten._to_copy.default: _to_copy,
    aten.resize_.default: resize,
    aten.set_.default: lambda x: _set(x, torch.UntypedStorage()),
    aten.set_.source_Storage: _set,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Tensor: lambda x, y: _set(x, y.untyped_storage(), y.storage_offset(), y.shape, y.stride()),
    aten._local_scalar_dense.default: lambda x: on_host(x).item(),
    aten.record_stream.default: lambda x, stream: None,
}
