"""The ops with which `graph.deferred.vectorize` gathers its operands."""

from __future__ import annotations

import torch

from bridge import hlo
from bridge.graph.deferred import vectorize  # noqa: F401  It defines the ops.
from bridge.hlo import Spec, Tensor
from bridge.lowering.table import rule


@rule(torch.ops.bridge.take_rows.default)
def _take_rows(out: Spec, x: Tensor, positions: Tensor) -> Tensor:
    return hlo.gather(x, [positions])


@rule(torch.ops.bridge.sum_rows.default)
def _sum_rows(out: Spec, rows: Tensor, positions: Tensor, count: int) -> Tensor:
    return hlo.scatter(hlo.full(out.shape, 0, out.dtype), [positions], rows, lambda a, b: a + b)
