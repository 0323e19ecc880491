"""Batch and instance norms update their running statistics, though most of their schemas say nothing of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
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


def _with_cumulative_average(module: Any, input: torch.Tensor) -> torch.Tensor:
    """With a momentum of 1, the module leaves the batch's own statistics in its buffers."""
    before = [getattr(module, name).clone() for name in STATISTICS]
    vars(module)["momentum"] = 1.0
    try:
        result = type(module).forward(module, input)
    finally:
        vars(module)["momentum"] = None
    with torch.no_grad():
        for name, old in zip(STATISTICS, before, strict=True):
            seen = getattr(module, name)
            seen.copy_(old + (seen - old) / module.num_batches_tracked)
    return result


@contextlib.contextmanager
def cumulative_averages(modules: Sequence[Any]) -> Iterator[None]:
    """For capture. With `momentum=None`, a batch norm's own `forward` would read its count of batches into Python."""
    norms = [m for m in modules if type(m).forward is torch.nn.BatchNorm1d.forward and "forward" not in vars(m)]
    norms = [m for m in norms if m.momentum is None and m.training and m.track_running_stats]
    for module in norms:
        vars(module)["forward"] = functools.partial(_with_cumulative_average, module)
    try:
        yield
    finally:
        for module in norms:
            vars(module).pop("forward", None)
