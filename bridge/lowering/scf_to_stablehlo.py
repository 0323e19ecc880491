"""`scf` regions as StableHLO's, once no opaque type is left."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.graph.regions import region_ops
from bridge.ir.dtypes import torch_dtype
from bridge.ir.passes import register_pass
from bridge.ir.patterns import Conversion, convert_ops
from bridge.ir.walk import set_operands, terminator
from bridge.ops.opaque import opaque_kind


def as_tensor(value: ir.Value) -> hlo.Tensor:
    """An operand of the op being converted. Ops are converted in order, so a scalar is a 0-d tensor by then."""
    if not isinstance(value.type, ir.RankedTensorType):
        raise BridgeError(f"a value of type {value.type} has no lowering", fix="use tensors and StableHLO ops")
    return hlo.Tensor(value)


def as_carry(value: ir.Value) -> hlo.Tensor:
    """`as_tensor`, but it lets the opaque value of a dialect that is kept pass."""
    return hlo.Tensor(value) if opaque_kind(value.type) else as_tensor(value)


def move_region(source: ir.Region, target: ir.Region, results: Sequence[ir.Value] | None = None) -> None:
    """Move a region into a StableHLO op. It then returns `results`, or else what it yielded."""
    if not len(source.blocks):
        return hlo.fill_region(target, [], list)
    end = terminator(source.blocks[0])
    set_operands(end, list(end.operands) if results is None else results, "stablehlo.return")
    return source.blocks[0].append_to(target)


def _same_value(op: ir.Operation) -> list[ir.Value]:
    if len(op.operands) != 1 or as_tensor(op.operands[0]).ndim or getattr(op.result.type, "rank", 0):
        raise BridgeError(f"{op.name} works on 0-d tensors only", fix="use StableHLO's slice and concatenate")
    return [op.operands[0]]


def _constant(op: ir.Operation) -> list[ir.Value]:
    value = op.attributes["value"]
    if isinstance(op.result.type, ir.IndexType):
        return [hlo.constant(value.value).value]
    if not isinstance(op.result.type, ir.RankedTensorType):
        value = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], op.result.type), value)
    return [hlo.create("constant", value.type, [], value=value).value]


def _index_cast(op: ir.Operation) -> list[ir.Value]:
    """An index becomes an int64."""
    kind = getattr(op.result.type, "element_type", op.result.type)
    dtype = torch.int64 if isinstance(kind, ir.IndexType) else torch_dtype(kind)
    return [hlo.convert(as_tensor(op.operands[0]), dtype).value]


def _retype_counter(loop: ir.Operation) -> None:
    """Make a loop's counter a 0-d tensor, before the ops that use it are converted."""
    counter = loop.regions[0].blocks[0].arguments[0]
    kind = ir.IntegerType.get_signless(64) if isinstance(counter.type, ir.IndexType) else counter.type
    counter.set_type(ir.RankedTensorType.get([], kind))


# MLIR's canonicalizer turns some scf ops into `arith.constant` and `arith.select`.
_CONVERSIONS: dict[str, Conversion] = {
    "tensor.extract": _same_value,
    "tensor.from_elements": _same_value,
    "arith.constant": _constant,
    "arith.index_cast": _index_cast,
    "arith.select": lambda op: [hlo.select(*map(as_tensor, op.operands)).value],
}


@register_pass("scf-to-stablehlo")
def scf_to_stablehlo(module: ir.Operation) -> None:
    """Replace the `scf` ops, and the scalars that steer them, by StableHLO's."""
    convert_ops(module, {"scf.for": _retype_counter})
    own = {name: convert for op in region_ops.values() for name, convert in op.ir_ops.items()}
    convert_ops(module, {**_CONVERSIONS, **own})
