"""Checking that no value is used after an op has consumed it."""

from __future__ import annotations

from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.passes import register_pass
from bridge.ir.walk import blocks, operations
from bridge.ops.opaque import OpaqueType, opaque_kind
from bridge.ops.registry import definition_for

BRANCH_OPS: set[str] = set()
"""The MLIR ops that run just one of their regions, once. The records of the region ops fill this."""


def is_branch(op: ir.Operation) -> bool:
    """Whether `op` runs just one of its regions, once, as `scf.if` does."""
    return op.name in BRANCH_OPS


def _linear_kind(value: ir.Value) -> OpaqueType | None:
    kind = opaque_kind(value.type)
    return kind if kind and kind.reuse_fix else None


def _consumer(op: ir.Operation) -> str:
    name = op.name if definition_for(op) else "a loop or a branch"
    where = source_line(op.location)
    return f"{name} on line {where.line}" if where else name


def _check_block(block: ir.Block, earlier: list[dict[ir.Value, ir.Operation]]) -> dict[ir.Value, ir.Operation]:
    """Return the values from outside that the block consumes. `earlier` has what the enclosing blocks consumed."""
    consumed: dict[ir.Value, ir.Operation] = {}
    scopes = [*earlier, consumed]
    local = set(block.arguments)
    for op in operations(block):
        definition = definition_for(op)
        for value in op.operands:
            if kind := _linear_kind(value):
                culprit = next((scope[value] for scope in scopes if value in scope), None)
                if culprit is not None:
                    cause = f"this {kind.noun} is used again after {_consumer(culprit)} consumed it"
                    raise BridgeError(cause, fix=kind.reuse_fix).at(source_line(op.location))
                if definition is None or definition.declaration.consumes:
                    consumed[value] = op
        for inner in [_check_block(inner, scopes) for inner in blocks(op)]:
            if inner and not is_branch(op) and op.name not in ("func.func", "builtin.module"):
                culprit = next(iter(inner.values()))
                cause = f"on every trip, {_consumer(culprit)} consumes the same value from outside the loop"
                raise BridgeError(cause, fix="make it part of the loop's carry").at(source_line(culprit.location))
            consumed.update(inner)
        local.update(op.results)
    return {value: op for value, op in consumed.items() if value not in local}


@register_pass("check-consumption")
def check_consumption(module: ir.Operation) -> None:
    """Refuse a program that uses a consumed value."""
    _check_block(module.regions[0].blocks[0], [])
