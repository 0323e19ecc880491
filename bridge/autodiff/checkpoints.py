"""Running a checkpoint's ops again in the backward program, in place of saving their values."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom
from bridge.autodiff.randomness import draws
from bridge.autodiff.scopes import Scope
from bridge.graph.nodes import example
from bridge.ops.registry import declaration_of


def is_checkpointed(node: fx.Node, forward: Collection[fx.Node]) -> bool:
    """Whether a value stays inside one checkpoint, and can be computed again. Draws and opaque values cannot."""
    call, segment = node.all_input_nodes[0] if node.target is operator.getitem else node, node.meta.get("checkpoint")
    if segment is None or not isinstance(call.target, OpOverload) or draws(call):
        return False
    if is_custom(call.target) and (declaration_of(call.target).operands or declaration_of(call.target).results):
        return False
    return all(user.meta.get("checkpoint") == segment for user in node.users if user in forward)


def _after(value: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    """`value`, but not before `earlier` is known. XLA drops an optimization barrier before it orders the ops."""
    return torch.where(earlier[(0,) * earlier.ndim] < -torch.inf, torch.zeros_like(value), value)


def _is_real(node: fx.Node) -> bool:
    return isinstance(fake := example(node), torch.Tensor) and fake.is_floating_point() and fake.numel() > 0


def extract_with_late_checkpoints(
    nodes: Sequence[fx.Node],
    saved: Sequence[fx.Node],
    cotangents: Sequence[Any],
    results: Any,
    forward: Collection[Any],
) -> fx.Graph:
    """A backward graph in which each checkpoint waits for the gradient to reach it. Else all would run at the start."""
    scope, inputs, places = Scope(), [*saved, *cotangents], {node: k for k, node in enumerate(nodes)}
    values = dict(zip(inputs, scope.inputs(example(inputs)), strict=True))
    reached, latest = set(cotangents), None
    for node in (node for node in nodes if node not in forward and node not in values):
        missing, pending = set(), [node]
        while pending:
            missing.add(step := pending.pop())
            pending += (x for x in step.all_input_nodes if x not in values and x not in missing)
        for step in sorted(missing, key=places.__getitem__):
            read = {x: values[x] for x in step.all_input_nodes}
            if latest and step.meta.get("checkpoint") and step in forward and step.args and step.args[0] in saved:
                read[step.all_input_nodes[0]] = scope.call(_after, read[step.all_input_nodes[0]], latest)
            values[step] = scope.copy(step, read.__getitem__)
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
            latest = values[node] if _is_real(node) else latest
    return scope.finish([values[node] for node in results])
