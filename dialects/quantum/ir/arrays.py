"""What classical ops of the IR do to NumPy arrays, for the passes that run a program while it is compiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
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
_EXACT: dict[str, Any] = {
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
OPAQUE = ("custom_call", "composite", "while")
"""They may have effects."""
_KEEPING = ("reshape", "from_elements", "extract", "index_cast", "transpose", "reverse", "slice", "broadcast_in_dim")
MOVING = (*_KEEPING, "concatenate", "dynamic_slice", "dynamic_update_slice", "select", "gather", "scatter")
"""The names of the ops that `moved` knows."""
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


def _exactly(op: ir.Operation, name: str, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """An elementwise op on integers or bools; None for any other."""
    if not operands or not all(x.dtype.kind in "bi" for x in operands):
        return None
    if name in _EXACT:
        with np.errstate(over="ignore"):
            return _EXACT[name](*operands)
    if name in ("divide", "remainder") and operands[0].dtype.kind == "i" and (operands[1] > 0).all():
        rest = np.fmod(*operands)
        return rest if name == "remainder" else (operands[0] - rest) // operands[1]
    if name == "convert" and (dtype := hlo.Tensor(op.result).dtype) in (torch.bool, torch.int64, torch.float64):
        return operands[0].astype(_numpy_dtype(dtype))
    return _RELATIONS[relation(op)](*operands) if name == "compare" else None


def _reducer(op: ir.Operation) -> str:
    """The op by which a reduction combines its two arguments, if it has just one."""
    step, *rest = ext.operations(block := op.regions[0].blocks[0])
    is_plain = len(rest) == 1 and set(step.operands) == set(block.arguments)
    return step.name.removeprefix("stablehlo.") if is_plain else ""


def on_scalars(op: ir.Operation, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """For an op on integers of one element each: its results for vectors of such operands. None for any other op."""
    name = op.name.partition(".")[2]
    if len(op.results) != 1 or math.prod(getattr(op.result.type, "shape", ())) != 1:
        return None
    if name in _KEEPING or name == "select":
        return np.where(*operands) if name == "select" else operands[0]
    return _exactly(op, _reducer(op) if name == "reduce" else name, operands)


def folded(op: ir.Operation, known: dict[ir.Value, np.ndarray]) -> list[np.ndarray]:
    """The results of a classical op, given every value that it uses from outside."""
    name, operands = op.name.removeprefix("stablehlo."), [known[value] for value in op.operands]
    if name == "constant":
        result = hlo.constant_value(hlo.Tensor(op.result))
    elif name == "iota" and (dtype := hlo.Tensor(op.result).dtype) is torch.int64:
        result = np.indices(op.result.type.shape, _numpy_dtype(dtype))[op.attributes["iota_dimension"].value]
    elif name == "reduce" and operands[0].dtype.kind in "bi" and (reducer := _reducer(op)) in _EXACT:
        dims = tuple(op.attributes["dimensions"])
        result = _EXACT[reducer].reduce(operands[0], dims, operands[0].dtype, initial=operands[1][()])
    elif (result := moved(op, operands)) is None:
        result = _exactly(op, name, operands)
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
    is_plain = (
        op.name.startswith(("stablehlo.", "tensor.", "arith.index_cast")) and op.name.partition(".")[2] not in OPAQUE
    )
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
