"""`register_device`, and the module that it adds to torch."""

from __future__ import annotations

import contextlib
import copy
import functools
import keyword
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from bridge.adapters import torch_device
from bridge.adapters.torch import OpOverload, is_composite
from bridge.backends.placement import is_on_device, registration
from bridge.device.eager import Dispatcher, Statistics
from bridge.device.memory import KERNELS, require_index
from bridge.errors import BridgeError
from bridge.targets import resolve_target

aten = torch.ops.aten
# PyTorch's device-independent kernels for these would ask for an op that only C++ devices have, or fill a blank.
_WHOLE = (
    aten.convolution.default,
    aten._convolution.default,
    aten.convolution_backward.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.index_put_.default,
    aten.index_put.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.cholesky_solve.default,
)
_libraries: list[torch.library.Library] = []  # A library's kernels go when it does.


class DeviceModule(types.ModuleType):
    """`torch.<name>`. There is one device, it runs each op before returning, and its generator is the CPU's."""

    def __init__(self, name: str, dispatcher: Dispatcher) -> None:
        super().__init__(f"torch.{name}", DeviceModule.__doc__)
        self._name, self._dispatcher = name, dispatcher

    def statistics(self) -> Statistics:
        return copy.deepcopy(self._dispatcher.statistics)

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        require_index(torch.device(self._name, device) if isinstance(device, int) else device and torch.device(device))

    def device(self, device: Any) -> contextlib.AbstractContextManager[None]:
        self.set_device(device)
        return contextlib.nullcontext()

    def synchronize(self, device: Any = None) -> None:
        self.set_device(device)

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        """None, so that autocast says that it is off."""
        return []

    def _is_in_bad_fork(self) -> bool:
        return False


def _require_free(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z_]*", name) or keyword.iskeyword(name):
        raise BridgeError(
            f"{name!r} is not a name for a device", fix="use small letters and underscores; torch takes no others"
        )
    if (taken := torch_device.taken_name()) is not None:
        cause = f"this process has the device {taken} already, and PyTorch has room for only one"
        raise BridgeError(cause, fix=f"use {taken}, or start another process")
    owners = (torch, torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence)
    is_taken = any(hasattr(owner, attribute) for owner in owners for attribute in (name, f"is_{name}"))
    with contextlib.suppress(RuntimeError):
        is_taken = bool(torch.device(name))
    if is_taken:
        raise BridgeError(f"PyTorch already uses the name {name}", fix="choose another")


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """In the steps that the CPU takes, so that a seed gives the same mask."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    noise = torch.empty_like(x).bernoulli_(1 - p)
    return x * (noise / (1 - p) if p < 1 else noise), noise.bool()


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and not (a != b).any().item()


def _can_swap_data(*tensors: torch.Tensor) -> bool:
    return all(x.layout is torch.strided and not x.is_quantized and (x.is_cpu or is_on_device(x)) for x in tensors)


def _register_kernels(dispatcher: Dispatcher) -> None:
    ours, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    computing = [op for op in torch_device.aten_ops_with_cpu_kernels() if not op.is_view and not is_composite(op)]
    kernels: dict[OpOverload, Callable[..., Any]] = {
        op: functools.partial(dispatcher.run, op) for op in (*computing, *_WHOLE)
    }
    kernels |= KERNELS | {aten.native_dropout.default: _dropout, aten.equal.default: _equal}
    for op, kernel in kernels.items():
        ours.impl(op, torch_device.unseen_by_dynamo(kernel), torch_device.KEY)
    everything.fallback(torch_device.unseen_by_dynamo(dispatcher.run), torch_device.KEY)
    # Otherwise Module.to would make new parameters, and so untie those that are tied.
    for key in (torch_device.KEY, f"Autograd{torch_device.KEY}"):
        ours.impl(aten._has_compatible_shallow_copy_type.default, torch_device.unseen_by_dynamo(_can_swap_data), key)
    # A DataLoader pins memory as soon as there is a device. This one reads any host memory.
    ours.impl(aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU")
    _libraries.extend((ours, everything))


def _restore(storage: Any, location: str) -> Any:
    assert registration.device is not None
    if location.partition(":")[0] != registration.device.type:
        return None
    require_index(torch.device(location))
    return torch_device.device_storage(storage, registration.device)


def register_device(name: str = "hlo", *, target: str = "cpu", allow_fallback: bool = True) -> torch.device:
    """Make `torch.device(name)` usable, with its ops running on `target`. A process can have one such device.

    An op that the target cannot run goes to the CPU with a `FallbackWarning`, or raises if that is not allowed.
    """
    resolve_target(target)
    known = registration.device
    if known is not None and name == known.type:
        module = getattr(torch, name)
        if (target, allow_fallback) == (registration.target, module._dispatcher.allow_fallback):
            return known
    _require_free(name)
    dispatcher = Dispatcher(allow_fallback)
    torch_device.claim_device(name, DeviceModule(name, dispatcher))
    registration.device, registration.target = torch.device(name, 0), target
    _register_kernels(dispatcher)
    torch.serialization.register_package(11, lambda storage: None, _restore)
    return registration.device
