"""What classical ops of the IR do to NumPy arrays, for the passes that run a program while it is compiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridge import ext, hlo
from bridge.ext import ir

_MAX_KNOWN_ELEMENTS, _MAX_KNOWN_DEPTH = 1 << 22, 50
_RELATIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
"""On integers and bools, NumPy gives what XLA would, and much sooner."""
_NEVER_FOLDED = ("stablehlo.custom_call", "stablehlo.composite", "stablehlo.while")
_STEERING = {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None), "select": slice(1)}
_STEERING |= {"gather": slice(1, 2), "scatter": slice(1, 2)}


def steering(op: ir.Operation, operands: Sequence[Any]) -> Sequence[Any]:
    """Those of an op's operands that say which elements it moves."""
    return operands[_STEERING.get(op.name.removeprefix("stablehlo."), slice(0))]


def overwrites(scatter: ir.Operation) -> bool:
    block = scatter.regions[0].blocks[0]
    return len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]


def indexes_leading_dimensions(op: ir.Operation) -> bool:
    """Whether a gather or a scatter has the form that `hlo.gather` and `hlo.scatter` build."""
    x, (*outer, count) = op.operands[0].type.shape, op.operands[1].type.shape or [0]
    is_gather = op.name == "stablehlo.gather"
    text = str(op.attributes["dimension_numbers" if is_gather else "scatter_dimension_numbers"])
    kept = list(range(len(outer), len(outer) + len(x) - count))
    lists = ([kept] if kept else []) + [list(range(count))] * 2
    is_whole = (op.result if is_gather else op.operands[2]).type.shape == [*outer, *x[count:]]
    listed = [list(map(int, part.partition("]")[0].split(","))) for part in text.split("[")[1:]]
    return is_whole and listed == lists and (not outer or f"index_vector_dim = {len(outer)}" in text)


def _index(op: ir.Operation, x: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, ...] | None:
    places = vectors.astype(np.int64)
    is_plain = indexes_leading_dimensions(op) and ((places >= 0) & (places < x.shape[: places.shape[-1]])).all()
    return tuple(np.moveaxis(places, -1, 0)) if is_plain else None


def _window(x: np.ndarray, starts: Sequence[np.ndarray], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def moved(op: ir.Operation, operands: Sequence[Any]) -> np.ndarray | None:
    """The result of an op that only moves elements about, be they numbers or other objects; None for any other op."""

    def numbers(key: str) -> list[int]:
        return list(op.attributes[key])

    match op.name.removeprefix("stablehlo."), operands:
        case ("reshape" | "tensor.from_elements", [x]):
            return x.reshape(op.result.type.shape)
        case ("tensor.extract" | "arith.index_cast", [x]):
            return x
        case ("transpose", [x]):
            return x.transpose(numbers("permutation"))
        case ("reverse", [x]):
            return np.flip(x, tuple(numbers("dimensions"))) if x.ndim else x
        case ("slice", [x]):
            return x[(*map(slice, numbers("start_indices"), numbers("limit_indices"), numbers("strides")), ...)]
        case ("concatenate", parts):
            return np.concatenate(parts, op.attributes["dimension"].value)
        case ("broadcast_in_dim", [x]):
            dims, shape = numbers("broadcast_dimensions"), op.result.type.shape
            aligned = [x.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(shape))]
            return np.broadcast_to(x.transpose(np.argsort(dims)).reshape(aligned), shape)
        case ("dynamic_slice", [x, *starts]):
            return x[(*_window(x, starts, numbers("slice_sizes")), ...)]
        case ("dynamic_update_slice", [x, update, *starts]):
            result = x.astype(np.result_type(x, update))
            result[(*_window(x, starts, update.shape), ...)] = update
            return result
        case ("select", [choice, a, b]):
            return np.where(choice.astype(bool), a, b)
        case ("gather", [x, vectors]) if (index := _index(op, x, vectors)) is not None:
            return x[(*index, ...)]
        case ("scatter", [x, vectors, update]) if (index := _index(op, x, vectors)) is not None and overwrites(op):
            result = x.astype(np.result_type(x, update))
            result[(*index, ...)] = update
            return result
    return None


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def relation(compare: ir.Operation) -> str:
    """A comparison's direction, such as `"EQ"`."""
    return str(compare.attributes["comparison_direction"])[-3:-1]


def folded(op: ir.Operation, known: dict[ir.Value, np.ndarray]) -> list[np.ndarray]:
    """The results of a classical op, given every value that it uses from outside."""
    name, operands = op.name.removeprefix("stablehlo."), [known[value] for value in op.operands]
    result = hlo.constant_value(hlo.Tensor(op.result)) if name == "constant" else moved(op, operands)
    if result is None and operands and all(x.dtype.kind in "bi" for x in operands):
        if name in _EXACT:
            with np.errstate(over="ignore"):
                result = _EXACT[name](*operands)
        elif name == "compare":
            result = _RELATIONS[relation(op)](*operands)
        elif name == "convert" and (dtype := hlo.Tensor(op.result).dtype) in (torch.bool, torch.int64, torch.float64):
            result = operands[0].astype(_numpy_dtype(dtype))
    return ext.evaluate(op, known) if result is None else [np.asarray(result)]


def free_values(op: ir.Operation) -> list[ir.Value]:
    """What an op and its regions use from outside."""
    if not len(op.regions):
        return list(op.operands)
    ops = [op, *ext.walk(op)]
    own = {x for inner in ops for x in (*inner.results, *(y for b in ext.blocks(inner) for y in b.arguments))}
    return [value for value in dict.fromkeys(x for inner in ops for x in inner.operands) if value not in own]


def is_foldable(op: ir.Operation) -> bool:
    """Whether `folded` takes it."""
    is_plain = op.name.startswith(("stablehlo.", "tensor.", "arith.index_cast")) and op.name not in _NEVER_FOLDED
    sizes = [math.prod(getattr(result.type, "shape", ())) for result in op.results]
    return is_plain and all(0 <= size <= _MAX_KNOWN_ELEMENTS for size in sizes)


def known_value(value: ir.Value, memo: dict[ir.Value, Any] | None = None, depth: int = 0) -> np.ndarray | None:
    """The array that a value holds if it follows from constants alone; else None."""
    memo = {} if memo is None else memo
    if value not in memo:
        op, known = ext.producer(value), {}
        memo[value] = None
        if op is None or depth > _MAX_KNOWN_DEPTH or not is_foldable(op):
            return None
        for source in free_values(op):
            if (found := known_value(source, memo, depth + 1)) is None:
                return None
            known[source] = found
        memo.update(zip(op.results, folded(op, known), strict=True))
    return memo[value]
