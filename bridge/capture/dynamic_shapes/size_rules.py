"""The sizes that a dynamic program accepts. They are Python expressions as text, so that the IR can carry them."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.errors import BridgeError

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else math.pow(base, power),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Any] = {function.__name__: function for function in (min, max, abs, round, int, float)}
_FUNCTIONS |= {f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2")}
_FUNCTIONS |= {"torch.sym_min": min, "torch.sym_max": max, "torch.sym_float": float}
_NAME = re.compile(r"(?<![\w.])(?!(?:and|or|not|if|else|True|False)\b)[A-Za-z_]\w*(?![\w.(])")


def _value(node: ast.AST, sizes: Mapping[str, int]) -> Any:
    value = functools.partial(_value, sizes=sizes)
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return sizes[name]
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](value(operand))
        case ast.BoolOp(op, parts):
            return _OPERATORS[type(op)](map(value, parts))
        case ast.Compare(first, ops, rest):
            terms = [value(term) for term in (first, *rest)]
            return all(_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, terms, terms[1:], strict=False))
        case ast.IfExp(test, chosen, other):
            return value(chosen if value(test) else other)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*map(value, arguments))
    raise KeyError(node)


@functools.lru_cache(4096)
def _parsed(expression: str) -> ast.AST:
    return ast.parse(expression.strip(), mode="eval").body


def evaluate(expression: str, sizes: Mapping[str, int]) -> Any:
    """Arithmetic alone, since the text may come from a file."""
    try:
        return _value(_parsed(expression), sizes)
    except ZeroDivisionError:
        return math.nan
    except (SyntaxError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        fix = "use integers, the names of the inputs' sizes, arithmetic and comparisons"
        raise BridgeError(f"cannot evaluate {expression!r}, a rule on the program's sizes", fix=fix) from None


def names_in(expression: str) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(expression)))


class AssumptionError(BridgeError):
    """The sizes are within what the user declared, but the captured graph does not hold for them."""


@dataclasses.dataclass(frozen=True)
class SizeRules:
    shapes: Sequence[Sequence[str]]
    """An expression for each size of each of the call's tensors."""
    ranges: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    """What the program's Python code relied on while it was captured."""
    symbols: Mapping[Any, str] = dataclasses.field(default_factory=dict)
    """The name of each symbol in the captured graph."""

    def solve(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The value of each named size, for tensors of the right ranks. Raises if the shapes break a rule."""
        dims = [
            (f"dimension {dim} of {name}", rule, size)
            for name, rules, shape in zip(names, self.shapes, shapes, strict=False)
            for dim, (rule, size) in enumerate(zip(rules, shape, strict=True))
        ]
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for place, rule, size in sorted(dims, key=lambda dim: not dim[1].isidentifier()):
            unknown = [name for name in names_in(rule) if name not in sizes]
            if len(unknown) == 1:  # PyTorch derives one size from another only as a * x + b.
                at_zero, at_one = (evaluate(rule, sizes | {unknown[0]: guess}) for guess in (0, 1))
                sizes[unknown[0]], sources[unknown[0]] = (size - at_zero) // (at_one - at_zero or 1), place

        def given(expression: str) -> str:
            return " and ".join(f"{name} = {sizes[name]} ({sources[name]})" for name in names_in(expression))

        fix = "pass sizes that fit, or export the program again with other dynamic_shapes"
        for place, rule, size in dims:
            if evaluate(rule, sizes) != size:
                others = any(sources[name] != place for name in names_in(rule))
                cause = f"{place} has size {size}, but must be {rule}" + (f", where {given(rule)}" if others else "")
                raise BridgeError(cause, fix=fix)
        for kind, conditions in ((BridgeError, self.ranges), (AssumptionError, self.assumptions)):
            for condition in conditions:
                if evaluate(condition, sizes) is not True:
                    raise kind(f"the program holds only for {condition}, but {given(condition)}", fix=fix)
        return sizes
