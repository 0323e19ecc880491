"""What the user keeps whole becomes a `stablehlo.composite`, with its ordinary lowering as the decomposition."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import func

from bridge import hlo
from bridge.errors import BridgeError
from bridge.graph.passes.outline import Whole, composite
from bridge.graph.transforms import MODULE_OPERANDS
from bridge.ir.dtypes import element_type
from bridge.ir.walk import operations, terminator
from bridge.lowering import signature
from bridge.lowering.importer import Subgraph, as_ir_value, import_graph
from bridge.lowering.table import rule


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get([_attribute(entry) for entry in value])
    if isinstance(value, torch.dtype):
        return ir.TypeAttr.get(element_type(value))
    if type(value) is int and not -(2**63) <= value < 2**63:  # StableHLO has no wider integer.
        return hlo.attribute(str(value))
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else hlo.attribute(value)


def _enclosing_module() -> ir.Operation:
    op = ir.InsertionPoint.current.block.owner.operation
    while op.parent is not None:
        op = op.parent.operation
    return op


def _require_tensors(whole: Whole, values: Sequence[Any]) -> None:
    for value in values:
        if not isinstance(value, hlo.Tensor):
            cause = f"{whole.name} takes or returns a {value.kind.noun}, so it cannot be kept whole"
            raise BridgeError(cause, fix="keep only ops and modules that work on tensors")


rule(MODULE_OPERANDS)(lambda out, tensors: None)


@rule(composite)
def _composite(out: Any, whole: Whole, body: Subgraph, inputs: Sequence[Any]) -> list[hlo.Tensor]:
    operands = [as_ir_value(value) for value in inputs]
    _require_tensors(whole, operands)
    functions = _enclosing_module().regions[0].blocks[0]
    taken = {op.attributes["sym_name"].value for op in operations(functions)}
    name = next(name for k in itertools.count() if (name := f"{whole.name}.{k}") not in taken)
    types = [operand.type for operand in operands]
    function = func.FuncOp(name, (types, []), visibility="private", ip=ir.InsertionPoint(functions))
    block = function.add_entry_block([ir.Location.current] * len(types))
    with ir.InsertionPoint(block):
        results = [as_ir_value(value) for value in import_graph(body.graph, list(map(hlo.Tensor, block.arguments)))]
        _require_tensors(whole, results)
        func.ReturnOp([result.value for result in results])
    signature.declare(function.operation, [], [])
    attributes = {"name": hlo.attribute(whole.name), "decomposition": ir.FlatSymbolRefAttr.get(name)}
    if whole.attributes:
        attributes["composite_attributes"] = hlo.attribute({k: _attribute(v) for k, v in whole.attributes.items()})
    call = ir.Operation.create(
        "stablehlo.composite",
        results=[value.type for value in terminator(block).operands],
        operands=[operand.value for operand in operands],
        attributes=attributes,
    )
    return hlo.results_of(call)
