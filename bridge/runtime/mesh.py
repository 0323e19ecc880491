"""The targets that run on JAX's own devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ops.splitting import DEVICES

_SPLITS = ("batch", "state")


class Mesh:
    """A target: these JAX devices, or else all of them.

    Each holds its share of the inputs' first dimension, or with `split="state"` of a dialect's state.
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
        return self.split == "state" and len(self.devices) > 1

    def announced_in(self, module: ir.Operation) -> ir.Operation:
        """A copy that tells the dialects' lowerings over how many devices to split their state."""
        module = module.clone(ip=False).operation
        module.attributes[DEVICES] = hlo.attribute(len(self.devices))
        return module


def mesh_of(target: object) -> Mesh | None:
    if target != "cuda":
        return target if isinstance(target, Mesh) else None
    try:
        return Mesh(jax.local_devices(backend="cuda")[:1])
    except RuntimeError:
        fix = 'use the cpu target, or on a machine with an NVIDIA GPU install the extra: pip install ".[cuda]"'
        raise BridgeError("the cuda target needs a GPU, and JAX finds none", fix=fix) from None
