"""Building composites, and our own ones: the routines, such as a sort, for which a target may have something better."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import func

from bridge import hlo
from bridge.ir.dtypes import element_type
from bridge.ir.passes import register_pass, run_passes
from bridge.ir.patterns import convert_ops
from bridge.ir.walk import decomposition_of, enclosing_module, inline_region, operations, terminator
from bridge.lowering import signature
from bridge.lowering.effects import COMPOSITE

_ROUTINE = "bridge."
_LARGE = 1 << 14


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get([_attribute(entry) for entry in value])
    if isinstance(value, torch.dtype):
        return ir.TypeAttr.get(element_type(value))
    if type(value) is int and not -(2**63) <= value < 2**63:  # StableHLO has no wider integer.
        return hlo.attribute(str(value))
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else hlo.attribute(value)


def build_composite(
    name: str, constants: Mapping[str, Any], operands: Sequence[hlo.Tensor], body: Callable[..., Sequence[hlo.Tensor]]
) -> list[hlo.Tensor]:
    """Build a composite, whose decomposition is `body(*operands)`."""
    functions = enclosing_module(ir.InsertionPoint.current.block.owner.operation).regions[0].blocks[0]
    taken = {op.attributes["sym_name"].value for op in operations(functions)}
    symbol = next(symbol for k in itertools.count() if (symbol := f"{name}.{k}") not in taken)
    types = [operand.type for operand in operands]
    function = func.FuncOp(symbol, (types, []), visibility="private", ip=ir.InsertionPoint(functions))
    block = function.add_entry_block([ir.Location.current] * len(types))
    with ir.InsertionPoint(block):
        func.ReturnOp([result.value for result in body(*map(hlo.Tensor, block.arguments))])
    signature.declare(function.operation, [], [])
    attributes = {"name": hlo.attribute(name), "decomposition": ir.FlatSymbolRefAttr.get(symbol)}
    if constants:
        attributes["composite_attributes"] = hlo.attribute({k: _attribute(v) for k, v in constants.items()})
    call = ir.Operation.create(
        COMPOSITE,
        results=[value.type for value in terminator(block).operands],
        operands=[operand.value for operand in operands],
        attributes=attributes,
    )
    return hlo.results_of(call)


def routine(
    name: str, body: Callable[..., Sequence[hlo.Tensor]], *operands: hlo.Tensor, **constants: Any
) -> list[hlo.Tensor]:
    """`body(*operands)`, as a composite if its sizes are fixed. The `cpu` target then knows it, also from a file."""
    if not all(x.type.has_static_shape for x in operands):
        return list(body(*operands))
    return build_composite(_ROUTINE + name, constants, operands, body)


def routine_if_large(
    measure: hlo.Tensor, name: str, body: Callable[..., Sequence[hlo.Tensor]], *operands: hlo.Tensor, **constants: Any
) -> list[hlo.Tensor]:
    """`routine` for an op that is common in small sizes, at which the IR is better without a composite."""
    is_large = measure.type.has_static_shape and math.prod(measure.type.shape) >= _LARGE
    return routine(name, body, *operands, **constants) if is_large else list(body(*operands))


def routine_of(op: ir.Operation) -> str | None:
    """The name that `routine` gave this op, if it made it."""
    name = op.attributes["name"].value if op.name == COMPOSITE else ""
    return name.removeprefix(_ROUTINE) if name.startswith(_ROUTINE) else None


def _inlined(op: ir.Operation) -> list[ir.Value] | None:
    return inline_region(decomposition_of(op), 0, list(op.operands)) if routine_of(op) else None


@register_pass("inline-routines")
def inline_routines(module: ir.Operation) -> None:
    """Replace the composites of routines by their decompositions."""
    if len(module.regions[0].blocks[0].operations) > 1:
        convert_ops(module, {COMPOSITE: _inlined})
        run_passes(module, ["symbol-dce"])
