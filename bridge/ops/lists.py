"""Lists of tensors on a custom op. IRDL gives all values of a list one type, so a mixed list becomes one tuple."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.walk import producer, replace, users

_ELEMENT = "stablehlo.get_tuple_element"


def packed_types(types: Sequence[ir.Type]) -> list[ir.Type]:
    return list(types) if len(set(types)) <= 1 else [ir.TupleType.get_tuple(list(types))]


def packed(values: Sequence[ir.Value]) -> list[ir.Value]:
    types = packed_types([value.type for value in values])
    if len(types) == len(values):
        return list(values)
    return [ir.Operation.create("stablehlo.tuple", results=types, operands=list(values)).result]


def _is_packed(values: Sequence[ir.Value]) -> bool:
    return len(values) == 1 and isinstance(values[0].type, ir.TupleType)


def unpacked(operands: Sequence[ir.Value]) -> list[ir.Value]:
    if not _is_packed(operands):
        return list(operands)
    source = producer(operands[0])
    if source is None or source.name != "stablehlo.tuple":
        raise BridgeError("a tuple operand must come straight from stablehlo.tuple")
    return list(source.operands)


def operand_values(op: ir.Operation) -> list[ir.Value]:
    return [value for operand in op.operands for value in unpacked([operand])]


def result_types(op: ir.Operation) -> list[ir.Type]:
    if not _is_packed(op.results):
        return list(op.results.types)
    return [op.result.type.get_type(position) for position in range(op.result.type.num_types)]


def result_values(op: ir.Operation) -> list[ir.Value]:
    """Build at the insertion point, which must follow `op`."""
    if not _is_packed(op.results):
        return list(op.results)
    positions = (ir.IntegerAttr.get(ir.IntegerType.get_signless(32), k) for k in range(op.result.type.num_types))
    return [
        ir.Operation.create(_ELEMENT, results=[kind], operands=[op.result], attributes={"index": position}).result
        for kind, position in zip(result_types(op), positions, strict=True)
    ]


def replace_results(op: ir.Operation, values: Sequence[hlo.Tensor]) -> None:
    """`replace`, with one value for each of `result_types`."""
    if not _is_packed(op.results):
        return replace(op, [value.value for value in values])
    for user in users(op.result):
        if user.name != _ELEMENT:
            raise BridgeError(f"{user.name} uses the results of {op.name} as a tuple", fix=f"take them with {_ELEMENT}")
        user.result.replace_all_uses_with(values[user.attributes["index"].value].value)
        user.operands[0] = _stand_in(op, values)
    return op.erase()


def _stand_in(op: ir.Operation, values: Sequence[hlo.Tensor]) -> ir.Value:
    """Erasing the users would spoil a walk that is under way, so they are left dead for `cse` to remove."""
    with ir.InsertionPoint(op), op.location:
        return hlo.create_op("tuple", [op.result.type], values).result
