"""`switch`: one of several regions, chosen by an index. It is `scf.index_switch`, and then `stablehlo.case`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.autodiff.tape import reverse_branches
from bridge.capture.control_flow.primitives import as_integer, call_branches, cond, in_foreign_trace
from bridge.errors import BridgeError, bridge_error_like
from bridge.graph.regions import RegionCall, RegionOp, register_region_op
from bridge.lowering.control_flow import build_branches, scalar
from bridge.lowering.scf_to_stablehlo import as_tensor, move_region


def _lower(call: RegionCall) -> list[Any]:
    """`scf.index_switch` has its default region first. That is the last branch."""
    index = ir.Operation.create("arith.index_cast", [ir.IndexType.get()], [scalar(call.operands[0], torch.int64)])
    *cases, default = call.regions
    numbers = ir.DenseI64ArrayAttr.get(list(range(len(cases))))
    return build_branches("scf.index_switch", index.result, call._replace(regions=[default, *cases]), cases=numbers)


def _to_stablehlo(op: ir.Operation) -> list[ir.Value]:
    """`stablehlo.case` numbers its branches from 0, and takes the last for any other index."""
    index, numbers = hlo.convert(as_tensor(op.operands[0]), torch.int64), list(op.attributes["cases"])
    if numbers == list(range(len(numbers))):
        position = hlo.select((index >= 0) & (index < len(numbers)), index, len(numbers))
    else:
        position = hlo.constant(len(numbers))
        for k, number in enumerate(numbers):
            position = hlo.select(hlo.compare("EQ", index, number), k, position)
    converted = hlo.create_op("case", op.results.types, [hlo.convert(position, torch.int32)], regions=len(op.regions))
    default, *cases = op.regions
    for source, target in zip([*cases, default], converted.regions, strict=True):
        move_region(source, target)
    return list(converted.results)


_SWITCH = register_region_op(
    RegionOp(
        "switch",
        operands=1,
        evaluate=lambda call: call.run(int(call.operands[0])),
        lower=_lower,
        reverse=reverse_branches,
        ir_ops={"scf.index_switch": _to_stablehlo},
    )
)


def _bisect(index: torch.Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any], first: int) -> Any:
    """A tree of `cond`s, which Dynamo and `torch.export` know. `first` is the index of `branches[0]`."""
    if len(branches) == 1:
        return branches[0](*operands)
    half = len(branches) // 2
    return cond(
        index < first + half,
        lambda: _bisect(index, branches[:half], operands, first),
        lambda: _bisect(index, branches[half:], operands, first + half),
    )


def switch(index: int | torch.Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any] = ()) -> Any:
    """`branches[index](*operands)`, decided at run time.

    `index` is an int or an integer tensor of one element. The branches return pytrees that agree in structure, shapes
    and dtypes, and may return their inputs. An index below 0 or past the last branch raises a `BridgeError` that is
    also an `IndexError`, in eager and in a compiled call alike.
    """
    if not isinstance(branches, (tuple, list)) or not branches or not all(callable(branch) for branch in branches):
        raise BridgeError("the branches of switch must be a list of functions", fix="pass at least one, as in [f, g]")
    if not isinstance(operands, (tuple, list)):
        raise BridgeError("the operands of switch must be a tuple", fix="write (x,) for a single one")
    message = f"switch has no branch {{}}: its index must be from 0 to {len(branches) - 1}"
    if issubclass(type(index), int):  # A run-time `Number` is an instance too.
        if not 0 <= index < len(branches):
            raise bridge_error_like(IndexError)(message.format(index))
        return cond(True, branches[index], None, operands)
    if isinstance(index, torch.Tensor) and index.ndim and index.numel() == 1:
        index = index.reshape(())
    index = as_integer(index, "the index").long()
    torch.ops.bridge.check((index >= 0) & (index < len(branches)), index, message, "IndexError")
    if in_foreign_trace():
        return _bisect(index, branches, operands, 0)
    return call_branches(_SWITCH, index, branches, operands)
