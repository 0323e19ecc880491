"""Scattering along one dimension by a kernel. XLA would first write out an index for every dimension."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from bridge import hlo
from bridge import kernels as k

_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_COMBINERS: dict[str, Callable[[k.Value, k.Value], Any]] = {
    "replace": lambda old, new: new,
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": lambda old, new: k.select((old > new) | (old != old), old, new),
    "minimum": lambda old, new: k.select((old < new) | (old != old), old, new),
}


@functools.cache
def _target(how: str, dtype: torch.dtype) -> str:
    def planes(_: k.Value, start: k.Value, stop: k.Value, size: k.Value, *pointers: k.Pointer) -> None:
        shape, x, indices, updates = pointers
        count, inner = shape[1], shape[2]
        with k.loop(start, stop) as plane, k.loop(plane * count, (plane + 1) * count) as row, k.loop(inner) as j:
            index = indices[row * inner + j]
            with k.when((index >= 0) & (index < size)):
                place = (plane * size + index) * inner + j
                x[place] = _COMBINERS[how](x[place], updates[row * inner + j])

    def kernel(frame: k.Frame) -> None:
        pointers = (
            frame.operand_shape(1),
            frame.result(0, dtype),
            frame.operand(1, torch.int64),
            frame.operand(2, dtype),
        )
        k.parallel(frame.result_shape(0)[0], planes, frame.result_shape(0)[1], *pointers)

    name = f"bridge_scatter_{how}_{str(dtype).removeprefix('torch.')}"
    return k.Library(name, {"run": kernel}, sources=[__name__]).target("run")


def scatter(x: hlo.Tensor, index: hlo.Tensor, updates: hlo.Tensor, *, dim: int, how: str) -> list[hlo.Tensor] | None:
    """`torch.scatter` and its kin, if `index` has the sizes of `x` in all other dimensions."""
    if type(dim) is not int or dim not in range(x.ndim) or how not in _COMBINERS or x.dtype not in _DTYPES:
        return None
    types = (index.dtype, updates.dtype, updates.shape, hlo.with_size(index.shape, dim, x.shape[dim]))
    if index.ndim != x.ndim or types != (torch.int64, x.dtype, index.shape, x.shape):
        return None
    outer, inner = math.prod(x.type.shape[:dim]), math.prod(x.type.shape[dim + 1 :])
    operands = [hlo.reshape(y, (outer, y.shape[dim], inner)) for y in (x, index, updates)]
    return [
        hlo.reshape(hlo.custom_call(_target(how, x.dtype), [operands[0].type], operands, in_place={0: 0})[0], x.shape)
    ]
