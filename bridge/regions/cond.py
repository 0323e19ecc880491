"""`cond`: one of two regions, chosen by a predicate. It is `scf.if`, and then `stablehlo.if`."""

from __future__ import annotations

from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.autodiff.tape import reverse_branches
from bridge.graph.regions import RegionCall, RegionOp, register_region_op
from bridge.lowering.control_flow import build_branches, scalar
from bridge.lowering.scf_to_stablehlo import as_tensor, move_region


def _lower(call: RegionCall) -> list[Any]:
    return build_branches("scf.if", scalar(call.operands[0], torch.bool), call)


def _to_stablehlo(op: ir.Operation) -> list[ir.Value]:
    converted = hlo.create_op("if", op.results.types, [as_tensor(op.operands[0])], regions=2)
    for source, target in zip(op.regions, converted.regions, strict=True):
        move_region(source, target)
    return list(converted.results)


register_region_op(
    RegionOp(
        "cond",
        target=torch.ops.higher_order.cond,
        operands=1,
        evaluate=lambda call: call.run(0 if call.operands[0] else 1),
        lower=_lower,
        reverse=reverse_branches,
        ir_ops={"scf.if": _to_stablehlo},
    )
)
