"""`associative_scan` as one loop. On the CPU, PyTorch's own is unrolled before capture sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from bridge.adapters.torch import pytree
from bridge.capture.control_flow import for_loop
from bridge.errors import BridgeError

Tree = TypeVar("Tree")


def associative_scan(combine: Callable[[Tree, Tree], Tree], xs: Tree, dim: int = 0, reverse: bool = False) -> Tree:
    """Along `dim` of a pytree of tensors: `x0`, `combine(x0, x1)`, `combine(combine(x0, x1), x2)` and so on."""
    leaves, spec = pytree.tree_flatten(xs)
    if not leaves or not all(isinstance(x, torch.Tensor) and -x.ndim <= dim < x.ndim for x in leaves):
        raise BridgeError(f"associative_scan needs tensors that have a dimension {dim}", fix="check xs and dim")
    stacks = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    length = stacks[0].shape[0]
    if any(stack.shape[0] != length for stack in stacks):
        raise BridgeError(f"the tensors of associative_scan differ in dimension {dim}", fix="give them one length")
    if isinstance(length, int) and length < 2:
        return pytree.tree_map(torch.clone, xs)

    def row(tensors: list[torch.Tensor], position: torch.Tensor) -> Tree:
        return pytree.tree_unflatten([x.index_select(0, position).squeeze(0) for x in tensors], spec)

    def step(i: torch.Tensor, carry: tuple[Tree, list[torch.Tensor]]) -> tuple[Tree, list[torch.Tensor]]:
        position = torch.ones(1, dtype=torch.int64) + i
        total = combine(carry[0], row(stacks, position))
        pairs = zip(carry[1], spec.flatten_up_to(total), strict=False)
        return total, [totals.index_put((position,), new.to(totals.dtype)) for totals, new in pairs]

    _, totals = for_loop(length - 1, step, (row(stacks, torch.zeros(1, dtype=torch.int64)), stacks))
    results = [x.movedim(0, dim) for x in totals]
    return pytree.tree_unflatten([x.flip(dim) if reverse else x for x in results], spec)
