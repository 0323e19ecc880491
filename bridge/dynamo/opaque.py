"""Opaque values, such as quantum registers, that cross a graph break: they do so in their saved, plain form."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch import as_overload, is_custom
from bridge.dynamo.nodes import fake_of, region_of
from bridge.graph.regions import RegionCall, region_call
from bridge.ops.definition import bind
from bridge.ops.opaque import OpaqueType
from bridge.ops.registry import declaration_of

_SAME_KIND = ("clone", "detach", "contiguous", torch.clone, torch.detach)


class _Flow:
    """A value is a node, or a node and the position of one of its results."""

    def __init__(self) -> None:
        self.kinds: dict[Any, OpaqueType] = {}
        self.links: list[tuple[Any, Any]] = []

    def visit(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            op = as_overload(node.target)
            if (region := region_of(node)) is not None:
                self.visit(region.graph)
            elif op is not None and is_custom(op):
                declaration, arguments = declaration_of(op), bind(op, node.args, node.kwargs)
                self.kinds.update({arguments[name]: kind for name, kind in declaration.operands.items()})
                self.kinds.update({(node, position): kind for position, kind in declaration.results.items()})
                self.links.append((node, (node, 0)))
            elif node.target is operator.getitem and isinstance(fake_of(node.args[0]), list | tuple):
                self.links += [(node, node.args)] if isinstance(node.args[1], int) else []
            elif node.target in _SAME_KIND:
                self.links.append((node, node.args[0]))
            elif call := region_call(node):
                self._regions(node, call)

    def _regions(self, node: fx.Node, call: RegionCall) -> None:
        graphs: list[Any] = [region.graph for region in filter(None, map(region_of, call.regions))]
        for graph in graphs:
            self.links += zip(graph.find_nodes(op="placeholder"), call.inputs, strict=True)
        for returned in (call.carries, *(graph.output_node().args[0] for graph in graphs[call.op.tests :])):
            self.links += [((node, position), value) for position, value in enumerate(returned)]


def opaque_nodes(graph: fx.Graph) -> dict[Any, OpaqueType]:
    flow = _Flow()
    flow.visit(graph)
    links = [pair for link in flow.links if None not in link for pair in (link, link[::-1])]
    while spread := {b: flow.kinds[a] for a, b in links if a in flow.kinds and b not in flow.kinds}:
        flow.kinds |= spread
    return flow.kinds
