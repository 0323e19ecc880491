"""StableHLO's control flow as `scf` ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_mlir import ir

from bridge import hlo
from bridge.ir.context import before
from bridge.ir.walk import inline_region, replace, set_operands, terminator, walk


def _scalar(value: ir.Value) -> ir.Value:
    return hlo.create_op("tensor.extract", [value.type.element_type], [hlo.Tensor(value)]).result


def _move(source: ir.Region, target: ir.Region) -> None:
    if (end := terminator(source.blocks[0])).name == "stablehlo.return":
        set_operands(end, list(end.operands), "scf.yield")
    source.blocks[0].append_to(target)


def _with_regions(name: str, op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Operation:
    converted = ir.Operation.create(name, op.results.types, list(operands), regions=len(op.regions))
    for source, target in zip(op.regions, converted.regions, strict=True):
        _move(source, target)
    return converted


def _while(op: ir.Operation) -> ir.Operation:
    test = op.regions[0].blocks[0]
    with before(end := terminator(test)):
        verdict = _scalar(end.operands[0])
    set_operands(end, [verdict, *test.arguments], "scf.condition")
    return _with_regions("scf.while", op, op.operands)


def _case(op: ir.Operation, position: int = 0) -> ir.Operation:
    """A chain of `scf.if`, since IREE fails on `scf.index_switch`. The last region is for any other index."""
    is_chosen = hlo.compare("EQ", hlo.Tensor(op.operands[0]), position)
    chain = ir.Operation.create("scf.if", op.results.types, [_scalar(is_chosen.value)], regions=2)
    for k, region in enumerate(chain.regions, position):
        if k in (position, len(op.regions) - 1):
            _move(op.regions[k], region)
        else:
            with ir.InsertionPoint(region.blocks.append()):
                ir.Operation.create("scf.yield", operands=list(_case(op, k).results))
    return chain


_CONVERSIONS: dict[str, Callable[[ir.Operation], ir.Operation]] = {
    "stablehlo.if": lambda op: _with_regions("scf.if", op, [_scalar(op.operands[0])]),
    "stablehlo.while": _while,
    "stablehlo.case": _case,
}


def stablehlo_to_scf(module: ir.Operation, wanted: Callable[[ir.Operation], bool] = lambda op: True) -> None:
    """Convert the branches and loops that are `wanted`."""
    for op in walk(module):
        if op.name in _CONVERSIONS and wanted(op):
            with before(op):
                replace(op, inline_region(op, 0, []) if len(op.regions) == 1 else _CONVERSIONS[op.name](op).results)
