"""Classical values on the way to OpenQASM: arrays of numbers where they are known, and of expressions where not."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridge import BridgeError, ext
from bridge.ext import ir
from dialects.quantum.ir import arrays

BOOL, INT, FLOAT = "bool", "int[64]", "float[64]"
BIND = "give the values with .bind(...) or --bind, which folds the classical part away, or compute this outside"
_KINDS = {torch.bool: BOOL, torch.int32: INT, torch.int64: INT, torch.float32: FLOAT, torch.float64: FLOAT}
_ARITHMETIC = {"add": "({} + {})", "subtract": "({} - {})", "multiply": "({} * {})", "negate": "(-{})"}
_FUNCTIONS = {"sine": "sin", "cosine": "cos", "tan": "tan", "exponential": "exp", "log": "log", "sqrt": "sqrt"}
_TEMPLATES = {
    BOOL: {"and": "({} && {})", "or": "({} || {})", "xor": "({} != {})", "not": "!{}"},
    INT: _ARITHMETIC,
    FLOAT: _ARITHMETIC | {"divide": "({} / {})"} | {op: name + "({})" for op, name in _FUNCTIONS.items()},
}
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_CASTS = {
    (INT, FLOAT): "(1.0 * {})",
    (BOOL, INT): "int[64]({})",
    (BOOL, FLOAT): "(1.0 * int[64]({}))",
    (INT, BOOL): "({} != 0)",
    (FLOAT, BOOL): "({} != 0.0)",
}


class NotExpressibleError(BridgeError):
    def __init__(self, what: str, fix: str = BIND) -> None:
        super().__init__(f"OpenQASM 3 cannot express {what}", fix=fix)


@dataclasses.dataclass(frozen=True)
class Expression:
    text: str
    logic: tuple[Any, ...] = ()
    """For and, or, xor and not: the op's name, then its operands."""

    def __mul__(self, factor: float) -> Expression:
        return Expression(f"({self.text} * {to_text(factor)})")

    def __neg__(self) -> Expression:
        return Expression(f"(-{self.text})")


def kind_of(kind: ir.Type) -> str:
    dtype = ext.torch_dtype(getattr(kind, "element_type", kind))
    if dtype not in _KINDS:
        raise NotExpressibleError(f"a value of {dtype} that is known only at run time")
    return _KINDS[dtype]


def to_text(element: Any) -> str:
    if isinstance(element, Expression):
        return element.text
    if isinstance(element, bool | np.bool_):
        return "true" if element else "false"
    number = int(element) if isinstance(element, int | np.integer) else float(element)
    if not math.isfinite(number):
        raise NotExpressibleError(f"the number {number}", "keep angles finite")
    return f"({number!r})" if repr(number).startswith("-") else repr(number)


def scalar(element: Any) -> np.ndarray:
    return np.array(element, dtype=object if isinstance(element, Expression) else None)


def is_known(array: np.ndarray) -> bool:
    return array.dtype != object or not any(isinstance(element, Expression) for element in array.flat)


def mapped(function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), dtype=object)


def _apply(name: str, kind: str, *operands: Any) -> Expression:
    if name not in _TEMPLATES[kind]:
        raise NotExpressibleError(f"stablehlo.{name} of a value that is known only at run time")
    return Expression(_TEMPLATES[kind][name].format(*map(to_text, operands)), (name, *operands) if kind == BOOL else ())


def cast(array: np.ndarray, given: str, wanted: str) -> np.ndarray:
    return mapped(lambda x: Expression(_CASTS[given, wanted].format(to_text(x))), array)


def moved(op: ir.Operation, operands: Sequence[Any]) -> np.ndarray | None:
    """The result of an op that only moves elements about; None for any other."""
    if not all(map(is_known, steering := arrays.steering(op, operands))) and op.name != "stablehlo.select":
        raise NotExpressibleError("an index into a tensor that is known only at run time")
    return arrays.moved(op, operands) if all(map(is_known, steering)) else None


def _reduced(combine: Callable[..., Any], x: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    rows = np.moveaxis(x, dims, range(len(dims))).reshape(-1, *np.delete(np.array(x.shape, int), dims))
    return functools.reduce(lambda a, b: mapped(combine, a, b), (rows[k, ...] for k in range(len(rows))))


def _dimension_list(numbers: str, key: str) -> list[int]:
    listed = numbers.partition(f"{key} = [")[2].partition("]")[0]
    return [int(dim) for dim in listed.split(",") if dim]


def _dot(op: ir.Operation, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    numbers, kind = str(op.attributes["dot_dimension_numbers"]), kind_of(op.result.type)
    left, right = (_dimension_list(numbers, f"{side}_contracting_dimensions") for side in ("lhs", "rhs"))
    if "batching" in numbers or len(left) != 1:
        raise NotExpressibleError("a batched product of values that are known only at run time")
    a, b = np.moveaxis(a, left, [0]), np.moveaxis(b, right, [0])
    columns, rows = a.reshape(*a.shape, *[1] * (b.ndim - 1)), b.reshape(len(b), *[1] * (a.ndim - 1), *b.shape[1:])
    products = mapped(functools.partial(_apply, "multiply", kind), columns, rows)
    return _reduced(functools.partial(_apply, "add", kind), products, [0])


def _reduce(op: ir.Operation, x: np.ndarray, start: np.ndarray) -> np.ndarray:
    block = op.regions[0].blocks[0]
    step, end, *rest = [*ext.operations(block), None]
    is_plain = rest == [None] and end is not None and set(step.operands) == set(block.arguments)
    if not is_plain or step.name.removeprefix("stablehlo.") not in ("add", "multiply", "and", "or", "xor"):
        raise NotExpressibleError("this reduction of values that are known only at run time")
    combine = functools.partial(_apply, step.name.removeprefix("stablehlo."), kind_of(op.result.type))
    return mapped(combine, start, _reduced(combine, x, list(op.attributes["dimensions"])))


def computed(op: ir.Operation, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The result of an op with some operands that are known only at run time."""
    name = op.name.removeprefix("stablehlo.")
    if len(op.results) != 1 or not operands:
        raise NotExpressibleError(f"{op.name} of a value that is known only at run time")
    given, kind = kind_of(op.operands[0].type), kind_of(op.result.type)
    if name == "convert" and given == kind:
        return operands[0]
    if name == "convert" and (given, kind) in _CASTS:
        return cast(operands[0], given, kind)
    if name == "compare":
        direction = arrays.relation(op)
        if op.operands[0] == op.operands[1] and direction in ("EQ", "NE"):  # A test for NaN, which QASM lacks.
            return np.full(operands[0].shape, direction == "EQ")
        if given == BOOL and direction in ("EQ", "NE"):
            differ = mapped(functools.partial(_apply, "xor", BOOL), *operands)
            return differ if direction == "NE" else mapped(functools.partial(_apply, "not", BOOL), differ)
        if given != BOOL:
            return mapped(lambda a, b: Expression(f"({to_text(a)} {_RELATIONS[direction]} {to_text(b)})"), *operands)
    if name == "dot_general":
        return _dot(op, *operands)
    if name == "reduce":
        return _reduce(op, *operands)
    if name not in _TEMPLATES[kind]:
        raise NotExpressibleError(f"{op.name} of a value that is known only at run time")
    return mapped(functools.partial(_apply, name, kind), *operands)
