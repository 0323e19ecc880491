"""Numbers, vectors and pointers in a kernel. Python's operators build the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.ir.dtypes import element_type, numpy_dtype, torch_dtype

Operand: TypeAlias = "Value | int | float"

DTYPES = (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)
# The numbers that arith.cmpi and arith.cmpf give their predicates.
_PREDICATES = {"==": (0, 1), "!=": (1, 13), "<": (2, 4), "<=": (3, 5), ">": (4, 2), ">=": (5, 3)}
_RUN_TIME_INDEX = -(2**31)


def emit(name: str, result: ir.Type | None, *operands: ir.Value, **attributes: ir.Attribute) -> Any:
    op = ir.Operation.create(name, results=[result] if result else [], operands=list(operands), attributes=attributes)
    return op.result if result else None


def pointer_type() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def value_type(dtype: torch.dtype, lanes: int | None = None) -> ir.Type:
    if dtype not in DTYPES:
        raise BridgeError(f"a native kernel cannot hold {dtype}", fix="use a signed integer, float32 or float64")
    return ir.VectorType.get([lanes], element_type(dtype)) if lanes else element_type(dtype)


def _i64(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(element_type(torch.int64), number)


def _arithmetic(on_integers: str | None, on_floats: str | None = None, reflected: bool = False) -> Any:
    def build(self: Value, other: Operand) -> Value:
        left, right = _matched(other, self) if reflected else _matched(self, other)
        if not left.dtype.is_floating_point and on_integers:
            return Value(emit(f"arith.{on_integers}", left.type, left.ir, right.ir))
        if not left.dtype.is_floating_point or not on_floats:
            raise BridgeError(f"that operator does not apply to {left.dtype}", fix="convert with .to(dtype)")
        fused = ir.Attribute.parse("#arith.fastmath<contract>")
        return Value(emit(f"arith.{on_floats}", left.type, left.ir, right.ir, fastmath=fused))

    return build


def _comparison(symbol: str) -> Any:
    def build(self: Value, other: Operand) -> Value:
        left, right = _matched(self, other)
        is_float = left.dtype.is_floating_point
        name, predicate = "arith.cmpf" if is_float else "arith.cmpi", _i64(_PREDICATES[symbol][is_float])
        return Value(emit(name, value_type(torch.bool, left.lanes), left.ir, right.ir, predicate=predicate))

    return build


class Value:
    """A number or a vector. A Python number takes the other operand's type, and a scalar spreads over a vector.

    Integer division and `%` round toward zero, as in C.
    """

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def ir(self) -> Any:
        """The MLIR value."""
        return self._value

    @property
    def type(self) -> Any:
        """The MLIR type."""
        return self._value.type

    @property
    def lanes(self) -> int | None:
        """A vector's length; None for a number."""
        return self.type.shape[0] if isinstance(self.type, ir.VectorType) else None

    @property
    def dtype(self) -> torch.dtype:
        """The type of the number or of each lane, as PyTorch names it."""
        return torch_dtype(self.type.element_type if self.lanes else self.type)

    def to(self, dtype: torch.dtype) -> Value:
        """Convert to `dtype`, as a cast in C does."""
        source = self.dtype
        if source == dtype:
            return Value(self.ir)
        if dtype is torch.bool:
            return self != 0
        widens = source.itemsize < dtype.itemsize
        if source is torch.bool:
            name = "uitofp" if dtype.is_floating_point else "extui"
        elif source.is_floating_point:
            name = ("extf" if widens else "truncf") if dtype.is_floating_point else "fptosi"
        else:
            name = "sitofp" if dtype.is_floating_point else "extsi" if widens else "trunci"
        return Value(emit(f"arith.{name}", value_type(dtype, self.lanes), self.ir))

    def __bool__(self) -> bool:
        raise BridgeError("Python cannot branch on a kernel's value", fix="use kernels.when or kernels.select")

    def __neg__(self) -> Value:
        return Value(emit("arith.negf", self.type, self.ir)) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _arithmetic("addi", "addf")
    __mul__ = __rmul__ = _arithmetic("muli", "mulf")
    __and__ = __rand__ = _arithmetic("andi")
    __or__ = __ror__ = _arithmetic("ori")
    __xor__ = __rxor__ = _arithmetic("xori")
    __sub__, __rsub__ = _arithmetic("subi", "subf"), _arithmetic("subi", "subf", True)
    __truediv__, __rtruediv__ = _arithmetic(None, "divf"), _arithmetic(None, "divf", True)
    __floordiv__, __rfloordiv__ = _arithmetic("divsi"), _arithmetic("divsi", None, True)
    __mod__, __rmod__ = _arithmetic("remsi", "remf"), _arithmetic("remsi", "remf", True)
    __lshift__, __rlshift__ = _arithmetic("shli"), _arithmetic("shli", None, True)
    __rshift__, __rrshift__ = _arithmetic("shrsi"), _arithmetic("shrsi", None, True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")


class Variable(Value):
    """A value that can change. Each use reads it afresh; `.get()` keeps what it holds now."""

    def __init__(self, address: ir.Value, kind: ir.Type) -> None:
        self._address, self._type = address, kind

    @property
    def ir(self) -> Any:
        """The MLIR value of a new read."""
        return emit("llvm.load", self._type, self._address)

    @property
    def type(self) -> Any:
        """The MLIR type of what it holds."""
        return self._type

    def get(self) -> Value:
        """Read it once, so that later changes do not reach the result."""
        return Value(self.ir)

    def set(self, value: Operand) -> None:
        """Store a new value, in the variable's own type."""
        emit("llvm.store", None, _as_value(value, self.dtype, self.lanes).ir, self._address)


def constant(value: int | float | Sequence[int | float], dtype: torch.dtype | None = None) -> Value:
    """A number, or a vector from a sequence. With no `dtype` it has 64 bits."""
    array = np.array(value)
    dtype = dtype or {"b": torch.bool, "i": torch.int64}.get(array.dtype.kind, torch.float64)
    if not dtype.is_floating_point and (array != array.astype(np.int64)).any():
        raise BridgeError(f"{value} is not of type {dtype}", fix="convert the other operand with .to(dtype)")
    array = array.astype(numpy_dtype(dtype))
    if array.ndim:
        attribute = ir.DenseElementsAttr.get(array, type=value_type(dtype, len(array)))
    elif dtype.is_floating_point:
        attribute = ir.FloatAttr.get(value_type(dtype), float(array))
    else:
        attribute = ir.IntegerAttr.get(value_type(dtype), -int(array) if dtype is torch.bool else int(array))
    return Value(emit("arith.constant", attribute.type, value=attribute))


def as_value(value: Operand) -> Value:
    """Make a constant of a Python number, or read a `Variable`."""
    return Value(value.ir) if isinstance(value, Value) else constant(value)


def splat(value: Value, lanes: int) -> Value:
    """Make a vector that has one number in all its `lanes`."""
    return Value(emit("vector.broadcast", value_type(value.dtype, lanes), value.ir))


def _as_value(value: Operand, dtype: torch.dtype, lanes: int | None) -> Value:
    value = Value(value.ir) if isinstance(value, Value) else constant(value, dtype)
    if value.dtype != dtype:
        raise BridgeError(f"a kernel mixes {value.dtype} and {dtype}", fix="convert one with .to(dtype)")
    return splat(value, lanes) if lanes and not value.lanes else value


def _matched(*operands: Operand, lanes: int | None = None) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)] or [constant(operands[0])]  # type: ignore[arg-type]
    lanes = lanes or next((value.lanes for value in values if value.lanes), None)
    return [_as_value(operand, values[0].dtype, lanes) for operand in operands]


def select(condition: Value, a: Operand, b: Operand) -> Value:
    """Return `a` where `condition` holds, and else `b`. Both are computed."""
    chosen, other = _matched(a, b, lanes=condition.lanes)
    return Value(emit("arith.select", chosen.type, condition.ir, chosen.ir, other.ir))


def minimum(a: Value, b: Operand) -> Value:
    """Return the smaller of the two, lane by lane; `b` if either is NaN."""
    return select(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    """Return the larger of the two, lane by lane; `b` if either is NaN."""
    return select(a > b, a, b)


def unary(name: str, x: Value) -> Value:
    """Apply an op of MLIR's `math` dialect, such as sqrt, sin or exp."""
    return Value(emit(f"math.{name}", x.type, x.ir))


def bitcast(x: Value, dtype: torch.dtype) -> Value:
    """Read the same bits as another dtype of the same width."""
    return Value(emit("arith.bitcast", value_type(dtype, x.lanes), x.ir))


def count_ones(x: Value) -> Value:
    """Count the set bits of an integer."""
    return unary("ctpop", x)


def trailing_zeros(x: Value) -> Value:
    """Count the zero bits below an integer's lowest set bit."""
    return unary("cttz", x)


class Pointer:
    """The address of elements of one dtype. Indexing loads and stores one, and nothing checks the bounds."""

    def __init__(self, address: ir.Value, dtype: torch.dtype) -> None:
        self.ir = address
        self.dtype = dtype

    @staticmethod
    def at(address: Value, dtype: torch.dtype) -> Pointer:
        """Make a pointer from an int64 address."""
        return Pointer(emit("llvm.inttoptr", pointer_type(), address.ir), dtype)

    @property
    def address(self) -> Value:
        """The address, as an int64."""
        return Value(emit("llvm.ptrtoint", value_type(torch.int64), self.ir))

    def view(self, dtype: torch.dtype) -> Pointer:
        """Return the same address, as a pointer to elements of `dtype`."""
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Value | int) -> Pointer:
        attributes = {
            "elem_type": ir.TypeAttr.get(value_type(self.dtype)),
            "rawConstantIndices": ir.DenseI32ArrayAttr.get([_RUN_TIME_INDEX]),
        }
        return Pointer(
            emit("llvm.getelementptr", pointer_type(), self.ir, as_value(offset).ir, **attributes), self.dtype
        )

    def load(self, offset: Value | int = 0, lanes: int | None = None) -> Value:
        """One element, or a vector of `lanes` consecutive ones."""
        kind = value_type(self.dtype, lanes)
        return Value(emit("llvm.load", kind, (self + offset).ir, alignment=_i64(self.dtype.itemsize)))

    def __getitem__(self, offset: Value | int) -> Value:
        return self.load(offset)

    def __setitem__(self, offset: Value | int, value: Operand) -> None:
        stored = _as_value(value, self.dtype, None)
        emit("llvm.store", None, stored.ir, (self + offset).ir, alignment=_i64(self.dtype.itemsize))

    def prefetch(self) -> None:
        """Start fetching this cache line into the L2 cache. The address need not be valid."""
        read, level_two, data = (ir.IntegerAttr.get(element_type(torch.int32), number) for number in (0, 2, 1))
        emit("llvm.intr.prefetch", None, self.ir, rw=read, hint=level_two, cache=data)


class Buffer(Pointer):
    """A row-major tensor, indexed as if flat. A complex element is two real ones, and a bool is an int8."""

    def __init__(self, pointer: Pointer, shape: Sequence[Any]) -> None:
        super().__init__(pointer.ir, torch.int8 if pointer.dtype is torch.bool else pointer.dtype.to_real())
        self.shape = tuple(shape)
        self.size = math.prod(shape)
