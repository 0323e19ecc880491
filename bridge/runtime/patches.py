"""Returning only what a program changes in a large argument, such as one position of a cache.

XLA copies an argument that it does not own before it writes to it. So `main` gives positions and values in place of the
whole new tensor, and the caller stores those once the call has succeeded.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.adapters.mlir import stablehlo
from bridge.ir.context import before
from bridge.ir.dtypes import FLOAT8
from bridge.ir.passes import run_passes
from bridge.ir.walk import main_function, operations, producer, replace, set_operands, terminator
from bridge.lowering import signature

_MIN_BYTES = 64 << 10
_MAX_SHARE = 1 / 8
_MAX_PATCHES = 64
_NO_PUT = (torch.uint16, torch.uint32, torch.uint64, *FLOAT8)

Term = tuple[ir.Value, int, int]
"""A start that is known at run time, the largest that it is clamped to, and the stride that it counts in."""


@dataclasses.dataclass(frozen=True)
class _View:
    """Where a value's elements lie in an argument, in row-major order. A dimension of size 1 has stride 0."""

    root: ir.Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    terms: frozenset[tuple[Term, int]] = frozenset()
    """Each further part of the offset, and how often it counts."""

    def reshaped(self, shape: Sequence[int]) -> _View | None:
        if self.strides == _row_major(self.shape):
            return dataclasses.replace(self, shape=tuple(shape), strides=_row_major(shape))
        kept = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        if [size for size, _ in kept] != [size for size in shape if size != 1]:
            return None
        strides = iter(stride for _, stride in kept)
        return dataclasses.replace(
            self, shape=tuple(shape), strides=tuple(0 if n == 1 else next(strides) for n in shape)
        )

    def window(self, starts: Sequence[int | ir.Value], shape: Sequence[int]) -> _View:
        offset, terms = self.offset, collections.Counter(dict(self.terms))
        for start, size, whole, stride in zip(starts, shape, self.shape, self.strides, strict=True):
            known = start if isinstance(start, int) else hlo.constant_value(hlo.Tensor(start))
            if known is not None or size == whole:
                offset += min(max(int(known or 0), 0), whole - size) * stride
            else:
                terms[start, whole - size, stride] += 1
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, self.strides, strict=True))
        return _View(self.root, tuple(shape), strides, offset, frozenset(terms.items()))

    def positions(self) -> hlo.Tensor:
        found = hlo.full(self.shape, self.offset, torch.int64)
        for (start, most, stride), count in sorted(self.terms, key=lambda term: term[0][1:]):
            found += _clamped(hlo.Tensor(start), most) * (stride * count)
        for dim, stride in enumerate(self.strides):
            found += hlo.iota(self.shape, dim) * stride if stride else 0
        return found


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(0 if size == 1 else math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))


def _clamped(index: hlo.Tensor, most: int) -> hlo.Tensor:
    return hlo.binary("minimum", hlo.binary("maximum", hlo.convert(index, torch.int64), 0), most)


Patch = tuple[_View, ir.Operation]
"""An update or a scatter, with the view of the tensor that it writes to."""
Traced = tuple[_View, tuple[Patch, ...]]


def _is_plain_scatter(op: ir.Operation) -> bool:
    """Whether it replaces whole rows, as `hlo.scatter` does."""
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    x, vectors, updates = (value.type for value in list(op.operands)[:3])
    count, block = len(numbers.inserted_window_dims), op.regions[0].blocks[0]
    leading = numbers.inserted_window_dims == numbers.scattered_dims_to_operand_dims == [*range(count)]
    is_rows = updates.shape == [*vectors.shape[:-1], *x.shape[count:]] and numbers.index_vector_dim == vectors.rank - 1
    is_rows = is_rows and numbers.update_window_dims == [*range(vectors.rank - 1, updates.rank)]
    return len(op.results) == 1 and leading and is_rows and list(terminator(block).operands) == [block.arguments[1]]


def _step(op: ir.Operation, known: dict[ir.Value, Traced]) -> Traced | None:
    """What the result of `op` is of an argument, whose view its first operand is."""
    (view, patches), name, operands = known[op.operands[0]], op.name.removeprefix("stablehlo."), list(op.operands)
    found: _View | None = None
    if name == "reshape":
        found = view.reshaped(op.result.type.shape)
    elif name == "transpose":
        order = list(op.attributes["permutation"])
        found = dataclasses.replace(
            view, shape=tuple(op.result.type.shape), strides=tuple(view.strides[d] for d in order)
        )
    elif name == "slice" and set(op.attributes["strides"]) <= {1}:
        found = view.window(list(op.attributes["start_indices"]), op.result.type.shape)
    elif name == "dynamic_slice":
        found = view.window(operands[1:], op.result.type.shape)
    elif name == "dynamic_update_slice":
        inner, later = known.get(operands[1], (None, ()))
        is_nested = inner == view.window(operands[2:], operands[1].type.shape) and later[: len(patches)] == patches
        return view, later if is_nested else (*patches, (view, op))
    elif name == "scatter" and _is_plain_scatter(op):
        return view, (*patches, (view, op))
    return (found, patches) if found else None


def _written(op: ir.Operation) -> hlo.Tensor:
    return hlo.Tensor(op.operands[2 if op.name == "stablehlo.scatter" else 1])


def _row_indices(op: ir.Operation) -> tuple[list[hlo.Tensor], hlo.Tensor]:
    """A scatter's indices, clamped, and where they were inside."""
    vectors = hlo.convert(hlo.Tensor(op.operands[1]), torch.int64)
    given = [hlo.pick(vectors, vectors.ndim - 1, k) for k in range(vectors.type.shape[-1])]
    indices = [_clamped(index, size - 1) for index, size in zip(given, op.result.type.shape, strict=False)]
    return indices, hlo.reduce("and", hlo.compare("EQ", hlo.stack(given), hlo.stack(indices)), [0])


def _pair(view: _View, op: ir.Operation) -> list[hlo.Tensor]:
    """The positions that one patch writes, and their values."""
    values = _written(op)
    if op.name != "stablehlo.scatter":
        return [view.window(list(op.operands)[2:], values.type.shape).positions(), values]
    indices, is_inside = _row_indices(op)
    row = view.window([0] * len(view.shape), (*[1] * len(indices), *view.shape[len(indices) :]))
    starts = sum(index * stride for index, stride in zip(indices, view.strides, strict=False))
    starts, is_inside = (hlo.broadcast_in_dim(x, values.shape, range(x.ndim)) for x in (starts, is_inside))  # type: ignore[union-attr,arg-type]
    old = hlo.gather(hlo.Tensor(op.operands[0]), indices)
    return [starts + hlo.reshape(row.positions(), view.shape[len(indices) :]), hlo.select(is_inside, values, old)]


def _for_readers(op: ir.Operation) -> None:
    """Write one row or one window as a choice for each element, which XLA fuses into the ops that read it."""
    x, values = hlo.Tensor(op.operands[0]), _written(op)
    with before(op):
        if op.name == "stablehlo.scatter":
            indices, is_chosen = _row_indices(op)
            if math.prod(is_chosen.type.shape) != 1:
                return
            starts: list[Any] = [*(hlo.reshape(index, ()) for index in indices), *[0] * (x.ndim - len(indices))]
            is_chosen, values = (
                hlo.reshape(is_chosen, ()),
                hlo.reshape(values, (*[1] * len(indices), *x.shape[len(indices) :])),
            )
        else:
            starts, is_chosen = list(map(hlo.Tensor, list(op.operands)[2:])), hlo.constant(True)
        for dim, (size, whole) in enumerate(zip(values.type.shape, x.type.shape, strict=True)):
            if size not in (1, whole):
                return
            if size != whole:
                is_chosen &= hlo.compare("EQ", hlo.iota(x.shape, dim), _clamped(starts[dim], whole - 1))
        new = hlo.select(hlo.broadcast_to(is_chosen, x.shape), values, x)
    replace(op, [new.value])


def return_patches(module: ir.Operation) -> list[int]:
    """Change the results of `main` in place. Returns `Executable.patches`."""
    main = main_function(module)
    block, (arguments, roles) = signature.body(main), signature.roles(main)
    known: dict[ir.Value, Traced] = {}
    for root in (block.arguments[entry[signature.WRITES].value] for entry in roles if signature.WRITES in entry):
        shape, dtype = root.type.shape, hlo.Tensor(root).dtype
        if root.type.has_static_shape and math.prod(shape) * dtype.itemsize >= _MIN_BYTES and dtype not in _NO_PUT:
            known[root] = _View(root, tuple(shape), _row_major(shape)), ()
    for op in operations(block) if known else ():
        if len(op.results) == 1 and len(op.operands) and op.operands[0] in known and (found := _step(op, known)):
            known[op.result] = found
    results, counts, patched = [], [], dict[ir.Operation, None]()
    with before(end := terminator(block)):
        for result, entry in zip(end.operands, roles, strict=True):
            root = block.arguments[entry[signature.WRITES].value] if signature.WRITES in entry else None
            view, patches = known.get(result, (None, ())) if root is not None else (None, ())
            share = sum(math.prod(_written(op).type.shape) for _, op in patches) / max(math.prod(result.type.shape), 1)
            patches = patches if patches and view == known.get(root, [None])[0] and share <= _MAX_SHARE else ()
            patches = patches if len(patches) <= _MAX_PATCHES else ()
            results += [x.value for patch in patches for x in _pair(*patch)] or [result]
            counts += [] if root is None else [len(patches)]
            patched |= dict.fromkeys(_updates_behind(result) if patches else ())
    if not any(counts):
        return []
    set_operands(end, results)
    del main.attributes["res_attrs"]
    signature.declare(main, arguments, [])
    for op in patched:
        _for_readers(op)
    run_passes(module, ["cse"])
    return counts


def _updates_behind(value: ir.Value) -> list[ir.Operation]:
    """The updates on the way from an argument to its new value."""
    found = []
    while (op := producer(value)) is not None:
        found += [op] if op.name in ("stablehlo.scatter", "stablehlo.dynamic_update_slice") else []
        value = op.operands[0]
    return found
