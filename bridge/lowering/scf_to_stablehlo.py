"""`scf` regions as StableHLO's, once no opaque type is left."""

from __future__ import annotations

from collections.abc import Callable

from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.context import before
from bridge.ir.passes import register_pass
from bridge.ir.walk import replace, set_operands, terminator, walk

RETURN = "stablehlo.return"


def _tensor(value: ir.Value) -> hlo.Tensor:
    """Ops are converted in order, so every scalar is a 0-d tensor by the time it is used."""
    if not isinstance(value.type, ir.RankedTensorType):
        raise BridgeError(f"a value of type {value.type} has no lowering", fix="use tensors and StableHLO ops")
    return hlo.Tensor(value)


def _move_region(source: ir.Region, target: ir.Region) -> ir.Block:
    source.blocks[0].append_to(target)
    return target.blocks[0]


def _end_with_return(block: ir.Block) -> None:
    end = terminator(block)
    set_operands(end, list(end.operands), RETURN)


def _if(op: ir.Operation) -> list[ir.Value]:
    converted = hlo.create_op("if", op.results.types, [_tensor(op.operands[0])], regions=2)
    for source, target in zip(op.regions, converted.regions, strict=True):
        if len(source.blocks):
            _end_with_return(_move_region(source, target))
        else:
            hlo.fill_region(target, [], list)
    return list(converted.results)


def _while(op: ir.Operation) -> list[ir.Value]:
    test = op.regions[0].blocks[0]
    end = terminator(test)
    if list(end.operands)[1:] != list(test.arguments):
        raise BridgeError("scf.condition changes the loop's carry", fix="forward the region's arguments as they are")
    converted = hlo.create_op("while", op.results.types, [_tensor(value) for value in op.operands], regions=2)
    set_operands(end, [end.operands[0]], RETURN)
    _move_region(op.regions[0], converted.regions[0])
    _end_with_return(_move_region(op.regions[1], converted.regions[1]))
    return list(converted.results)


def _for(op: ir.Operation) -> list[ir.Value]:
    start, stop, step, *carry = map(_tensor, op.operands)
    types = [value.type for value in (start, *carry)]
    converted = hlo.create_op("while", types, [start, *carry], regions=2)
    hlo.fill_region(converted.regions[0], types, lambda i, *_: [i < stop])
    body = _move_region(op.regions[0], converted.regions[1])
    end = terminator(body)
    with before(end):
        following = hlo.Tensor(body.arguments[0]) + step
    set_operands(end, [following.value, *end.operands], RETURN)
    return list(converted.results)[1:]


def _same_value(op: ir.Operation) -> list[ir.Value]:
    if len(op.operands) != 1 or _tensor(op.operands[0]).ndim or getattr(op.result.type, "rank", 0):
        raise BridgeError(f"{op.name} works on 0-d tensors only", fix="use StableHLO's slice and concatenate")
    return [op.operands[0]]


def _constant(op: ir.Operation) -> list[ir.Value]:
    value = op.attributes["value"]
    if not isinstance(op.result.type, ir.RankedTensorType):
        value = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], op.result.type), value)
    return [hlo.create("constant", value.type, [], value=value).value]


# MLIR's canonicalizer turns some scf ops into the two from arith.
_CONVERSIONS: dict[str, Callable[[ir.Operation], list[ir.Value]]] = {
    "scf.if": _if,
    "scf.while": _while,
    "scf.for": _for,
    "tensor.extract": _same_value,
    "tensor.from_elements": _same_value,
    "arith.constant": _constant,
    "arith.select": lambda op: [hlo.select(*map(_tensor, op.operands)).value],
}


@register_pass("scf-to-stablehlo")
def scf_to_stablehlo(module: ir.Operation) -> None:
    """Replace scf.if, scf.for and scf.while by stablehlo.if and stablehlo.while."""
    ops = [op for op in walk(module) if op.name in _CONVERSIONS]
    for op in ops:
        if op.name == "scf.for":
            counter = op.regions[0].blocks[0].arguments[0]
            counter.set_type(ir.RankedTensorType.get([], counter.type))
    for op in ops:
        with before(op):
            converted = _CONVERSIONS[op.name](op)
        replace(op, converted)
