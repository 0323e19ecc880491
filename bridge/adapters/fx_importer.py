"""torch-mlir's FX importer, extended through the private methods that it offers to subclasses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter, GraphNodeImporter

_MAX_TRIPS = 2**63 - 1
REGION_TARGETS = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)
"""The ops with regions that the Torch dialect has."""


class _WithRegions(GraphNodeImporter):
    """torch-mlir has no `cond`, and its `while_loop` takes no tensors from outside the carry."""

    def _values(self, loc: ir.Location, arguments: Sequence[Any]) -> list[ir.Value]:
        return [self._import_argument(loc, argument) for argument in arguments]

    def _function(self, region: fx.Node) -> Any:
        module = getattr(region.graph.owning_module, str(region.target))
        return self.fx_importer.symbol_table[self.fx_importer._graph_module_to_func_name[id(module)]]

    def _call(self, region: fx.Node, operands: Sequence[ir.Value]) -> list[ir.Value]:
        function = self._function(region)
        callee = {"callee": ir.FlatSymbolRefAttr.get(function.name.value)}
        return list(ir.Operation.create("func.call", function.type.results, list(operands), callee).results)

    def _truth(self, value: ir.Value) -> ir.Value:
        if value.type == self._cc.torch_bool_type:
            return value
        return ir.Operation.create("torch.aten.Bool.Tensor", [self._cc.torch_bool_type], [value]).result

    def _bind(self, node: fx.Node, op: ir.Operation) -> None:
        self._multi_result_nodes.add(node)
        for position, result in enumerate(op.results):
            self.bind_node_value(node, result, position)

    def _import_hop_cond(self, loc: ir.Location, node: Any, hop: object) -> None:
        predicate, *sides, operands = node.args
        with loc:
            test, *values = self._values(loc, [predicate, *operands])
            types = self._function(sides[0]).type.results
            op = ir.Operation.create("torch.prim.If", types, [self._truth(test)], regions=2)
            for region, side in zip(op.regions, sides, strict=True):
                with ir.InsertionPoint(region.blocks.append()):
                    ir.Operation.create("torch.prim.If.yield", operands=self._call(side, values))
        self._bind(node, op)

    def _import_hop_while_loop(self, loc: ir.Location, node: Any, hop: object) -> None:
        test, body, carry, captured = node.args
        with loc:
            most, *start = self._values(loc, [_MAX_TRIPS, *carry])
            outer, types = self._values(loc, captured), [value.type for value in start]
            going = self._truth(*self._call(test, [*start, *outer]))
            op = ir.Operation.create("torch.prim.Loop", types, [most, going, *start], regions=1)
            block = op.regions[0].blocks.append(most.type, *types)
            with ir.InsertionPoint(block):
                after = self._call(body, [*list(block.arguments)[1:], *outer])
                going = self._truth(*self._call(test, [*after, *outer]))
                ir.Operation.create("torch.prim.Loop.condition", operands=[going, *after])
        self._bind(node, op)


def import_to_torch_dialect(program: fx.GraphModule) -> ir.Operation:
    importer = FxImporter(context=ir.Context.current, graph_node_importer_cls=_WithRegions)
    importer.import_graph_module(program, func_name="main")
    return importer.module.operation
