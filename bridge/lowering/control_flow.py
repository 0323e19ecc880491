"""Branches and loops as `scf` ops, which unlike StableHLO's can carry opaque types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.capture.control_flow.primitives import trip_count
from bridge.errors import BridgeError
from bridge.graph.nodes import outputs
from bridge.ir.dtypes import element_type
from bridge.ir.walk import operand_types, terminator
from bridge.lowering.importer import Subgraph, as_ir_value
from bridge.lowering.table import rule
from bridge.ops.opaque import wrap

higher_order = torch.ops.higher_order


def _scalar(value: hlo.Operand, dtype: torch.dtype) -> ir.Value:
    tensor = hlo.reshape(hlo.as_tensor(value, dtype), ())
    return hlo.create_op("tensor.extract", [element_type(dtype)], [tensor]).result


def _values(values: Sequence[Any]) -> list[ir.Value]:
    return [as_ir_value(value).value for value in values if value is not None]


def _fill(region: ir.Region, types: Sequence[ir.Type], end: str, body: Callable[..., list[ir.Value]]) -> list[ir.Type]:
    block = region.blocks.append(*types, arg_locs=[ir.Location.current] * len(types))
    with ir.InsertionPoint(block):
        ir.Operation.create(end, operands=body(*block.arguments))
    return operand_types(terminator(block))


def _require_same(first: Sequence[ir.Type], second: Sequence[ir.Type], cause: str) -> None:
    if list(first) != list(second):
        listed = (", ".join(map(str, types)) for types in (first, second))
        raise BridgeError(cause.format(*listed), fix="give both the same types")


@rule(higher_order.cond)
def _cond(out: Any, predicate: hlo.Operand, on_true: Subgraph, on_false: Subgraph, operands: Sequence[Any]) -> Any:
    condition = _scalar(predicate, torch.bool)
    # Only the branches can tell the types of the results, so they are built first.
    draft = ir.Operation.create("scf.if", operands=[condition], regions=2)
    types = _fill(draft.regions[0], [], "scf.yield", lambda: _values(on_true(*operands)))
    others = _fill(draft.regions[1], [], "scf.yield", lambda: _values(on_false(*operands)))
    _require_same(types, others, "one branch returns {} and the other {}")
    op = ir.Operation.create("scf.if", results=types, operands=[condition], regions=2)
    for source, target in zip(draft.regions, op.regions, strict=True):
        source.blocks[0].append_to(target)
    draft.erase()
    results = map(wrap, op.results)
    return [None if output is None else next(results) for output in outputs(on_true.graph)]


_CARRY_CHANGED = "the loop's carry starts as {} but the body returns {}"


def _counted_loop(count: hlo.Tensor, body: Subgraph, carry: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
    def trip(counter: ir.Value, *values: ir.Value) -> list[ir.Value]:
        i = ir.Operation.create("tensor.from_elements", results=[count.type], operands=[counter]).result
        return _values(body(wrap(i), *map(wrap, values), *captured)[1:])

    start = _values(carry[1:])
    types = [value.type for value in start]
    bounds = [_scalar(bound, torch.int64) for bound in (0, count, 1)]
    op = ir.Operation.create("scf.for", results=types, operands=[*bounds, *start], regions=1)
    _require_same(types, _fill(op.regions[0], [bounds[0].type, *types], "scf.yield", trip), _CARRY_CHANGED)
    return [hlo.binary("maximum", count, 0), *map(wrap, op.results)]


@rule(higher_order.while_loop)
def _while(out: Any, test: Subgraph, body: Subgraph, carry: Sequence[Any], captured: Sequence[Any], **_: Any) -> Any:
    if (counting := trip_count(test.graph)) is not None:
        (count,) = Subgraph(counting, test.sizes)(*carry, *captured)
        return _counted_loop(hlo.convert(count, torch.int64), body, carry, captured)

    def decide(*values: ir.Value) -> list[ir.Value]:
        return [_scalar(test(*map(wrap, values), *captured)[0], torch.bool), *values]

    start = _values(carry)
    types = [value.type for value in start]
    op = ir.Operation.create("scf.while", results=types, operands=start, regions=2)
    _fill(op.regions[0], types, "scf.condition", decide)
    returned = _fill(op.regions[1], types, "scf.yield", lambda *values: _values(body(*map(wrap, values), *captured)))
    _require_same(types, returned, _CARRY_CHANGED)
    return list(map(wrap, op.results))
