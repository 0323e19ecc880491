"""Giving a module that was read as text the static sizes that XLA needs."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import source_line
from bridge.ir.dtypes import torch_dtype
from bridge.ir.passes import run_passes
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature

_FIX = "check that the sizes fit one another, or export the program with fixed sizes"


def refined(lowered: ir.Operation, shapes: Sequence[Sequence[int]]) -> ir.Operation:
    """A copy of a module in StableHLO alone, for leading arguments of these shapes."""
    module = lowered.clone(ip=False).operation
    types = list(signature.body(main_function(module)).arguments.types)
    types[: len(shapes)] = [
        hlo.tensor_type(shape, torch_dtype(kind.element_type)) for shape, kind in zip(shapes, types, strict=False)
    ]
    steps = [
        "stablehlo-legalize-composite-to-call",
        "inline{default-pipeline=}",
        f"stablehlo-refine-arguments{{types='{','.join(map(str, types))}'}}",
        "stablehlo-refine-shapes",
        "stablehlo-canonicalize-dynamism",
    ]
    try:
        run_passes(module, steps)
    except BridgeError as error:
        cause = f"the program does not work for these sizes: {error.cause.partition(': ')[2]}"
        raise BridgeError(cause, fix=_FIX).at(error.where) from None
    for op in walk(module):
        if not all(getattr(result.type, "has_static_shape", True) for result in op.results):
            cause = f"the sizes of the inputs do not settle the shape of {op.name}"
            raise BridgeError(cause, fix=_FIX).at(source_line(op.location))
    return module
