"""Sorting by a kernel: a radix sort, or insertion where only a few elements are wanted."""

from __future__ import annotations

import functools
import math

import torch

from bridge import hlo
from bridge import kernels as k
from bridge.lowering.native.rows import along_rows

_DIGIT, _MAX_INSERTED = 8, 64
_MAX_TOP = 256
_MIN_ELEMENTS = 1 << 10


def _insert(keys: k.Pointer, length: k.Value, order: k.Pointer, wanted: k.Value) -> None:
    worst = k.variable(keys[0])
    with k.loop(length) as j, k.when((j < wanted) | (keys[j] < worst)):
        place, key = k.variable(k.minimum(j, wanted - 1)), keys[j]
        order[place] = j  # So that the test below never reads an unset index.
        with k.repeat_while(lambda: (place > 0) & (key < keys[order[k.maximum(place - 1, 0)]])):
            order[place] = order[place - 1]
            place.set(place - 1)
        order[place] = j
        worst.set(keys[order[k.minimum(j, wanted - 1)]])


def _radix(keys: k.Pointer, length: k.Value, order: k.Pointer, spare: k.Pointer) -> None:
    """Each pass moves the indices from one array to the other. There is an even number of them."""
    bits, starts = keys.dtype.itemsize * 8, k.allocate(1 << _DIGIT, torch.int64)
    with k.loop(length) as j:
        order[j] = j
    with k.loop(0, bits, _DIGIT) as shift:
        pair = [k.select(shift % (2 * _DIGIT) == 0, x.address, y.address) for x, y in ((order, spare), (spare, order))]
        source, target = (k.Pointer.at(address, torch.int64) for address in pair)

        def digit(position: k.Value) -> k.Value:
            return (keys[position].to(torch.int64) ^ -(1 << (bits - 1))) >> shift & (1 << _DIGIT) - 1

        with k.loop(1 << _DIGIT) as bucket:
            starts[bucket] = 0
        with k.loop(length) as j:
            starts[digit(j)] = starts[digit(j)] + 1
        total = k.variable(0)
        with k.loop(1 << _DIGIT) as bucket:
            size, starts[bucket] = starts[bucket], total
            total.set(total + size)
        with k.loop(length) as j:
            place = starts[bucket := digit(position := source[j])]
            target[place], starts[bucket] = position, place + 1


def _rows(
    _: k.Value,
    start: k.Value,
    stop: k.Value,
    keys: k.Pointer,
    length: k.Value,
    order: k.Pointer,
    wanted: k.Value,
    spare: k.Pointer,
) -> None:
    with k.loop(start, stop) as row:
        with k.when((wanted < length) | (length <= _MAX_INSERTED)):
            _insert(keys + row * length, length, order + row * wanted, wanted)
        with k.otherwise():
            _radix(keys + row * length, length, order + row * length, spare + start * length)


@functools.cache
def _target(dtype: torch.dtype) -> str:
    def kernel(frame: k.Frame) -> None:
        rows, length = frame.operand_shape(0)[0], frame.operand_shape(0)[1]
        given = frame.operand(0, dtype), length, frame.result(0, torch.int64), frame.result_shape(0)[1]
        k.parallel(rows, _rows, *given, frame.result(1, torch.int64), worthwhile=rows * length > 1 << 13)

    return k.Library(f"bridge_sort_{dtype.itemsize}", {"run": kernel}, sources=[__name__]).target("run")


def _keys(x: hlo.Tensor) -> hlo.Tensor:
    """Signed integers in the order of `x`. All NaNs are the largest, and both zeros are equal."""
    dtype = torch.int64 if x.dtype.itemsize == 8 or x.dtype is torch.uint32 else torch.int32
    if not x.dtype.is_floating_point:
        return hlo.bitcast(x, dtype) ^ -(2**63) if x.dtype is torch.uint64 else hlo.convert(x, dtype)
    x, largest = hlo.convert(x, torch.float64 if dtype is torch.int64 else torch.float32), torch.iinfo(dtype).max
    bits = hlo.bitcast(x, dtype)
    return hlo.select(hlo.compare("NE", x, x), largest, hlo.select(bits < 0, -(bits & largest), bits))


def sort(x: hlo.Tensor, *, dim: int, descending: bool, wanted: int | None = None) -> list[hlo.Tensor] | None:
    """The values and the indices of a stable sort. Only the first `wanted` of each row need be right."""

    def call(rows: hlo.Tensor) -> list[hlo.Tensor]:
        count, length = rows.type.shape
        kept = wanted if wanted and wanted <= min(_MAX_TOP, length // 16) else length
        keys = ~_keys(rows) if descending else _keys(rows)
        types = [hlo.tensor_type((count, size), torch.int64) for size in (kept, length if kept == length else 1)]
        indices = hlo.custom_call(_target(keys.dtype), types, [keys])[0]
        values = hlo.gather(hlo.reshape(rows, [count * length]), [hlo.iota(indices.shape) * length + indices])
        return [hlo.pad(part, 0, [0, 0], [0, length - kept]) for part in (values, indices)]

    return None if math.prod(x.type.shape) < _MIN_ELEMENTS or x.dtype.is_complex else along_rows(call, x, dim)
