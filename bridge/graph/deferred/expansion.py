"""Giving each record the node that PyTorch's tracer would have made for it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.torch_tracer import FakeMaker, meta_view, without_dispatch_modes, without_function_modes
from bridge.graph.deferred.records import DEFERRED, DEFERRED_VALUE, Block, Kind, Record, Site
from bridge.graph.nodes import stack_trace

aten = torch.ops.aten


class Expander:
    """Replaces the blocks in one of PyTorch's graphs, in place. `nodes` has what each record became."""

    def __init__(self, graph: fx.Graph, blocks: Sequence[Block]) -> None:
        self.graph, self._blocks = graph, blocks
        self.nodes: dict[Record, fx.Node] = {}
        self._markers: Any = list(graph.find_nodes(op="call_function", target=DEFERRED))
        self.fake = FakeMaker(self._markers[0].meta["val"].fake_mode) if self._markers else None

    def blocks(self) -> list[Block]:
        return [self._blocks[marker.args[1]] for marker in self._markers]

    def run(self) -> None:
        with without_function_modes(), without_dispatch_modes():
            for marker, block in zip(self._markers, self.blocks(), strict=True):
                self.marker = marker
                self.nodes.update(zip(block.inputs, marker.args[0], strict=True))
                with self.graph.inserting_before(marker):
                    self.visit(block)
                    for user in list(marker.users):
                        assert user.target is DEFERRED_VALUE
                        user.replace_all_uses_with(self.node_of(block.exposed[user.args[1]]))
                        self.graph.erase_node(user)
                self.graph.erase_node(marker)

    def visit(self, block: Block) -> None:
        for record in block.records:
            self.node_of(record)

    def describe(self, site: Site) -> Mapping[str, Any]:
        """The `meta` of a node from this site."""
        return {"stack_trace": stack_trace(site.line) if site.line else "", "nn_module_stack": dict(site.modules)}

    def add(self, target: Any, args: Sequence[Any], value: Any, site: Site, **kwargs: Any) -> fx.Node:
        """Insert a call, whose result is like the meta tensor or the list of them in `value`."""
        assert self.fake is not None
        name = target.__name__.partition(".")[0]
        node = self.graph.create_node("call_function", target, tuple(args), kwargs, name)
        node.meta.update(
            self.describe(site), val=list(map(self.fake, value)) if type(value) is list else self.fake(value)
        )
        return node

    def node_of(self, record: Record) -> fx.Node:
        """A record's node. If it has none, it gets one now, and so do its operands."""
        pending = [record]
        while record not in self.nodes:
            missing = [x for x in pending[-1].operands if type(x) is Record and x not in self.nodes]
            if missing:
                pending += missing
            elif (ready := pending.pop()) not in self.nodes:
                self.nodes[ready] = self._emit(ready)
        return self.nodes[record]

    def storage_of(self, record: Record) -> torch.Tensor:
        """The meta tensor for the result of a record that is no view."""
        known = record.block.storages.get(record)
        return record.type.meta() if known is None else known

    def _emit(self, record: Record) -> fx.Node:
        form, site = record.form, record.site
        operands: list[Any] = [self.nodes[x] if type(x) is Record else x for x in record.operands]
        if form.target is not None:
            return self.add(form.target, form.filled(operands), self.storage_of(record), site, **form.kwargs)
        node, where = operands
        if form.kind is Kind.ITEM:
            return self.add(operator.getitem, operands, meta_view(node.meta["val"][where]), site)
        value = meta_view(node.meta["val"])
        if form.kind is Kind.UNBIND:
            return self.add(aten.unbind.int, operands if where else [node], list(value.unbind(where)), site)
        dim = 0
        for item in where:
            if type(item) is int:
                node = self.add(aten.select.int, (node, dim, item), value := value.select(dim, item), site)
                continue
            if item != slice(None):
                bounds = item.start or 0, sys.maxsize if item.stop is None else item.stop, *filter(None, [item.step])
                node = self.add(aten.slice.Tensor, (node, dim, *bounds), value := aten.slice(value, dim, *bounds), site)
            dim += 1
        return node


def expand_module(module: fx.GraphModule, blocks: Sequence[Block]) -> None:
    """Expand the blocks of an exported module and of its regions."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            Expander(part.graph, blocks).run()
