"""The classical values of an imported circuit: numbers where they are known, and formulas of slots where not."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from bridge import BridgeError


class Slot(NamedTuple):
    """A value that one statement computes while the circuit runs."""

    number: int


class Formula(NamedTuple):
    name: str
    operands: tuple[Any, ...]


Expression: TypeAlias = Any
"""A bool, an int, a float, a `Slot` or a `Formula`."""


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: Any, b: Any) -> Any:
    return pow(a, b, 2**64) if type(a) is type(b) is int and b > 64 and abs(a) > 1 else a**b


def _shifted(a: int, b: int) -> int:
    return a << min(b, 128)


_SAME = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    ">>": operator.rshift,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "negate": operator.neg,
    "~": operator.invert,
    "abs": abs,
}
FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "floor")}
FUNCTIONS |= {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "ceiling": "ceil", "ln": "log"}
"""Those of one real number, each with its name in `math` and in `torch`."""
_MEANINGS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **{name: (function, function) for name, function in _SAME.items()},
    **{name: (getattr(math, own), getattr(torch, own)) for name, own in FUNCTIONS.items()},
    "**": (_power, operator.pow),
    "<<": (_shifted, operator.lshift),
    "//": (_quotient, functools.partial(torch.div, rounding_mode="trunc")),
    "%": (
        lambda a, b: a - b * _quotient(a, b) if type(a) is type(b) is int else math.fmod(a, b),
        lambda a, b: torch.fmod(torch.as_tensor(a), b),
    ),
    "not": (operator.not_, torch.logical_not),
    "round": (round, torch.round),
    "item": (operator.getitem, lambda vector, k: vector[..., k]),
    "bool": (bool, torch.Tensor.bool),
    "int": (int, torch.Tensor.long),
    "float": (float, torch.Tensor.double),
}
"""For each name, what it does to numbers and what it does to tensors."""


def is_known(value: Expression) -> bool:
    return not isinstance(value, Slot | Formula)


def apply(name: str, *operands: Expression) -> Expression:
    """The result if all operands are known, and else a formula."""
    if not all(map(is_known, operands)):
        return Formula(name, operands)
    try:
        if not isinstance(result := _MEANINGS[name][0](*operands), complex):
            return result if type(result) is not int or abs(result) < 2**128 else float(result)
    except (ArithmeticError, ValueError):
        pass
    raise BridgeError(f"{name} of {' and '.join(map(str, operands))} is no real number", fix="correct the expression")


def both(a: Expression, b: Expression) -> Expression:
    return (b if a else False) if is_known(a) else (a if b else False) if is_known(b) else apply("&", a, b)


def either(a: Expression, b: Expression) -> Expression:
    return (True if a else b) if is_known(a) else (True if b else a) if is_known(b) else apply("|", a, b)


def _balanced(join: Callable[[Any, Any], Any], parts: Sequence[Any], empty: Any) -> Expression:
    if len(parts) < 2:
        return parts[0] if parts else empty
    return join(*(_balanced(join, half, empty) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])))


def number_of(bits: Sequence[Expression]) -> Expression:
    """The integer with these bits, the lowest first."""
    if len(bits) > 64 and not all(map(is_known, bits)):
        raise BridgeError(f"{len(bits)} measured bits do not fit an integer", fix="compare them with a number")
    terms = [int(bit) << k if is_known(bit) else apply("<<", apply("int", bit), k) for k, bit in enumerate(bits)]
    return _balanced(functools.partial(apply, "+"), terms, 0)


def bits_of(number: Expression, count: int) -> list[Expression]:
    return [apply("bool", apply("&", apply(">>", number, k), 1)) for k in range(count)]


def spells(bits: Sequence[Expression], number: int) -> Expression:
    """Whether the bits are those of `number`. As plain logic, every format and method can read it."""
    literals = [bit if number >> k & 1 else apply("not", bit) for k, bit in enumerate(bits)]
    return 0 <= number < 1 << len(bits) and _balanced(both, literals, True)


def evaluate(value: Expression, slots: Mapping[int, Any]) -> Any:
    if isinstance(value, Formula):
        return _MEANINGS[value.name][1](*(evaluate(operand, slots) for operand in value.operands))
    return slots[value.number] if isinstance(value, Slot) else value
