"""Attributes of the MLIR type that a dialect's author asks for, from Python values and back."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.dtypes import element_type, torch_dtype
from bridge.ops.irdl import Origin, load_dialect, origin_of

_SCALAR = r"index|[su]?i[1-9]\d{0,3}|bf16|tf32|f\d+\w*"
_FORMS = {
    "scalar": re.compile(rf"({_SCALAR})"),
    "array": re.compile(r"array<(i1|i8|i16|i32|i64|f32|f64)>"),
    "elements": re.compile(r"(?:tensor|vector)<(?:\?x)?(?:\d+x)*(index|[su]?i(?:8|16|32|64)|i1|f32|f64)>"),
    "list": re.compile(r"\[(.+)\]"),
    "enum": re.compile(r"#([A-Za-z_]\w*)[.<][^{}]*\{\}[^{}]*>"),
    **{word: re.compile(f"({word})") for word in ("string", "symbol", "type", "unit")},
}
_TYPES = 'i32, ui8, index, f16, array<i64>, tensor<?xi32>, [f32], string, symbol, type, unit or "#npu.mode<{}>"'
_KEYWORD = re.compile(r"\w+(?:\|\w+)*", re.ASCII)
_BUILTIN = {"string": "string", "symbol": "symbol_ref", "type": "type", "list": "array", "array": "dense_array"}


def parse_attribute(text: str) -> ir.Attribute:
    """The attribute that `text` spells. One of a dialect that MLIR has no parser for is kept as it is written."""
    if (named := re.fullmatch(r"#([A-Za-z_]\w*)(?:\.(.+)|<(.+)>)", text)) and origin_of(named[1]) is Origin.OWN:
        load_dialect(named[1])
        return ir.OpaqueAttr.get(named[1], (named[2] or named[3]).encode(), ir.NoneType.get())
    try:
        return ir.Attribute.parse(text)
    except (ir.MLIRError, TypeError) as error:
        reason = next((f": {d.message}" for d in getattr(error, "error_diagnostics", ())), "")
        raise BridgeError(f"{text} is not a valid attribute{reason}", fix="spell it as the dialect prints it") from None


def _scalar(value: Any, name: str) -> ir.Attribute:
    try:
        kind = ir.Type.parse(name)
    except ir.MLIRError:
        raise BridgeError(f"{name} is no type of MLIR's", fix=f"use a type such as {_TYPES}") from None
    if isinstance(kind, ir.FloatType) and isinstance(value, int | float):
        rounded = ir.FloatAttr.get(kind, value)
        # A narrow format without infinities gives NaN or its largest number.
        if str(rounded.value) == str(float(value)) or math.isclose(rounded.value, value, rel_tol=0.5):
            return rounded
    elif isinstance(value, int):
        width = getattr(kind, "width", 64)
        low = 0 if name[0] == "u" or name == "i1" else -(2 ** (width - 1))
        if low <= value < low + 2**width:
            return ir.Attribute.parse(f"{int(value)} : {name}")
    raise BridgeError(f"{name} cannot hold {value!r}", fix="pass a value in its range, or declare a wider type")


def _literal(value: Any, element: str) -> str:
    return str(_scalar(value, element)).partition(" : ")[0]


def _nested(items: list[str], shape: Sequence[int]) -> str:
    step = math.prod(shape[1:])
    rows = [_nested(items[k * step : (k + 1) * step], shape[1:]) for k in range(shape[0])] if shape else None
    return items[0] if rows is None else f"[{', '.join(rows)}]"


def _elements(values: Sequence[Any], spelled: str, element: str) -> ir.Attribute:
    known = math.prod(map(int, re.findall(r"[<x](\d+)(?=x)", spelled)))
    spelled = spelled.replace("?", str(len(values) // max(known, 1)))
    shape = list(map(int, re.findall(r"[<x](\d+)(?=x)", spelled)))
    if math.prod(shape) != len(values):
        raise BridgeError(f"{spelled} cannot hold {len(values)} numbers", fix="pass as many as it has elements")
    literal = _nested([_literal(value, element) for value in values], shape) if values else ""
    return parse_attribute(f"dense<{literal}> : {spelled}")


@dataclasses.dataclass(frozen=True)
class Attribute:
    """How one constant argument is spelled in the IR. Where the `type` says it all, that text may stand for this.

    Raises `BridgeError` for a type of no known form.
    """

    type: str
    """A number's type such as `i32`; `array<i64>`, `tensor<?xi32>` or `[f32]` for a list; `string`, `symbol`, `unit`;
    `type` for a dtype; or an enum's spelling with `{}` for its keyword, such as `#npu.mode<{}>`."""
    name: str | None = None
    """The attribute's name, if it is not the argument's."""
    cases: Sequence[Any] | Mapping[Any, Any] | None = None
    """The only values that it may have. A mapping gives what each is stored as, as for an enum in an `i32`."""
    within: str | None = None
    """The name of a dictionary attribute, if this is one of its entries."""

    def __post_init__(self) -> None:
        if self.form[0] == "list":
            Attribute(self.form[1])

    @staticmethod
    def of(given: Attribute | str) -> Attribute:
        """`given`, or the `Attribute` of that type."""
        return given if isinstance(given, Attribute) else Attribute(given)

    @property
    def form(self) -> tuple[str, str]:
        """The kind of attribute, and the type of its elements."""
        for form, pattern in _FORMS.items():
            if isinstance(self.type, str) and (match := pattern.fullmatch(self.type.replace(" <", "<").strip())):
                return form, match[1]
        raise BridgeError(f"{self.type!r} is not a type for an attribute", fix=f"use one such as {_TYPES}")

    @property
    def _stored(self) -> Mapping[Any, Any] | None:
        return self.cases if isinstance(self.cases, Mapping | None) else {case: case for case in self.cases}

    def encode(self, value: Any) -> ir.Attribute:
        """The attribute for a value. Raises `BridgeError` if it cannot hold that."""
        form, inner = self.form
        if form in ("list", "array", "elements"):
            items = value if isinstance(value, list | tuple) else [value]
            if form == "list":
                return ir.ArrayAttr.get([Attribute(inner, cases=self.cases).encode(item) for item in items])
            items = list(map(self._stored_value, items))
            if form == "elements":
                return _elements(items, self.type, inner)
            literals = ", ".join(_literal(item, inner) for item in items)
            return parse_attribute(f"array<{inner}: {literals}>" if items else f"array<{inner}>")
        value = self._stored_value(value)
        if form == "scalar":
            return _scalar(value, inner)
        if form == "enum" and isinstance(value, str | int) and _KEYWORD.fullmatch(str(value)):
            return parse_attribute(self.type.replace("{}", str(value)))
        if form in ("string", "symbol") and isinstance(value, str):
            return (ir.StringAttr if form == "string" else ir.FlatSymbolRefAttr).get(value)
        if form == "type" and isinstance(value, torch.dtype | ir.Type):
            return ir.TypeAttr.get(element_type(value) if isinstance(value, torch.dtype) else value)
        if form == "unit" and value is True:
            return ir.UnitAttr.get()
        raise BridgeError(f"{self.type} cannot hold {value!r}", fix="pass a value of that type, or declare another")

    def choices(self) -> list[ir.Attribute | str]:
        """Its possible values, or else the name of its builtin kind; nothing if it has neither."""
        form, inner = self.form
        if form == "scalar":
            return [*map(self.encode, self.cases or ())] or ["float" if "f" in inner else "integer"]
        if form in ("enum", "string") and self.cases:
            return list(map(self.encode, self.cases))
        return [_BUILTIN[form]] if form in _BUILTIN else []

    def _stored_value(self, value: Any) -> Any:
        if (stored := self._stored) is not None and value not in stored:
            raise BridgeError(f"{value!r} is not one of its cases", fix=f"use one of {', '.join(map(repr, stored))}")
        return value if stored is None else stored[value]

    def decode(self, attribute: ir.Attribute, *, keeps_types: bool = False) -> Any:
        """The inverse of `encode`. A type becomes a dtype unless it `keeps_types`."""
        for value in self._guesses(attribute, keeps_types):
            try:
                if self.encode(value) == attribute:
                    return value
            except BridgeError:
                continue
        cases = f" with one of {', '.join(map(repr, self.cases))}" if self.cases else ""
        raise BridgeError(f"{attribute} is not of type {self.type}{cases}")

    def _guesses(self, attribute: ir.Attribute, keeps_types: bool) -> list[Any]:
        form, inner = self.form
        if form == "list" and isinstance(attribute, ir.ArrayAttr):
            return [[Attribute(inner, cases=self.cases).decode(entry, keeps_types=keeps_types) for entry in attribute]]
        if form in ("array", "elements") and type(attribute).__name__.startswith("Dense"):
            names = {stored: case for case, stored in (self._stored or {}).items()}
            return [[names.get(item, item) for item in (attribute[k] for k in range(len(attribute)))]]
        if self.cases is not None:
            return list(self.cases)
        if form == "enum":
            return _KEYWORD.findall(str(attribute))[::-1]
        if isinstance(attribute, ir.TypeAttr):
            return [attribute.value if keeps_types else torch_dtype(attribute.value)]
        return [True if isinstance(attribute, ir.UnitAttr) else getattr(attribute, "value", None)]
