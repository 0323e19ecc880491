"""Marking the loop of `shots` in the IR, so that a method may run its trips together."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from bridge import ext
from dialects.quantum.ir import ops

SHOTS = "quantum.shots"
"""The attribute of a loop whose trips are independent shots. Its value is their number."""


def mark_shots(graph: fx.Graph) -> None:
    """Give each loop that a `shot_count` steers its attribute, and make that op a plain constant."""
    for node in ext.all_nodes(graph):
        if node.target is ops.shot_count:
            (count,), copy = node.args, next(iter(node.users))
            loop: Any = next(iter(copy.users))
            loop.meta["attributes"] = {SHOTS: count}
            for each in (node, copy):
                each.target, each.args = torch.ops.aten.scalar_tensor.default, (count,)
                each.kwargs = {"dtype": torch.int64}
