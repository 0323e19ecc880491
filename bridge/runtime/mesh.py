"""`bridge.Mesh`. Pickles name this module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ops.splitting import DEVICES
from bridge.support.lazy import LazyModule

if TYPE_CHECKING:
    import jax
else:
    jax = LazyModule("jax")

_SPLITS = ("batch", "state")


class Mesh:
    """A target: these JAX devices, or else all of them.

    Each holds its share of the inputs' first dimension, or with `split="state"` of a dialect's state.
    Raises `BridgeError` unless the devices are distinct, of one platform, and include one of this process.
    """

    def __init__(self, devices: Sequence[Any] | None = None, *, split: str = "batch") -> None:
        given = jax.devices() if devices is None else devices
        is_valid = isinstance(given, list | tuple) and all(isinstance(device, jax.Device) for device in given)
        if not is_valid or len({device.platform for device in given}) != 1 or len(set(given)) != len(given):
            raise BridgeError("a mesh takes distinct JAX devices of one kind", fix="pass some of jax.devices()")
        if all(device.process_index != jax.process_index() for device in given):
            raise BridgeError("the mesh has no device of this process", fix="include one of jax.local_devices()")
        if split not in _SPLITS:
            raise BridgeError(f"a mesh cannot split {split!r}", fix=f"use one of {', '.join(_SPLITS)}")
        self.devices, self.split = tuple(given), split

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self

    @property
    def splits_state(self) -> bool:
        """Whether a dialect's state is split over more than one device."""
        return self.split == "state" and len(self.devices) > 1

    def announced_in(self, module: ir.Operation) -> ir.Operation:
        """A copy that tells the dialects' lowerings over how many devices to split their state."""
        module = module.clone(ip=False).operation
        module.attributes[DEVICES] = hlo.attribute(len(self.devices))
        return module
