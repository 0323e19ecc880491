"""OpenQASM's classical types: their casts and their operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge import BridgeError
from dialects.quantum.importers.expressions import Expression, apply, bits_of, both, either, is_known, number_of, spells

WORD = 64


class Type(NamedTuple):
    kind: str
    """`bool`, `bit`, `int`, `uint`, `float` or `angle`."""
    width: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return {"bool": torch.bool, "bit": torch.bool, "float": torch.float64}.get(self.kind, torch.int64)


BOOL, INT, FLOAT = Type("bool"), Type("int"), Type("float")


class Value(NamedTuple):
    type: Type
    content: Any
    """An expression; for bits, a list of them with element 0 first. An angle counts its steps."""
    bits: Sequence[Expression] | None = None
    """The bits that an integer was cast from."""


def bits_value(bits: Sequence[Expression]) -> Value:
    return Value(Type("bit", len(bits)), list(bits), bits)


def as_bool(value: Value) -> Expression:
    if value.bits is not None:
        return value.bits[0] if len(value.bits) == 1 else apply("not", spells(value.bits, 0))
    return value.content if value.type == BOOL else apply("!=", value.content, 0)


def as_int(value: Value) -> Expression:
    if value.type.kind == "bit":
        return number_of(value.content)
    return apply("int", value.content) if value.type.kind in ("bool", "float") else value.content


def as_float(value: Value) -> Expression:
    if value.type.kind == "float":
        return value.content
    number = apply("float", as_int(value))
    return apply("*", number, math.tau / 2 ** (value.type.width or 0)) if value.type.kind == "angle" else number


def as_bits(value: Value, count: int | None = None) -> list[Expression]:
    if value.type.kind == "float":
        raise BridgeError("a float has no bits here", fix="cast it to an integer")
    if value.type.kind == "bit":
        if count not in (None, len(value.content)):
            raise BridgeError(f"{len(value.content)} bits are given for {count}", fix="make both sides as long")
        return value.content
    if value.type == BOOL and count in (None, 1):
        return [value.content]
    return bits_of(as_int(value), count or value.type.width or WORD)


def _wrapped(number: Expression, kind: Type) -> Expression:
    width, offset = kind.width or WORD, 2 ** ((kind.width or WORD) - 1) * (kind.kind == "int")
    if width >= WORD and not is_known(number):
        return number
    return (
        apply("-", apply("&", apply("+", number, offset), 2**width - 1), offset)
        if offset
        else apply("&", number, 2**width - 1)
    )


def cast(value: Value, kind: Type) -> Value:
    if kind == BOOL:
        return Value(BOOL, as_bool(value))
    if kind.kind == "bit":
        return bits_value(as_bits(value, kind.width))
    if kind.kind == "float":
        number = as_float(value)
        return Value(FLOAT, float(np.float32(number)) if kind.width == 32 and is_known(number) else number)
    if kind.kind == "angle" and value.type.kind != "bit" and value.type != kind:
        steps = apply("round", apply("*", as_float(value), 2 ** (kind.width or 0) / math.tau))
        return Value(kind, _wrapped(apply("int", steps), kind))
    bits = value.content if value.type.kind == "bit" and kind.width in (None, value.type.width) else None
    return Value(kind, _wrapped(as_int(value), kind), bits)


def unary(name: str, value: Value) -> Value:
    if name == "!" or (name == "~" and value.type == BOOL):
        return Value(BOOL, apply("not", as_bool(value)))
    if name == "~" and value.type.kind in ("bit", "float"):
        return bits_value([apply("not", bit) for bit in as_bits(value)])
    if value.type.kind == "float":
        return Value(FLOAT, apply("negate", value.content))
    result = apply("negate" if name == "-" else name, as_int(value))
    return (
        Value(value.type, _wrapped(result, value.type))
        if name == "~" or value.type.kind == "angle"
        else Value(INT, result)
    )


def _equal(a: Value, b: Value) -> Expression | None:
    """Bits against a known number, as logic on them. A signed integer matches both readings of its bits."""
    for bits, other in ((x.bits if x.type != BOOL else [x.content], y) for x, y in ((a, b), (b, a))):
        if bits is not None and other.type.kind not in ("float", "angle") and is_known(number := as_int(other)):
            is_signed = "int" in (a.type.kind if other is b else b.type.kind,) and -(2 ** len(bits)) <= 2 * number < 0
            return spells(bits, number + 2 ** len(bits) * is_signed)
    if {a.type, b.type} <= {BOOL, Type("bit", 1)}:
        return apply("not", apply("^", as_bool(a), as_bool(b)))
    return None


def _bitwise(name: str, a: Value, b: Value) -> Value:
    if a.type == b.type == BOOL:
        return Value(BOOL, apply(name, a.content, b.content))
    if name in ("<<", ">>") or "bit" not in (a.type.kind, b.type.kind):
        if "float" in (a.type.kind, b.type.kind):
            raise BridgeError(f"{name} takes bits or integers, not a float", fix="write ** for a power")
        result = Value(INT, apply(name, as_int(a), as_int(b)))
        return (
            Value(a.type, _wrapped(result.content, a.type))
            if a.type.kind == "angle"
            else cast(result, INT if a.type == BOOL else a.type)
        )
    count = (a if a.type.kind == "bit" else b).type.width
    return bits_value([apply(name, x, y) for x, y in zip(as_bits(a, count), as_bits(b, count), strict=True)])


def binary(name: str, a: Value, b: Value) -> Value:
    kinds = {a.type.kind, b.type.kind}
    if name in ("&&", "||"):
        return Value(BOOL, (both if name == "&&" else either)(as_bool(a), as_bool(b)))
    if name in ("&", "|", "^", "<<", ">>"):
        return _bitwise(name, a, b)
    if name in ("==", "!=") and "angle" not in kinds and (same := _equal(a, b)) is not None:
        return Value(BOOL, same if name == "==" else apply("not", same))
    is_comparison = name in ("==", "!=", "<", "<=", ">", ">=")
    is_negative_power = name == "**" and "float" not in kinds and is_known(as_int(b)) and as_int(b) < 0
    if "float" in kinds or is_negative_power or (kinds == {"angle"} and a.type != b.type):
        return Value(BOOL if is_comparison else FLOAT, apply(name, as_float(a), as_float(b)))
    result = apply("//" if name == "/" else name, as_int(a), as_int(b))
    if "angle" in kinds and not is_comparison and (name != "/" or b.type.kind != "angle"):
        return Value(kind := a.type if a.type.kind == "angle" else b.type, _wrapped(result, kind))
    return Value(BOOL if is_comparison else FLOAT if type(result) is float else INT, result)
