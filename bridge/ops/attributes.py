"""An op's constant arguments as MLIR attributes, and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch_mlir import ir

from bridge import hlo
from bridge.errors import BridgeError
from bridge.ir.dtypes import element_type, torch_dtype

RUN_TIME = "?"
"""Stands where a number is known only at run time. Its value is the op's next trailing operand."""

_NUMBERS: dict[str, tuple[type, ...]] = {
    "IntType": (int,),
    "SymIntType": (int,),
    "FloatType": (float,),
    "SymFloatType": (float,),
    "BoolType": (bool,),
    "SymBoolType": (bool,),
    "ComplexType": (complex,),
    "NumberType": (bool, int, float, complex),
}
_RUN_TIME_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_ENUMS = {"LayoutType": torch.layout, "MemoryFormatType": torch.memory_format}
_OTHERS = {"StringType", "ScalarTypeType", "DeviceObjType", *_ENUMS}


def innermost(kind: Any) -> str:
    """The name of a schema type, without its lists and optionals."""
    while kind.kind() in ("OptionalType", "ListType"):
        kind = kind.getElementType()
    return kind.kind()


def is_number(kind: Any) -> bool:
    return innermost(kind) in _NUMBERS


def is_attribute(kind: Any) -> bool:
    return is_number(kind) or innermost(kind) in _OTHERS


def choices(kind: Any, may_vary: bool) -> list[ir.Attribute | str]:
    """The builtin kinds of attribute that `encode` gives for a schema type, and its value for a run-time number."""
    name = kind.kind()
    if name not in _NUMBERS:
        return [{"ListType": "array", "ScalarTypeType": "type"}.get(name, "string")]
    kinds = {bool: ["integer"], int: ["integer"], float: ["float", "integer"], complex: ["dense_array"]}
    found = dict.fromkeys(base for number in _NUMBERS[name] for base in kinds[number])
    return [*found, *[ir.StringAttr.get(RUN_TIME)] * may_vary]


def encode(value: Any, kind: Any, run_time: list[hlo.Tensor]) -> ir.Attribute:
    """`value` as an attribute. Numbers known only at run time are appended to `run_time`."""
    name = kind.kind()
    if value is None:
        return ir.UnitAttr.get()
    if name == "OptionalType":
        return encode(value, kind.getElementType(), run_time)
    if name == "ListType":
        return ir.ArrayAttr.get([encode(entry, kind.getElementType(), run_time) for entry in value])
    if isinstance(value, hlo.Tensor):
        run_time.append(value if name == "NumberType" else hlo.convert(value, _RUN_TIME_DTYPES[_NUMBERS[name][0]]))
        return ir.StringAttr.get(RUN_TIME)
    if name == "ScalarTypeType":
        return ir.TypeAttr.get(element_type(value))
    if name not in _NUMBERS:
        return ir.StringAttr.get(value if name == "StringType" else str(value).removeprefix("torch."))
    if not isinstance(value, _NUMBERS[name]) or name in ("IntType", "SymIntType"):
        value = _NUMBERS[name][0](value)
    if isinstance(value, complex):
        return ir.DenseF64ArrayAttr.get([value.real, value.imag])
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else hlo.attribute(value)


def decode(attribute: ir.Attribute, kind: Any, run_time: Iterator[ir.Value]) -> Any:
    """The inverse of `encode`. It trusts nothing, since the attribute may have been typed by hand."""
    name = kind.kind()
    if name == "OptionalType":
        return None if isinstance(attribute, ir.UnitAttr) else decode(attribute, kind.getElementType(), run_time)
    if name == "ListType" and isinstance(attribute, ir.ArrayAttr):
        return [decode(entry, kind.getElementType(), run_time) for entry in attribute]
    if name == "ScalarTypeType" and isinstance(attribute, ir.TypeAttr):
        return torch_dtype(attribute.value)
    if isinstance(attribute, ir.StringAttr):
        text = attribute.value
        if name == "StringType":
            return text
        if name == "DeviceObjType":
            return torch.device(text)
        if name in _ENUMS and isinstance(getattr(torch, text, None), _ENUMS[name]):
            return getattr(torch, text)
        if name in _NUMBERS and text == RUN_TIME:
            return _run_time_number(next(run_time, None), name)
    number = _number(attribute)
    if type(number) in _NUMBERS.get(name, ()):
        return number
    if type(number) is int and float in _NUMBERS.get(name, ()):
        return float(number)
    raise BridgeError(f"{attribute} is not of type {kind}")


def _number(attribute: ir.Attribute) -> hlo.Number | None:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseF64ArrayAttr) and len(attribute) == 2:
        return complex(*attribute)
    return None


def _run_time_number(value: ir.Value | None, name: str) -> hlo.Scalar:
    allowed = [hlo.tensor_type((), _RUN_TIME_DTYPES[number]) for number in _NUMBERS[name]]
    if value is None or value.type not in allowed:
        raise BridgeError(f'"{RUN_TIME}" needs a trailing operand of type {allowed[0]}')
    return hlo.Scalar(value)
