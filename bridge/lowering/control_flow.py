"""Helpers for lowering region ops to `scf` ops, which unlike StableHLO's can carry opaque types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.graph.nodes import outputs
from bridge.graph.regions import RegionCall
from bridge.ir.dtypes import element_type
from bridge.ir.walk import operand_types, terminator
from bridge.lowering.importer import as_ir_value
from bridge.ops.opaque import wrap


def scalar(value: hlo.Operand, dtype: torch.dtype) -> ir.Value:
    """A number or a tensor of one element as the plain MLIR scalar that `scf` ops take."""
    tensor = hlo.reshape(hlo.as_tensor(value, dtype), ())
    return hlo.create_op("tensor.extract", [element_type(dtype)], [tensor]).result


def ir_values(values: Sequence[Any]) -> list[ir.Value]:
    """The MLIR value of each tensor, number or opaque value. None is left out."""
    return [as_ir_value(value).value for value in values if value is not None]


def fill(region: ir.Region, types: Sequence[ir.Type], end: str, body: Callable[..., list[ir.Value]]) -> list[ir.Type]:
    """Give `region` a block that passes `body(*arguments)` to the terminator `end`. Returns the types passed."""
    block = region.blocks.append(*types, arg_locs=[ir.Location.current] * len(types))
    with ir.InsertionPoint(block):
        ir.Operation.create(end, operands=body(*block.arguments))
    return operand_types(terminator(block))


def require_same_types(first: Sequence[ir.Type], second: Sequence[ir.Type], cause: str) -> None:
    """Raise `cause`, filled in with both lists, if they differ."""
    if list(first) != list(second):
        listed = (", ".join(map(str, types)) for types in (first, second))
        raise BridgeError(cause.format(*listed), fix="give both the same types")


def build_branches(name: str, selector: ir.Value, call: RegionCall, **attributes: ir.Attribute) -> list[Any]:
    """Build the `scf` op `name` with a region for each of the call's, and return its results."""
    # Only the branches can tell the types of the results, so they are built first.
    draft = ir.Operation.create(name, operands=[selector], regions=len(call.regions))
    found = [
        fill(region, [], "scf.yield", lambda k=k: ir_values(call.run(k))) for k, region in enumerate(draft.regions)
    ]
    op = ir.Operation.create(name, found[0], [selector], attributes, regions=len(found))
    for source, target, types in zip(draft.regions, op.regions, found, strict=True):
        require_same_types(found[0], types, "one branch returns {} and the other {}")
        source.blocks[0].append_to(target)
    draft.erase()
    results = map(wrap, op.results)
    return [None if output is None else next(results) for output in outputs(call.regions[0].graph)]
