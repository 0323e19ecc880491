"""Repeating a region's random draws. Each draw depends on how many came before it, which FX cannot see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import OpOverload, is_custom
from bridge.graph.nodes import all_nodes, subgraph
from bridge.graph.passes.functionalize import mutating_op
from bridge.lowering.table import rules
from bridge.ops import effects  # noqa: F401  It defines the ops below.
from bridge.ops.definition import bind
from bridge.ops.registry import declaration_of

GET_STATE = torch.ops.bridge.random_state.default
SET_STATE = torch.ops.bridge.set_random_state.default
_WITH_OWN_FORMULA = (torch.ops.aten._standard_gamma.default, torch.ops.aten.poisson.default)
"""Their formulas read only the result. The gradient of their rejection samplers would be biased."""


def _is_seeded(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


class _Deterministic:
    """For `decompose`: everything stays but a random op with no rule, whose formula would draw again."""

    def __contains__(self, target: object) -> bool:
        return target in rules or target in _WITH_OWN_FORMULA or not _is_seeded(target)


DETERMINISTIC = _Deterministic()


def draws(node: fx.Node, *, if_unknown: bool = True) -> bool:
    """Whether a node draws random numbers. A custom op's lowering may, unless the op says otherwise."""
    op = mutating_op(node.target)
    if not is_custom(op):
        return _is_seeded(op)
    if op.namespace == "bridge":
        return _is_seeded(op)
    is_random = declaration_of(op).is_random
    if is_random is None:
        return if_unknown or _is_seeded(op)
    return is_random(**bind(op, node.args, node.kwargs))


def has_draws(*graphs: fx.Graph) -> bool:
    return any(draws(node) for graph in graphs for node in all_nodes(graph))


def _first_use(node: fx.Node) -> str | None:
    """Whether the node's first dealing with the random state is to read it or to set it."""
    if node.target is SET_STATE:
        return "set"
    if node.target is GET_STATE or draws(node):
        return "read"
    regions = filter(None, map(subgraph, node.all_input_nodes))
    firsts = {next(filter(None, map(_first_use, region.nodes)), None) for region in regions}
    return "read" if "read" in firsts else None


def needed_for_draws() -> Callable[[fx.Node, bool], bool]:
    """A test to give each node, last to first, with whether its value is needed: is the node itself?"""
    is_state_needed = False

    def is_needed(node: fx.Node, is_used: bool) -> bool:
        nonlocal is_state_needed
        use = _first_use(node) if is_used or is_state_needed else None
        if use is None or (node.target is GET_STATE and not is_used):
            return is_used
        is_state_needed = use == "read"
        return True

    return is_needed
