"""Whether tensors share memory, by their addresses: one storage may hold disjoint tensors, and two the same bytes."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge.adapters.torch import FakeTensor
from bridge.errors import BridgeError

_MAX_WORK = 100_000
"""The exact question is NP-complete. Past so many candidates, tensors count as overlapping."""


class SharedMemoryError(BridgeError):
    """A program that was captured for distinct inputs would change one that overlaps another. Nothing has run."""


def _start(tensor: torch.Tensor) -> int:
    """A fake tensor has no address, so its storage counts as lying at one that is not null."""
    offset: Any = tensor.storage_offset()
    return 64 + offset * tensor.itemsize if type(tensor) is FakeTensor else tensor.data_ptr()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    start = _start(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It must not be read, since they may be a GPU's."""
    layout = {"shape": tuple(tensor.shape), "strides": tuple(step * tensor.itemsize for step in tensor.stride())}
    interface = {"version": 3, "data": (_start(tensor), True), "typestr": f"V{tensor.itemsize}", **layout}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two dense tensors, or two fake views of one tensor with fixed sizes, have a byte in common."""
    (a_start, a_stop), (b_start, b_stop) = _span(a), _span(b)
    if max(a_start, b_start) >= min(a_stop, b_stop):
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> int | None:
    """One of the positions in `written` whose tensor overlaps another of `tensors`, if there is one."""
    spans, reach = list(map(_span, tensors)), 0
    for start, stop in sorted(spans):
        if start < reach:
            break
        reach = stop
    else:
        return None
    for position in written:
        start, stop = spans[position]
        near = (k for k, (low, high) in enumerate(spans) if low < stop and start < high and k != position)
        if any(overlap(tensors[position], tensors[k]) for k in near):
            return position
    return None
