"""The functional collectives of `torch.distributed`. Each rank is one of StableHLO's replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.torch_distributed import COLLECTIVES, ranks_of
from bridge.errors import BridgeError
from bridge.hlo import Spec, Tensor
from bridge.ir.context import source_line
from bridge.ir.walk import walk
from bridge.lowering.table import rule

_COMBINERS = {"sum": "add", "avg": "add", "product": "multiply", "min": "minimum", "max": "maximum"}
_COMBINERS |= {"band": "and", "bor": "or", "bxor": "xor"}


def _groups(group: Any) -> np.ndarray:
    """The ranks of this group and of its fellows, which are those along the same dimension of a device mesh."""
    ranks, world = ranks_of(group)
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if step > 0 and world % (len(ranks) * step) == 0:
        groups = np.arange(world).reshape(-1, len(ranks), step).swapaxes(1, 2).reshape(-1, len(ranks))
        if ranks in groups.tolist():
            return groups
    cause = f"a collective runs on the ranks {ranks}, which are no dimension of a mesh of {world}"
    raise BridgeError(cause, fix="use the whole world, or a group of a DeviceMesh")


def _collective(name: str, out: Spec, x: Tensor, group: Any, how: str | None = None, **dims: int) -> Tensor:
    if how is not None and how not in _COMBINERS:
        raise BridgeError(f"a collective cannot reduce by {how}", fix=f"use one of {', '.join(_COMBINERS)}")
    groups = _groups(group)
    replicas = ir.DenseElementsAttr.get(np.ascontiguousarray(groups, np.int64))
    op = hlo.create_op(name, [out.type], [x], regions=int(how is not None), replica_groups=replicas, **dims)
    if how is not None:
        hlo.scalar_region(op.regions[0], [x.dtype] * 2, lambda a, b: [hlo.combine(_COMBINERS[how], a, b)])
    return Tensor(op.result) / groups.shape[1] if how == "avg" else Tensor(op.result)


def _all_gather(out: Spec, x: Tensor, size: int, group: Any) -> Tensor:
    return _collective("all_gather", out, x if x.ndim else hlo.reshape(x, [1]), group, all_gather_dim=0)


def _all_to_all(out: Spec, x: Tensor, received: Sequence[Any], sent: Sequence[Any], group: Any) -> Tensor:
    if not hlo.is_static([*received, *sent]) or len({*received, *sent}) > 1:
        raise BridgeError("StableHLO's all_to_all needs parts of one size", fix="pad them to that")
    count = _groups(group).shape[1]
    return _collective("all_to_all", out, x, group, split_dimension=0, concat_dimension=0, split_count=count)


_RULES: dict[str, Any] = {
    "all_reduce": lambda out, x, how, group: _collective("all_reduce", out, x, group, how.lower()),
    "all_gather_into_tensor": _all_gather,
    "reduce_scatter_tensor": lambda out, x, how, _, group: _collective(
        "reduce_scatter", out, x, group, how.lower(), scatter_dimension=0
    ),
    "all_to_all_single": _all_to_all,
    **dict.fromkeys(("wait_tensor", "_wrap_tensor_autograd"), lambda out, x: x),
}
for _name in (name for name in _RULES if hasattr(COLLECTIVES, name)):
    rule(getattr(COLLECTIVES, _name).default)(_RULES[_name])


def refuse_replicas(module: ir.Operation) -> None:
    """Raise if the program talks to other replicas of itself. Our targets run one."""
    for op in walk(module):
        if "replica_groups" in op.attributes and np.size(op.attributes["replica_groups"]) > 1:
            cause = f"{op.name} needs {np.size(op.attributes['replica_groups'])} replicas, and this target runs one"
            fix = "export the stablehlo stage for a runtime that has them"
            raise BridgeError(cause, fix=fix).at(source_line(op.location))
