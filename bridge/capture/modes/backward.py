"""`backward()` inside a program, which writes the `.grad` of the parameters that it reaches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.adapters.torch import pytree
from bridge.capture.context import Asks, AutogradQuestion, context
from bridge.capture.modes.derivatives import autograd_grad
from bridge.errors import BridgeError

_ELSEWHERE = "use torch.autograd.grad or torch.func.grad, or call backward() on the program's result"


def _leaves_of(results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that autograd would accumulate gradients into."""
    leaves = [y for y in results if y.is_leaf]
    pending: list[Any] = [y.grad_fn for y in results]
    seen: set[Any] = {None}
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            leaves += [function.variable] if hasattr(function, "variable") else []
            pending += (source for source, _ in function.next_functions)
    return leaves


def backward(
    tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    """`torch.autograd.backward`. A parameter with no part in the result keeps its `.grad`, as in eager."""
    notes, results = context.notes, pytree.tree_leaves(tensors)
    if context.monitor is None or context.depth:
        raise BridgeError("backward() cannot be captured inside a branch or a loop", fix=_ELSEWHERE)
    if not notes.marks_transforms or context.monitor.reads.asks_autograd < Asks.HISTORY:
        raise AutogradQuestion(Asks.HISTORY, needs_marks=True)
    if not all(y.requires_grad for y in results):
        raise BridgeError("backward() is called on a tensor that requires no gradient", fix="leave gradients on")
    notes.has_backward = True
    context.monitor.follow({"grad"})
    weights: Any = context.fakes
    leaves = {id(leaf): leaf for leaf in _leaves_of(results)}
    if inputs is not None:
        wanted = [weights.fakes.get(id(x), x) for x in pytree.tree_leaves(inputs)]
        leaves = {id(x): x for x in wanted if id(x) in leaves or not x.is_leaf}
    owners = weights.owners(leaves.values())
    if not all(owner is not None and owner.is_leaf for owner in owners):
        raise BridgeError("backward() reaches a tensor that is no parameter, such as an argument", fix=_ELSEWHERE)
    if not leaves:
        return
    gradients = autograd_grad(results, list(leaves.values()), grad_tensors, create_graph=create_graph)
    with torch.set_grad_enabled(create_graph):
        for owner, gradient in zip(owners, gradients, strict=True):
            if owner.grad is None or create_graph:
                owner.grad = gradient if owner.grad is None else owner.grad + gradient
            else:
                weights.get(id(owner.grad), owner.grad).add_(gradient)


def tensor_backward(tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    """`Tensor.backward`."""
    backward(tensor, gradient, **options)
