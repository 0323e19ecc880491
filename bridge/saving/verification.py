"""What a module from outside, as text or in a saved program, must satisfy before it is compiled."""

from __future__ import annotations

import graphlib
import math

from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.passes import run_passes
from bridge.ir.walk import blocks, walk
from bridge.lowering import signature
from bridge.ops.linearity import check_consumption

_MAX_ELEMENTS = 2**56  # XLA counts bytes, and sums of them, in 63 bits.
_MAX_CALL_DEPTH = 100


def _require_finite_calls(module: ir.Operation) -> None:
    """XLA inlines every call."""
    functions = {op.attributes["sym_name"].value: op for op in walk(module) if op.name == "func.func"}
    callees = {}
    for name, function in functions.items():
        if not len(function.regions[0].blocks):
            raise BridgeError(f"@{name} has no body", fix="define it, or remove it").at(source_line(function.location))
        attributes = (op.attributes.get(key) for op in walk(function) for key in ("callee", "decomposition"))
        callees[name] = {found.value for found in attributes if isinstance(found, ir.FlatSymbolRefAttr)}
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            depths[name] = 1 + max((depths[callee] for callee in callees.get(name, ())), default=0)
    except graphlib.CycleError as error:
        where = source_line(functions[name := error.args[1][0]].location)
        raise BridgeError(f"@{name} is recursive", fix="write it as a loop").at(where) from None
    if max(depths.values(), default=0) > _MAX_CALL_DEPTH:
        raise BridgeError(f"calls nest more than {_MAX_CALL_DEPTH} deep", fix="inline some of the functions")


def _require_possible_sizes(module: ir.Operation) -> None:
    seen: set[ir.Type] = set()
    for op in walk(module):
        kinds = {value.type for value in (*op.results, *(x for block in blocks(op) for x in block.arguments))}
        for kind in kinds - seen:
            if isinstance(kind, ir.RankedTensorType) and math.prod(max(n, 1) for n in kind.shape) > _MAX_ELEMENTS:
                raise BridgeError(f"{kind} is too large", fix="use smaller sizes").at(source_line(op.location))
        seen |= kinds


def verify_program(module: ir.Operation) -> None:
    """Raise a `BridgeError` unless a module that MLIR has verified is also a program that is safe to call."""
    for op in walk(module):
        if op.name == "stablehlo.custom_call":
            cause = "IR with a custom call cannot be run from a file, since nothing could verify the call's buffers"
            raise BridgeError(cause, fix="use the hybrid or optimized stage").at(source_line(op.location))
    _require_finite_calls(module)
    _require_possible_sizes(module)
    signature.verify(module)
    run_passes(module, [check_consumption])
