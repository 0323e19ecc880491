"""Leaving to PyTorch the nodes whose meaning a capture would lose, and compiling the pieces between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from bridge.adapters.torch import pytree
from bridge.dynamo.nodes import fake_of, higher_order_name, region_of, warn_of_fallback
from bridge.graph.regions import region_ops

_COMPILED = ("scan", "map_impl", "associative_scan", "tag_activation_checkpoint")
"""The higher-order ops that capture rewrites in other ops."""


def _why_left(node: fx.Node) -> str | None:
    name = higher_order_name(node)
    if name == "autograd_function_apply":
        needs_grad = any(getattr(x, "requires_grad", False) for x in pytree.tree_leaves(fake_of(node)))
        return "a torch.autograd.Function, for the sake of its own backward" if needs_grad else None
    if name not in (None, *_COMPILED) and node.target not in region_ops:
        return f"the higher-order op {name}"
    inner = (step for region in filter(None, map(region_of, node.all_input_nodes)) for step in region.graph.nodes)
    return next(filter(None, map(_why_left, inner)), None)


def _uses_autograd_inside(node: fx.Node) -> bool:
    """Such a graph needs PyTorch's own tape from end to end."""
    name = getattr(node.target, "__name__", "")
    is_method = node.op == "call_method" and node.target in ("register_hook", "requires_grad_", "retain_grad")
    return (
        is_method or node.target is torch.autograd.grad or name in ("_grad_increment_nesting", "_jvp_increment_nesting")
    )


class _Piece(torch.nn.Module):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = run


def compile_in_pieces(module: fx.GraphModule, compile: Callable[[fx.GraphModule], Any]) -> Callable[..., Any]:
    for node in filter(_uses_autograd_inside, module.graph.nodes):
        warn_of_fallback("this graph uses autograd inside itself, so it runs in eager PyTorch", [node])
        return module.forward
    left = {node: reason for node in module.graph.nodes if (reason := _why_left(node))}
    if not left:
        return compile(module)
    numbers, count = {}, 0
    for node in module.graph.nodes:
        numbers[node] = count + (node in left)
        count += 2 * (node in left)
    for node, reason in left.items():
        warn_of_fallback(f"{reason}: not compiled, so run in eager PyTorch", [node])
        # A result that is a tuple cannot enter a compiled piece, so it is taken apart beside its node.
        if isinstance(fake_of(node), list | tuple):
            numbers.update(dict.fromkeys(node.users, numbers[node]))
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for name, piece in list(whole.named_children()):
        if name.startswith("submod_") and int(name.removeprefix("submod_")) % 2 == 0:
            setattr(whole, name, _Piece(compile(piece)))  # type: ignore[arg-type]
    return whole.forward
