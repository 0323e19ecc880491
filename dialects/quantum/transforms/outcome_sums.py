"""A warning for `a + b` on the outcomes of measurements. They are bools, so that is `or`, and not their parity."""

from __future__ import annotations

import torch
from torch import fx

from bridge import BridgeWarning, ext
from dialects.quantum.ir import ops

_SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


def warn_of_sums(graph: fx.Graph) -> None:
    """Warn at each sum of bool tensors in a program that measures."""
    nodes = list(ext.all_nodes(graph))
    for node in nodes if any(node.target is ops.measure for node in nodes) else ():
        if node.target in _SUMS and ext.example(node).dtype is torch.bool:
            message = "outcomes are bools, so + is `or`: write ^ for their parity, | for `or`, or .long() to count"
            ext.warn(message, BridgeWarning, node.meta["line"])
