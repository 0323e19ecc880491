"""Batch and instance norms update their running statistics, though most of their schemas say nothing of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from bridge.ops.definition import bind

aten = torch.ops.aten
_SWITCHES = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten._native_batch_norm_legit.default: "training",
    aten.instance_norm.default: "use_input_stats",
}
STATISTICS = ("running_mean", "running_var")


def updates_statistics(node: fx.Node) -> bool:
    op: Any = node.target
    if op not in _SWITCHES:
        return False
    arguments = bind(op, node.args, node.kwargs)
    return bool(arguments[_SWITCHES[op]]) and any(arguments[name] is not None for name in STATISTICS)


def without_statistics(op: Any) -> Any:
    """The op that normalises in the same way, and takes None for the statistics."""
    return aten.native_batch_norm.default if op is aten._native_batch_norm_legit.default else op


def updated(op: Any, name: str, old: torch.Tensor, x: torch.Tensor, momentum: float) -> torch.Tensor:
    """The statistic `name` after the batch `x`."""
    each_instance = op is aten.instance_norm.default
    dims = [*([] if each_instance else [0]), *range(2, x.ndim)]
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    seen = x.mean(dims) if name == "running_mean" else x.var(dims)
    return (old * (1 - momentum) + (seen.mean(0) if each_instance else seen) * momentum).to(old.dtype)
