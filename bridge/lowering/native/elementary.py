"""Elementary functions of large tensors by SLEEF, which PyTorch is linked with. XLA takes one element at a time."""

from __future__ import annotations

import functools
import math

import torch
from torch_mlir import ir

from bridge import hlo
from bridge import kernels as k
from bridge.adapters.torch import linked_function
from bridge.kernels.control import call_on_vectors
from bridge.kernels.process import symbols

_MIN_ELEMENTS = 1 << 16
FUNCTIONS = {
    "stablehlo.sine": "sin{}_u10",
    "stablehlo.cosine": "cos{}_u10",
    "stablehlo.tan": "tan{}_u10",
    "stablehlo.atan2": "atan2{}_u10",
    "stablehlo.remainder": "fmod{}",
}
"""Each is right to one unit in the last place."""


@functools.cache
def _target(name: str, dtype: torch.dtype, arity: int) -> str | None:
    lanes = k.vector_bytes() // dtype.itemsize
    symbol = "Sleef_" + FUNCTIONS[name].format(f"{'f' if dtype is torch.float32 else 'd'}{lanes}")
    if not (address := linked_function(symbol)):
        return None
    symbols[symbol] = address

    def part(_: k.Value, start: k.Value, stop: k.Value, size: k.Value, result: k.Pointer, *operands: k.Pointer) -> None:
        with k.loop(start, stop) as j:
            first = k.minimum(j * lanes, size - lanes)  # The last vector overlaps the one before.
            result[first] = call_on_vectors(symbol, *(x.load(first, lanes) for x in operands))

    def kernel(frame: k.Frame) -> None:
        size, operands = frame.result_shape(0)[0], (frame.operand(j, dtype) for j in range(arity))
        k.parallel((size + lanes - 1) // lanes, part, size, frame.result(0, dtype), *operands)

    return k.Library(f"bridge_{symbol}", {"run": kernel}, sources=[__name__]).target("run")


def elementary(op: ir.Operation) -> list[ir.Value] | None:
    result = hlo.Tensor(op.result)
    size = math.prod(result.type.shape) if result.type.has_static_shape else 0
    is_worthwhile = size >= _MIN_ELEMENTS and result.dtype in (torch.float32, torch.float64)
    if not (target := is_worthwhile and _target(op.name, result.dtype, len(op.operands))):
        return None
    operands = [hlo.reshape(hlo.Tensor(x), [size]) for x in op.operands]
    return [hlo.reshape(hlo.custom_call(target, [operands[0].type], operands)[0], result.shape).value]
