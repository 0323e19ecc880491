"""How a dialect's lowering learns that its state is to be split over devices, and says along which dimension."""

from __future__ import annotations

from torch_mlir import ir

from bridge import hlo

DEVICES = "bridge.devices"  # On the module: how many devices share each large value.
SPLIT = "bridge.split"  # On a reshape that changes nothing: the dimension along which its value is split.


def device_count(module: ir.Operation) -> int:
    """Return over how many devices a `lower` pass should split its state: 1, unless on `Mesh(split="state")`."""
    return module.attributes[DEVICES].value if DEVICES in module.attributes else 1


def split_over_devices(x: hlo.Tensor, dim: int) -> hlo.Tensor:
    """Mark `x` so that each device holds an equal stretch along `dim`. XLA's partitioner works out the rest."""
    return hlo.create("reshape", x.type, [x], **{SPLIT: dim})
