"""Tensors on the registered device. Their bytes lie in host memory, so every target reads them without a copy."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridge.adapters import torch_device
from bridge.adapters.torch import pytree
from bridge.adapters.torch_deferred import Deferred
from bridge.errors import BridgeError


@dataclasses.dataclass
class _Registration:
    device: torch.device | None = None
    target: str = "cpu"


registration = _Registration()
_CPU = torch.device("cpu")


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device == registration.device


def on_host(value: Any) -> Any:
    """A device tensor as a CPU tensor on the same memory, the device as the CPU, and anything else as it is."""
    if isinstance(value, torch.device):
        return _CPU if registration.device and value.type == registration.device.type else value
    return torch_device.host_view(value) if is_on_device(value) else value


def on_device(value: Any) -> Any:
    """A CPU tensor that nothing else uses as a device tensor on the same memory."""
    assert registration.device is not None
    if not isinstance(value, torch.Tensor) or not value.is_cpu or isinstance(value, Deferred):
        return value
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        raise BridgeError(f"the device {registration.device.type} has only dense tensors", fix="do this on the CPU")
    return torch_device.device_view(value, registration.device)


class Placed:
    """An executable that also takes device tensors. If it gets any, its results are on the device."""

    def __init__(self, executable: Any) -> None:
        self._executable = executable

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_executable"), name)

    def __call__(self, tensors: Sequence[torch.Tensor], *seed: Any) -> list[Any]:
        if registration.device is None or not any(map(is_on_device, tensors)):
            return self._executable(tensors, *seed)
        views = [on_host(tensor) for tensor in tensors]
        with torch_device.sharing_versions(tensors, views):
            return [on_device(result) for result in self._executable(views, *seed)]


def together(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> Sequence[torch.Tensor]:
    """All gradients come back on the device, so a CPU input that wants one is moved there, where autograd sees it."""
    device = next((x.device for x in tensors if _is_elsewhere(x)), None)
    if device is None:
        return tensors
    return [x.to(device) if x.requires_grad and k not in written else x for k, x in enumerate(tensors)]


def _is_elsewhere(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and (value.is_cuda or is_on_device(value))


def for_capture(value: Any) -> Any:
    """`on_host`, and a CUDA tensor as a copy on the CPU."""
    return value.detach().cpu() if isinstance(value, torch.Tensor) and value.is_cuda else on_host(value)


class _DevicesAsCpu(TorchFunctionMode):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", None) in self.names:
            return args[0]

        def moved(value: Any) -> Any:
            is_named = isinstance(value, str | torch.device) and str(value).partition(":")[0] in self.names
            return _CPU if is_named else value

        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = moved(kwargs["device"])
        return func(*(pytree.tree_map(moved, args) if func is torch.Tensor.to else args), **kwargs)


def capturing_on_host(inputs: Any = ()) -> contextlib.AbstractContextManager[Any]:
    """A program is captured as for the CPU: meanwhile, the names of other devices stand for the CPU's."""
    names = {x.device.type for x in pytree.tree_leaves(inputs) if _is_elsewhere(x)}
    names |= {registration.device.type} if registration.device else set()
    names |= {"cuda"} if torch.cuda.is_initialized() else set()
    return _DevicesAsCpu(names) if names else contextlib.nullcontext()
