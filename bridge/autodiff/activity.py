"""Which values depend on a tensor whose gradient is wanted, and which are opaque."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from bridge.adapters.torch import is_custom, pytree
from bridge.autodiff.rules import with_gradient
from bridge.graph.nodes import example, outputs, placeholders
from bridge.graph.regions import RegionCall, region_call
from bridge.ops.opaque import OpaqueType
from bridge.ops.registry import declaration_of

aten = torch.ops.aten


class Activity(NamedTuple):
    """What reverse mode must know of one value: whether a gradient flows through it, and its opaque type."""

    is_active: bool = False
    """Whether it depends on an input whose gradient is wanted."""
    opaque: OpaqueType | None = None
    """Its opaque type, or None for a plain tensor or a number."""


Activities = dict[fx.Node, list[Activity]]
"""For each node, the activity of each of its flat results."""


def activity_of(activities: Activities, value: Any) -> Activity:
    """The activity of a node with one result. Constants are inactive."""
    return activities[value][0] if isinstance(value, fx.Node) and activities[value] else Activity()


def _is_differentiable(fake: object) -> bool:
    return isinstance(fake, torch.Tensor) and (fake.is_floating_point() or fake.is_complex())


def _joined(first: Sequence[Activity], second: Sequence[Activity]) -> list[Activity]:
    return [Activity(a.is_active or b.is_active, a.opaque or b.opaque) for a, b in zip(first, second, strict=True)]


def region_activities(call: RegionCall, activities: Activities) -> tuple[list[Activity], list[Activity]]:
    """The activities of the inputs of a call's regions, and those of its results, given the enclosing graph's.

    A carry is active if it is on any trip.
    """
    inputs = [activity_of(activities, value) for value in call.inputs]
    if call.op.is_custom_gradient:
        is_active = any(activity.is_active for activity in inputs[: len(call.carries)])
        return inputs, [Activity(is_active, activity.opaque) for activity in inputs[: len(call.carries)]]
    while True:
        found = [inputs[: len(call.carries)]] if call.op.has_carries else []
        for graph in call.graphs[call.op.tests :]:
            inner = analyze_activity(graph, inputs)
            found.append([activity_of(inner, value) for value in outputs(graph)])
        results = functools.reduce(_joined, found)
        if not call.op.has_carries or results == found[0]:
            return inputs, results
        inputs[: len(results)] = results


def _activities_of_call(node: fx.Node, activities: Activities) -> list[Activity]:
    args: Any = node.args
    if node.target is operator.getitem:
        parts = example(args[0])
        start = len(pytree.tree_leaves(list(parts[: args[1] % len(parts)])))
        return activities[args[0]][start : start + len(pytree.tree_leaves(parts[args[1]]))]
    if call := region_call(node):
        return region_activities(call, activities)[1]
    sources = [activity_of(activities, source) for source in node.all_input_nodes]
    is_active = node.target is not aten.detach.default and any(source.is_active for source in sources)
    if is_custom(node.target):
        inherited = {source.opaque.name: source.opaque for source in reversed(sources) if source.opaque}
        kinds = {k: inherited.get(kind.name, kind) for k, kind in declaration_of(node.target).results.items()}
        if gradient := node.meta.get("opaque_gradient"):
            kinds = {k: with_gradient(kind, gradient) for k, kind in kinds.items()}
    else:  # Only clones and aliases apply to opaque values.
        kinds = {0: sources[0].opaque} if sources and sources[0].opaque else {}
    fakes = pytree.tree_leaves(example(node))
    return [Activity(is_active and _is_differentiable(fake), kinds.get(k)) for k, fake in enumerate(fakes)]


def analyze_activity(graph: fx.Graph, inputs: Sequence[Activity]) -> Activities:
    """For each node of a graph, the `Activity` of each of its flat results, given one for each input."""
    activities: Activities = {node: [activity] for node, activity in zip(placeholders(graph), inputs, strict=True)}
    active_functions = set()
    for node in graph.nodes:
        if node.op == "get_attr":
            activities[node] = [Activity()]
        elif node.op == "call_function":
            found = _activities_of_call(node, activities)
            if name := node.meta.get("autograd_function"):  # Its backward may give a gradient where its ops give none.
                sources = (activity_of(activities, source) for source in node.all_input_nodes)
                if not node.meta.get("no_grad") and any(source.is_active for source in sources):
                    active_functions.add(name)
                fakes = zip(found, pytree.tree_leaves(example(node)), strict=False)
                found = [Activity(name in active_functions and _is_differentiable(y), x.opaque) for x, y in fakes]
            activities[node] = (
                [Activity(False, activity.opaque) for activity in found] if node.meta.get("no_grad") else found
            )
    return activities
