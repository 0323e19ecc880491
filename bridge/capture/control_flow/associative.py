"""Associative scans as one loop, so that their IR does not grow with their length."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from bridge.adapters.torch import is_transforming, pytree
from bridge.adapters.torch_scan import combining_rows, replacing_tree_scan, unrolled_tree_scan
from bridge.capture.context import is_capturing
from bridge.capture.control_flow.closure_conversion import rehearse
from bridge.capture.control_flow.primitives import for_loop
from bridge.errors import BridgeError

Tree = TypeVar("Tree")
Stacks = list[Tensor]
Combine = Callable[..., Any]
"""Takes the leaves of the earlier rows and then those of the later rows, each stacked along dimension 0."""

_STRAIGHT_LEVELS = 2
"""Every trip of a loop costs as much as its widest level, so the widest levels of the tree stay outside it."""


def associative_scan(combine: Callable[[Tree, Tree], Tree], xs: Tree, dim: int = 0, reverse: bool = False) -> Tree:
    """Combine each prefix along `dim` of a pytree of tensors: `x0`, `combine(x0, x1)` and so on, as one loop.

    With `reverse` it starts from the end. `combine` must keep the structure, shapes and dtypes, or it raises
    `BridgeError`.
    """
    leaves, spec = pytree.tree_flatten(xs)
    if not leaves or not all(isinstance(x, Tensor) and -x.ndim <= dim < x.ndim for x in leaves):
        raise BridgeError(f"associative_scan needs tensors that have a dimension {dim}", fix="check xs and dim")
    stacks = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    length = stacks[0].shape[0]
    if any(stack.shape[0] != length for stack in stacks):
        raise BridgeError(f"the tensors of associative_scan differ in dimension {dim}", fix="give them one length")
    if isinstance(length, int) and length < 2:
        return pytree.tree_map(torch.clone, xs)

    def row(tensors: Stacks, position: Tensor) -> Tree:
        return pytree.tree_unflatten([x.index_select(0, position).squeeze(0) for x in tensors], spec)

    def step(i: Tensor, carry: tuple[Tree, Stacks]) -> tuple[Tree, Stacks]:
        position = torch.ones(1, dtype=torch.int64) + i
        total = combine(carry[0], row(stacks, position))
        pairs = zip(carry[1], spec.flatten_up_to(total), strict=False)
        return total, [totals.index_put((position,), new.to(totals.dtype)) for totals, new in pairs]

    _, totals = for_loop(length - 1, step, (row(stacks, torch.zeros(1, dtype=torch.int64)), stacks))
    results = [x.movedim(0, dim) for x in totals]
    return pytree.tree_unflatten([x.flip(dim) if reverse else x for x in results], spec)


def _where_rows(is_new: Tensor, new: Stacks, places: Tensor, old: Stacks) -> Stacks:
    return [
        torch.where(is_new.view(-1, *[1] * (x.ndim - 1)), fresh.index_select(0, places), x)
        for fresh, x in zip(new, old, strict=True)
    ]


def _most_pairs(stacks: Stacks) -> Any:
    """Never 0 or 1, which would change the IR, and never half a dynamic size, which PyTorch would put a guard on."""
    rows = stacks[0].shape[0]
    return max(rows // 2, 2) if has_static_value(rows) else rows


def _level(combine: Combine, stacks: Stacks, count: Any, first: Any, height: Any) -> Stacks:
    """Every other `2 ** height`-th row from `first` on takes in the one before it. Only `count` rows are real."""
    gap, lanes, since_first = 1 << height, _most_pairs(stacks), torch.arange(stacks[0].shape[0]) - first
    # Spare lanes repeat a real pair, so that they can neither overflow nor fail a check.
    later = (first + 2 * gap * torch.arange(lanes).clamp(max=(count - 1 - first) >> (height + 1))).clamp(min=0)
    operands = [x.index_select(0, places) for places in ((later - gap).clamp(min=0), later) for x in stacks]
    is_new = (since_first >= 0) & (since_first & (2 * gap - 1) == 0)
    lane = (since_first >> (height + 1)).clamp(0, lanes - 1)
    return _where_rows(is_new, pytree.tree_leaves(combine(*operands)), lane, stacks)


def _looped_levels(combine: Combine, stacks: Stacks, count: Any) -> Stacks:
    """Up the tree, and down again."""
    depth = (count >= 1 << torch.arange(1, 63)).sum()

    def trip(i: Any, stacks: Stacks) -> Stacks:
        i = torch.zeros_like(depth) + i
        height = torch.minimum(i, 2 * depth - 1 - i)
        return _level(combine, stacks, count, (torch.where(i < depth, 2, 3) << height) - 1, height)

    return for_loop(2 * max(count.bit_length() - 1, 0) if isinstance(count, int) else 2 * depth, trip, stacks)


def _levels(combine: Combine, stacks: Stacks, count: int, straight: int) -> Stacks:
    if not straight:
        return _looped_levels(combine, stacks, count)
    stacks, half = _level(combine, stacks, count, 1, 0), _most_pairs(stacks)
    rows, odd = torch.arange(stacks[0].shape[0]), (2 * torch.arange(half) + 1).clamp(max=max(count - 1, 0))
    scanned = _levels(combine, [x.index_select(0, odd) for x in stacks], count // 2, straight - 1)
    stacks = _where_rows(rows & 1 == 1, scanned, (rows >> 1).clamp(max=half - 1), stacks)
    return _level(combine, stacks, count, 2, 0)


def _pair_by_pair(combine: Combine, *operands: Tensor) -> Stacks:
    def step(i: Tensor, results: Stacks) -> Stacks:
        rows = pytree.tree_leaves(combine(*(x.index_select(0, i.view(1)).squeeze(0) for x in operands)))
        return [x.index_put((i.view(1),), row) for x, row in zip(results, rows, strict=True)]

    return for_loop(operands[0].shape[0], step, list(operands[: len(operands) // 2]))


def _capturable(combine: Combine, leaves: Sequence[Tensor]) -> Combine:
    """PyTorch applies the user's function through `vmap`, inside which no branch or loop can be captured."""
    try:
        rehearse(lambda: combine(*leaves, *leaves))
    except Exception:  # If the function itself is at fault, it raises again.
        return functools.partial(_pair_by_pair, combining_rows(combine))
    return combine


def _tree_scan(combine: Combine, leaves: Sequence[Tensor], dim: int = 0, additional_inputs: Any = ()) -> Stacks:
    """Combines the very pairs that PyTorch does (Brent and Kung's tree), so that rounding errors are eager's too."""
    is_traced = torch.compiler.is_dynamo_compiling() or is_capturing()
    if not is_traced or dim or additional_inputs or is_transforming():
        return unrolled_tree_scan(combine, leaves, dim, additional_inputs)
    combine = _capturable(combine, leaves) if is_capturing() else combine
    count = leaves[0].shape[0]
    if has_static_value(count):
        return _levels(combine, list(leaves), int(count), _STRAIGHT_LEVELS)
    return _looped_levels(combine, list(leaves), torch.scalar_tensor(count, dtype=torch.int64))


def looping_tree_scans() -> contextlib.AbstractContextManager[None]:
    """For capture. On the CPU, PyTorch's `associative_scan` is plain Python that unrolls its tree."""
    return replacing_tree_scan(_tree_scan)
