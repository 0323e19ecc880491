"""Which values depend on a tensor whose gradient is wanted, and which are opaque."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from bridge.adapters.torch import is_custom, pytree
from bridge.graph.nodes import example, outputs, placeholders
from bridge.ops.opaque import OpaqueType
from bridge.ops.registry import declaration_of

aten = torch.ops.aten
higher_order = torch.ops.higher_order


class Activity(NamedTuple):
    is_active: bool = False
    opaque: OpaqueType | None = None


Activities = dict[fx.Node, list[Activity]]
"""For each node, the role of each of its flat results."""


def role_of(roles: Activities, value: Any) -> Activity:
    return roles[value][0] if isinstance(value, fx.Node) and roles[value] else Activity()


def is_differentiable(fake: object) -> bool:
    return isinstance(fake, torch.Tensor) and (fake.is_floating_point() or fake.is_complex())


def _joined(first: Sequence[Activity], second: Sequence[Activity]) -> list[Activity]:
    return [Activity(a.is_active or b.is_active, a.opaque or b.opaque) for a, b in zip(first, second, strict=True)]


def output_roles(graph: fx.Graph, inputs: Sequence[Activity]) -> list[Activity]:
    roles = analyze_activity(graph, inputs)
    return [role_of(roles, value) for value in outputs(graph)]


def carry_roles(body: fx.Graph, start: Sequence[Activity], captured: Sequence[Activity]) -> list[Activity]:
    """A carry is active if it is on any trip."""
    roles = list(start)
    while (following := _joined(roles, output_roles(body, [*roles, *captured]))) != roles:
        roles = following
    return roles


def _roles_of_call(node: fx.Node, roles: Activities) -> list[Activity]:
    args: Any = node.args
    if node.target is operator.getitem:
        parts = example(args[0])
        start = len(pytree.tree_leaves(list(parts[: args[1] % len(parts)])))
        return roles[args[0]][start : start + len(pytree.tree_leaves(parts[args[1]]))]
    if node.target is higher_order.cond:
        given = [role_of(roles, operand) for operand in args[3]]
        return _joined(*(output_roles(example(branch), given) for branch in args[1:3]))
    if node.target is higher_order.while_loop:
        return carry_roles(example(args[1]), *([role_of(roles, value) for value in group] for group in args[2:4]))
    sources = [role_of(roles, source) for source in node.all_input_nodes]
    is_active = node.target is not aten.detach.default and any(role.is_active for role in sources)
    if is_custom(node.target):
        kinds = declaration_of(node.target).results
    else:  # Only clones and aliases apply to opaque values.
        kinds = {0: sources[0].opaque} if sources and sources[0].opaque else {}
    fakes = pytree.tree_leaves(example(node))
    if node.meta.get("autograd_function"):  # Its own backward may give a gradient where its ops would give none.
        return [Activity(any(role.is_active for role in sources)) for _ in fakes]
    return [Activity(is_active and is_differentiable(fake), kinds.get(position)) for position, fake in enumerate(fakes)]


def analyze_activity(graph: fx.Graph, inputs: Sequence[Activity]) -> Activities:
    roles: Activities = {node: [role] for node, role in zip(placeholders(graph), inputs, strict=True)}
    for node in graph.nodes:
        if node.op == "get_attr":
            roles[node] = [Activity()]
        elif node.op == "call_function":
            found = _roles_of_call(node, roles)
            roles[node] = [Activity(False, role.opaque) for role in found] if node.meta.get("no_grad") else found
    return roles
