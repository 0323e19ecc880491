"""Dropping the captures that no region reads."""

from __future__ import annotations

import itertools

from torch import fx

from bridge.graph.nodes import all_nodes, placeholders
from bridge.graph.regions import region_call


def drop_unused_captures(graph: fx.Graph) -> None:
    """Edit `graph` in place. Capture passes a region every tensor that it touches, if only to ask for its shape."""
    for node in list(all_nodes(graph)):  # A region comes before its call, so inner calls come first.
        if call := region_call(node):
            slots = list(zip(*map(placeholders, call.graphs), strict=True))[len(call.carries) :]
            is_used = [any(slot.users for slot in column) for column in slots]
            node.args = call._replace(captures=list(itertools.compress(call.captures, is_used))).args
            for slot in (slot for column, flag in zip(slots, is_used, strict=True) if not flag for slot in column):
                slot.graph.erase_node(slot)
