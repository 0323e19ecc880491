"""Ops that hold regions or call out of StableHLO."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch_mlir import ir

from bridge.adapters.mlir import stablehlo
from bridge.hlo.tensor import Size, Tensor, as_tensor, constant, create_op, tensor_type
from bridge.ir.dtypes import element_type

Body = Callable[..., Sequence[Tensor]]


def results_of(op: ir.Operation) -> list[Tensor]:
    """Wrap each result of an op as a `Tensor`."""
    return [Tensor(result) for result in op.results]


def fill_region(region: ir.Region, types: Sequence[ir.Type], body: Body) -> None:
    """Give `region` one block that returns `body(*arguments)`."""
    block = region.blocks.append(*types)
    with ir.InsertionPoint(block):
        create_op("return", [], body(*map(Tensor, block.arguments)))


def scalar_region(region: ir.Region, dtypes: Sequence[torch.dtype], body: Body) -> None:
    """Give `region` one block that returns `body(*scalars)`, for 0-d tensors of these dtypes."""
    fill_region(region, [tensor_type((), dtype) for dtype in dtypes], body)


def elementwise(compute: Callable[..., Tensor], xs: Sequence[Tensor]) -> Tensor:
    """Build `compute(*xs)` for tensors of one type, even if their sizes are dynamic and it needs static ones.

    CHLO's ops do. `compute` must work element by element, and must not loop.
    """
    if xs[0].type.has_static_shape:
        return compute(*xs)
    op = create_op("map", [xs[0].type], xs, regions=1, dimensions=range(xs[0].ndim))
    scalar_region(op.regions[0], [x.dtype for x in xs], lambda *scalars: [compute(*scalars)])
    return Tensor(op.result)


def while_loop(test: Callable[..., Tensor], body: Body, carry: Sequence[Tensor]) -> list[Tensor]:
    """Repeat `carry = body(*carry)` while `test(*carry)`."""
    types = [value.type for value in carry]
    op = create_op("while", types, carry, regions=2)
    fill_region(op.regions[0], types, lambda *values: [test(*values)])
    fill_region(op.regions[1], types, body)
    return results_of(op)


def for_loop(count: Size, body: Body, carry: Sequence[Tensor]) -> list[Tensor]:
    """Repeat `carry = body(i, *carry)` for `i` in `range(count)`."""
    limit = as_tensor(count, torch.int64)
    start = [constant(0), *carry]
    return while_loop(lambda i, *_: i < limit, lambda i, *values: [i + 1, *body(i, *values)], start)[1:]


def custom_call(
    target: str,
    results: Sequence[ir.Type],
    operands: Sequence[Tensor],
    *,
    in_place: Mapping[int, int] | None = None,
    config: Mapping[str, Any] | None = None,
    has_side_effect: bool = False,
) -> list[Tensor]:
    """Call an XLA FFI handler. `in_place` maps a result's position to the operand whose memory it takes over."""
    attributes: dict[str, Any] = {"api_version": ir.IntegerAttr.get(element_type(torch.int32), 4)}
    if config:
        attributes["backend_config"] = config
    if has_side_effect:
        attributes["has_side_effect"] = True
    if in_place:
        aliases = [
            stablehlo.OutputOperandAlias.get([result] if len(results) > 1 else [], operand, [])
            for result, operand in in_place.items()
        ]
        attributes["output_operand_aliases"] = ir.ArrayAttr.get(aliases)
    # Without layouts XLA is free to hand over a transposed buffer.
    attributes["operand_layouts"] = _row_major([operand.type for operand in operands])
    attributes["result_layouts"] = _row_major(results)
    return results_of(create_op("custom_call", results, operands, call_target_name=target, **attributes))


def _row_major(types: Sequence[ir.Type]) -> ir.Attribute:
    orders = [np.arange(kind.rank - 1, -1, -1, dtype=np.int64) for kind in types]
    return ir.ArrayAttr.get([ir.DenseElementsAttr.get(order, type=ir.IndexType.get()) for order in orders])
