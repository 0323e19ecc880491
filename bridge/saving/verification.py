"""What a module from outside, as text or in a saved program, must satisfy before it is compiled."""

from __future__ import annotations

from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.passes import run_passes
from bridge.ir.walk import walk
from bridge.lowering import signature
from bridge.ops.linearity import check_consumption


def verify_program(module: ir.Operation) -> None:
    """Raise a `BridgeError` unless a module that MLIR has verified is also a program that is safe to call."""
    for op in walk(module):
        if op.name == "stablehlo.custom_call":
            cause = "IR with a custom call cannot be run from a file, since nothing could verify the call's buffers"
            raise BridgeError(cause, fix="use the hybrid or optimized stage").at(source_line(op.location))
    signature.verify(module)
    run_passes(module, [check_consumption])
