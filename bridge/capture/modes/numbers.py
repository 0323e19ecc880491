"""Python numbers whose values are known only at run time: a float that varies, or a variable that a region assigns.

PyTorch's symbolic numbers would serve for arithmetic, but `isinstance(x, float)` is false for them, and no op with one
can be cached. A `Number` holds a 0-d tensor, and becomes a symbolic number only for an op that takes nothing else.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from bridge.capture.context import Interrupt, context
from bridge.errors import BridgeError
from bridge.ops.effects import require

KINDS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
"""Each kind of number holds those before it."""
_SYMBOLS: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_OVERFLOW = "an integer that is computed at run time does not fit in 64 bits"


class ValueNeededError(BridgeError):
    """Python asks for a value that is known only at run time. `floats` has the varying floats that alone decide it."""

    def __init__(self, floats: frozenset[Hashable] = frozenset()) -> None:
        super().__init__(
            "Python needs a tensor's value here, but that is known only at run time",
            fix="compute with torch ops. Inside torch.cond and its kin, use torch.cond or bridge.cond for an `if`",
        )
        self.floats = floats


def kind_of(value: Any) -> type | None:
    """`bool`, `int` or `float` for any kind of real number but a tensor; None for all else."""
    if isinstance(value, Number):
        return value.kind
    kind = type(value.item() if isinstance(value, np.generic) else value)
    return kind if kind in KINDS else _SYMBOLS.get(kind)


def as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    """Any kind of number as a 0-d tensor."""
    if not isinstance(number, Number):
        return torch.scalar_tensor(number, dtype=dtype)
    tensor = number.tensor if dtype.is_floating_point or dtype.is_complex else number.exact()
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _is_float(value: Any) -> bool:
    return value.tensor.is_floating_point() if isinstance(value, Number) else kind_of(value) is float


def _power(base: Any, exponent: Any) -> Tensor:
    """In floats, since Python's power of two ints is a fraction for a negative exponent."""
    if (type(exponent) is not int or exponent < 0) and (isinstance(base, Tensor) or not base):
        require((base != 0) | (exponent >= 0), "0 cannot be raised to a negative power", ZeroDivisionError)
    if type(exponent) is not int and (isinstance(base, Tensor) or base < 0):
        require((base >= 0) | (exponent % 1 == 0), "a fractional power of a negative number is complex", ValueError)
    return base**exponent


def _divided(op: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Tensor:
    if isinstance(b, Tensor):
        require(b != 0, "division by zero", ZeroDivisionError)
    elif not b:
        raise ZeroDivisionError("division by zero")
    return op(a, b) if isinstance(a, Tensor) else op(torch.full_like(b, a), b)  # `a / b` would take a reciprocal.


def _combine(op: Any, *given: Any) -> Any:
    kinds = list(map(kind_of, given))
    if None in kinds:
        return NotImplemented
    is_bitwise = op in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
    if is_bitwise and float in kinds:
        return NotImplemented
    kind = float if float in kinds or op is operator.truediv else int
    is_wide_power = op is operator.pow and not (type(given[1]) is int and given[1] >= 0)
    in_floats = not is_bitwise and (kind is float or any(map(_is_float, given)) or is_wide_power)
    dtype = torch.float64 if in_floats else torch.int64
    if set(kinds) == {bool} and op in (operator.and_, operator.or_, operator.xor, operator.eq, operator.ne):
        dtype = torch.bool
    a, b = (as_tensor(x, dtype) if type(x) is Number or type(x) in _SYMBOLS else kind_of(x)(x) for x in given)  # type: ignore[misc]
    if op is operator.pow:
        result, kind = _power(a, b), float if type(b) is int and b < 0 else kind
    else:
        result = _divided(op, a, b) if op in (operator.truediv, operator.floordiv, operator.mod) else op(a, b)
    # A count cannot overflow in any time that a program runs.
    is_step = op in (operator.add, operator.sub) and any(type(x) is int and abs(x) < 2**20 for x in given)
    if result.dtype is torch.int64 and op in _GROWTH and not is_step:
        wide = _GROWTH[op](*(x.double() if isinstance(x, Tensor) else float(x) for x in (a, b)))
        require(wide.abs() < 2.0**63, _OVERFLOW, OverflowError)
    return Number(result, bool if result.dtype is torch.bool else kind, _floats_of(given))


_GROWTH: dict[Any, Any] = {op: op for op in (operator.add, operator.sub, operator.mul, operator.pow)}
_GROWTH[operator.lshift] = lambda a, b: a * 2.0**b


def _floats_of(values: Any) -> frozenset[Hashable]:
    sources = [x.floats if type(x) is Number else None for x in values if type(x) is Number or type(x) in _SYMBOLS]
    return frozenset().union(*sources) if all(sources) else frozenset()  # type: ignore[arg-type]


class Number:
    """Stands for a Python number of the type `kind`. An int that may be a fraction, as `2 ** i`, is held as a float.

    `floats` names the varying floats that it is computed from. It is empty if the value depends on tensors too.
    """

    __slots__ = ("floats", "kind", "tensor")
    __array_ufunc__ = None  # A NumPy scalar then leaves its arithmetic to this class.

    def __init__(self, tensor: Tensor, kind: type | None = None, floats: frozenset[Hashable] = frozenset()) -> None:
        self.tensor, self.floats = tensor, floats
        self.kind = kind or (bool if tensor.dtype is torch.bool else float if tensor.is_floating_point() else int)
        context.notes.has_numbers = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Having it lets a number through PyTorch's parser of arguments. The capture's own mode gets the call."""
        raise Interrupt(ValueNeededError())

    def exact(self) -> Tensor:
        """The value in the dtype of its kind."""
        if self.kind is int and self.tensor.is_floating_point():
            require(self.tensor % 1 == 0, "a power of integers is a fraction, but is used as an int", ValueError)
            require(self.tensor.abs() <= 2.0**53, "a power of integers is too large to be exact", OverflowError)
            return self.tensor.long()
        return self.tensor

    def symbolic(self) -> Any:
        """The value as one of PyTorch's symbolic numbers, in the graph that is being traced."""
        return self.exact().item()

    def need_value(self, *_: Any, **__: Any) -> NoReturn:
        """Stop the capture, since Python asks for the value."""
        raise Interrupt(ValueNeededError(self.floats))

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __hash__ = __array__ = __format__ = __str__ = need_value

    def __repr__(self) -> str:
        return self.need_value() if self.floats else f"<a run-time {self.kind.__name__}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(np.float64 if self.floats else self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return self if name == "real" else self.need_value()

    def __neg__(self) -> Any:
        return _combine(operator.mul, self, -1) if self.kind is float else _combine(operator.sub, 0, self)

    def __pos__(self) -> Any:
        return self + 0 if self.kind is bool else self

    def __invert__(self) -> Any:
        return _combine(operator.xor, self, -1)

    def __abs__(self) -> Any:
        return Number((+self).tensor.abs(), (+self).kind, self.floats)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def rounded(self, how: Callable[[Tensor], Tensor], digits: Any = None) -> Any:
        """The int that `how`, such as `torch.floor`, gives."""
        if self.floats or digits is not None:  # An int is a size or a count more often than not.
            self.need_value()
        if not self.tensor.is_floating_point():
            return +self
        require(self.tensor.abs() < 2.0**63, "this float cannot be converted to an int of 64 bits", OverflowError)
        return Number(how(self.tensor).long())

    __floor__, __ceil__ = functools.partialmethod(rounded, torch.floor), functools.partialmethod(rounded, torch.ceil)
    __trunc__, __round__ = functools.partialmethod(rounded, torch.trunc), functools.partialmethod(rounded, torch.round)

    __add__: Any
    __floordiv__: Any
    __mod__: Any


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _op = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", lambda self, other, op=_op: _combine(op, self, other))
    setattr(Number, f"__r{_name}__", lambda self, other, op=_op: _combine(op, other, self))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _op = getattr(operator, _name)
    setattr(Number, f"__{_name}__", lambda self, other, op=_op: _combine(op, self, other))
