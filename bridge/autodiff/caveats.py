"""The warnings for whoever asks for a gradient through certain ops, such as a random measurement."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from bridge.autodiff.activity import Activities, activity_of, analyze_activity, region_activities
from bridge.autodiff.rules import gradient_rules
from bridge.errors import SourceLine
from bridge.graph.nodes import example, outputs
from bridge.graph.regions import region_call
from bridge.ops.definition import bind

Caveats = dict[str, SourceLine | None]


def find_caveats(graph: fx.Graph, activities: Activities, results: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each warning with its line, for the ops between an active value and one of `results`.

    They count even if no cotangent reaches them: an op whose result is an integer drops a term in silence.
    """
    live = set(results)
    for node in reversed(graph.nodes):
        if node not in live or node.meta.get("no_grad") or node.target is torch.ops.aten.detach.default:
            continue
        live.update(node.all_input_nodes)
        if not any(activity_of(activities, source).is_active for source in node.all_input_nodes):
            continue
        rule, message = gradient_rules.get(node.target), node.meta.get("caveat")
        if rule and rule.caveat:
            message = message or rule.caveat(**example(bind(node.target, node.args, node.kwargs)))
        if message:
            yield message, node.meta.get("line")
        if call := region_call(node):
            inputs = region_activities(call, activities)[0]
            for inner in call.graphs:
                yield from find_caveats(inner, analyze_activity(inner, inputs), outputs(inner))
