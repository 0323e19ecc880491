"""`while_loop`: a test and a body. It is `scf.for` if it counts and else `scf.while`, and then `stablehlo.while`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.autodiff.loops import count_trips, reverse_loop
from bridge.errors import BridgeError
from bridge.graph.regions import RegionCall, RegionOp, register_region_op, trip_count
from bridge.ir.context import before
from bridge.ir.walk import terminator
from bridge.lowering.control_flow import fill, ir_values, require_same_types, scalar
from bridge.lowering.importer import Subgraph
from bridge.lowering.scf_to_stablehlo import as_carry, as_tensor, move_region
from bridge.ops.effects import check
from bridge.ops.opaque import wrap

_CARRY_CHANGED = "the loop's carry starts as {} but the body returns {}"


def _evaluate(call: RegionCall) -> Sequence[Any]:
    carries = call.carries
    while call.run(0, *carries)[0]:
        carries = call.run(1, *carries)
    return carries


def _lower_counted(call: RegionCall, count: hlo.Tensor) -> list[Any]:
    def trip(counter: ir.Value, *values: ir.Value) -> list[ir.Value]:
        i = ir.Operation.create("tensor.from_elements", results=[count.type], operands=[counter]).result
        return ir_values(call.run(1, *map(wrap, (i, *values)))[1:])

    start = ir_values(call.carries[1:])
    types = [value.type for value in start]
    bounds = [scalar(bound, torch.int64) for bound in (0, count, 1)]
    op = ir.Operation.create("scf.for", results=types, operands=[*bounds, *start], regions=1)
    require_same_types(types, fill(op.regions[0], [bounds[0].type, *types], "scf.yield", trip), _CARRY_CHANGED)
    return [hlo.binary("maximum", count, 0), *map(wrap, op.results)]


def _lower(call: RegionCall) -> list[Any]:
    test = call.regions[0]
    if (counting := trip_count(test.graph)) is not None:
        (count,) = Subgraph(counting, test.sizes)(*call.inputs)
        return _lower_counted(call, hlo.convert(count, torch.int64))
    start = ir_values(call.carries)
    types = [value.type for value in start]
    op = ir.Operation.create("scf.while", results=types, operands=start, regions=2)
    fill(op.regions[0], types, "scf.condition", lambda *xs: [scalar(call.run(0, *map(wrap, xs))[0], torch.bool), *xs])
    returned = fill(op.regions[1], types, "scf.yield", lambda *xs: ir_values(call.run(1, *map(wrap, xs))))
    require_same_types(types, returned, _CARRY_CHANGED)
    return list(map(wrap, op.results))


def _while_to_stablehlo(op: ir.Operation) -> list[ir.Value]:
    test = op.regions[0].blocks[0]
    verdict, *forwarded = terminator(test).operands
    if forwarded != list(test.arguments):
        raise BridgeError("scf.condition changes the loop's carry", fix="forward the region's arguments as they are")
    converted = hlo.create_op("while", op.results.types, list(map(as_carry, op.operands)), regions=2)
    move_region(op.regions[0], converted.regions[0], [verdict])
    move_region(op.regions[1], converted.regions[1])
    return list(converted.results)


def _for_to_stablehlo(op: ir.Operation) -> list[ir.Value]:
    (start, stop, step), carry = map(as_tensor, op.operands[:3]), list(map(as_carry, op.operands[3:]))
    types = [value.type for value in (start, *carry)]
    if (known := hlo.constant_value(step)) is None or known <= 0:
        check(step > 0, "the step of scf.for must be positive, but is {}", value=step, error=ValueError)
        stop = hlo.select(step > 0, stop, start)
    converted = hlo.create_op("while", types, [start, *carry], regions=2)
    hlo.fill_region(converted.regions[0], types, lambda i, *_: [i < stop])
    body = op.regions[0].blocks[0]
    with before(end := terminator(body)):
        following = hlo.Tensor(body.arguments[0]) + step
    move_region(op.regions[0], converted.regions[1], [following.value, *end.operands])
    return list(converted.results)[1:]


register_region_op(
    RegionOp(
        "while_loop",
        target=torch.ops.higher_order.while_loop,
        has_carries=True,
        tests=1,
        evaluate=_evaluate,
        lower=_lower,
        forward=count_trips,
        reverse=reverse_loop,
        ir_ops={"scf.while": _while_to_stablehlo, "scf.for": _for_to_stablehlo},
    )
)
