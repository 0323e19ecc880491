"""Giving a kernel the lines along one dimension as the rows of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from bridge import hlo


def along_rows(call: Callable[[hlo.Tensor], Iterable[hlo.Tensor]], x: hlo.Tensor, dim: int) -> list[hlo.Tensor] | None:
    """`call` takes and returns matrices of one shape. None if `x` has no such dimension."""
    if type(dim) is not int or dim not in range(x.ndim):
        return None
    order = [*range(dim), *range(dim + 1, x.ndim), dim]
    *outer, length = (moved := hlo.transpose(x, order)).type.shape
    results = call(hlo.reshape(moved, (math.prod(outer), length)))
    return [hlo.transpose(hlo.reshape(part, moved.shape), list(map(order.index, range(x.ndim)))) for part in results]
