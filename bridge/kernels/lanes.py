"""Ops across the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch_mlir import ir

from bridge.kernels.values import Value, constant, emit, select, value_type

_PERMUTES = {64: "llvm.x86.avx512.permvar.sf.512", 32: "llvm.x86.avx2.permps"}


def vector_bytes() -> int:
    """Return the width of this CPU's vectors, in bytes."""
    return {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)


def vector_sum(x: Value) -> Value:
    """Add up a vector's lanes, in any order."""
    adding, unordered = ir.Attribute.parse("#vector.kind<add>"), ir.Attribute.parse("#arith.fastmath<reassoc>")
    return Value(emit("vector.reduction", value_type(x.dtype), x.ir, kind=adding, fastmath=unordered))


def lane_mask(bits: Value, lanes: int) -> Value:
    """A vector of bools from the lowest bits of an integer."""
    narrow = emit("arith.trunci", ir.IntegerType.get_signless(lanes), bits.ir)
    return Value(emit("llvm.bitcast", value_type(torch.bool, lanes), narrow))


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Lane j of result i is lane i of vector j. There are as many vectors as lanes."""
    rows, lanes = list(vectors), len(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + (lane ^ bit) if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane | bit for lane in range(lanes)]
        for i in (i for i in range(lanes) if not i & bit):
            pair = rows[i].type, rows[i].ir, rows[i | bit].ir
            rows[i], rows[i | bit] = (
                Value(emit("vector.shuffle", *pair, mask=ir.DenseI64ArrayAttr.get(mask))) for mask in (low, high)
            )
    return rows


def flip_lanes(x: Value, bits: Value) -> Value:
    """Lane l of the result is lane `l ^ bits` of `x`. Higher bits are ignored."""
    lanes = x.lanes or 1
    size = lanes * x.dtype.itemsize
    if size in _PERMUTES and size <= vector_bytes() and x.dtype.itemsize >= 4:
        words = value_type(torch.float32, size // 4)
        order = constant(range(size // 4), torch.int32) ^ (bits * (x.dtype.itemsize // 4)).to(torch.int32)
        attributes = {
            "intrin": ir.StringAttr.get(_PERMUTES[size]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([2, 0]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        permuted = emit("llvm.call_intrinsic", words, emit("llvm.bitcast", words, x.ir), order.ir, **attributes)
        return Value(emit("llvm.bitcast", x.type, permuted))
    for bit in range(lanes.bit_length() - 1):
        swapping = ir.DenseI64ArrayAttr.get([lane ^ 1 << bit for lane in range(lanes)])
        swapped = Value(emit("vector.shuffle", x.type, x.ir, x.ir, mask=swapping))
        x = select(lane_mask(-(bits >> bit & 1), lanes), swapped, x)
    return x
