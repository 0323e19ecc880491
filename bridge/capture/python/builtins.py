"""Python's built-in functions, `math` and the indexing of lists, on values that are known only at run time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.capture.context import Interrupt, is_capturing
from bridge.capture.control_flow.primitives import as_truth
from bridge.capture.guards.holders import is_constant
from bridge.capture.modes.counters import exact_value
from bridge.capture.modes.numbers import KINDS, Number, ValueNeededError, as_tensor, kind_of
from bridge.capture.modes.recording import stand_in
from bridge.capture.python import regions
from bridge.capture.python.aliases import note_aliases
from bridge.capture.python.places import State
from bridge.errors import BridgeError
from bridge.graph.nodes import SYMBOLIC
from bridge.ops.effects import require


def is_run_time(value: Any) -> bool:
    """Whether a value depends on the contents of tensors. A dynamic size and a varying float do not."""
    if type(value) in SYMBOLIC:
        return not value.node.has_hint() and is_capturing()
    return (not value.floats if type(value) is Number else isinstance(value, Tensor)) and is_capturing()


def truth(value: Any) -> bool | Tensor:
    """`bool(value)`, as a 0-d tensor if that is known only at run time."""
    if not is_run_time(value):
        return bool(value)
    return as_truth(value.tensor if type(value) is Number else value, "the condition")


def _number(value: Any) -> Any:
    """A tensor of one element, or a symbolic number, as a `Number`; any other value as it is."""
    if type(value) is Number or not is_run_time(value):
        return value
    if not isinstance(value, Tensor):
        return Number(as_tensor(value, KINDS[kind_of(value)]))  # type: ignore[index]
    if value.numel() != 1 or value.is_complex():
        raise TypeError("only a real tensor of one element can be converted to a Python number")
    tensor = exact_value(value).detach().reshape(())
    return Number(tensor.to(KINDS[Number(tensor).kind], copy=True), Number(value).kind)


def _index(value: Any) -> Any:
    number = _number(value)
    if kind_of(number) is float:
        raise TypeError("a float cannot be interpreted as an integer")
    return +number if type(number) is Number else operator.index(number)


@dataclasses.dataclass(frozen=True)
class RunTimeRange:
    """`count` integers, which a `for` can loop over."""

    start: Any
    step: Any
    count: Any

    @staticmethod
    def of(*bounds: Any) -> RunTimeRange:
        """What `range` would give."""
        start, stop, step = map(_index, {1: (0, *bounds, 1), 2: (*bounds, 1)}.get(len(bounds), bounds))
        if type(step) is Number:
            require(step.tensor != 0, "range() arg 3 must not be zero", ValueError)
        else:
            range(0, 0, step)
        span = stop if len(bounds) == 1 else stop - start
        count = span if type(step) is int and step == 1 else -(-span // step)
        return RunTimeRange(start, step, count if type(count) is Number else Number(as_tensor(count, torch.int64)))

    @staticmethod
    def after(items: Any, done: int) -> RunTimeRange | None:
        """What is left of a `range` or an `itertools.count` after so many trips. None for other items, or none."""
        if type(items) is range and (rest := items[done:]):
            return RunTimeRange(rest.start, rest.step, Number(as_tensor(len(rest), torch.int64)))
        if type(items) is itertools.count:
            first, second = next(items), next(items)
            return RunTimeRange(first, second - first, Number(as_tensor(2**63 - 1, torch.int64)))
        return None

    def item(self, position: Any) -> Any:
        """The integer at a position."""
        offset = position if type(self.step) is int and self.step == 1 else position * self.step
        return offset if type(self.start) is int and not self.start else offset + self.start

    def __reversed__(self) -> Any:
        return RunTimeRange(self.item(self.count - 1), -self.step, self.count)

    def __iter__(self) -> Iterator[Any]:
        cause = "a range whose length is known only at run time is used outside a `for` statement"
        raise Interrupt(BridgeError(cause, fix="write `for i in range(n):`, and index with i"))


def _int(value: Any) -> Any:
    return math.trunc(_number(value))


def _float(value: Any) -> Any:
    return Number(as_tensor(_number(value), torch.float64))


def _extreme(is_better: Callable[[Any, Any], Any], original: Any, *args: Any, **options: Any) -> Any:
    values = list(args[0]) if len(args) == 1 else args
    if options or not any(map(is_run_time, values)):
        return original(*([values] if len(args) == 1 else values), **options)
    best = values[0]
    for value in values[1:]:
        if type(test := truth(is_better(value, best))) is bool:
            best = value if test else best
        else:
            paths = [lambda x=x: x for x in (value, best)]
            best = regions.branch(State([], (), value, best), test, *paths)
    return best


def _any(values: Any, *, negated: bool = False) -> Any:
    """With `negated`, `all`. Once one value is known only at run time, it looks at all that follow."""
    if isinstance(values, Tensor) and values.ndim == 1:
        return Number(values.bool().all() if negated else values.bool().any())
    unknown = []
    for test in map(truth, values):
        if test is (not negated):
            return test
        unknown += [] if type(test) is bool else [test]
    return Number(functools.reduce(operator.and_ if negated else operator.or_, unknown)) if unknown else negated


def _mathematical(op: Callable[..., Tensor], *args: Any) -> Any:
    given = [as_tensor(_number(x), torch.float64) for x in args]
    result = op(*given)
    if result.is_floating_point():
        require(result.isfinite() | ~torch.stack(given).isfinite().all(), "math domain error", ValueError)
    return Number(result)


_FUNCTIONS = (
    "sin cos tan asin acos atan sinh cosh tanh exp expm1 log2 log10 log1p sqrt atan2 hypot isnan isinf isfinite"
)
_ON_RUN_TIME_VALUES: dict[int, Callable[..., Any]] = {
    id(range): RunTimeRange.of,
    id(bool): lambda value: Number(truth(value).clone()),  # type: ignore[union-attr]
    id(int): _int,
    id(float): _float,
    id(math.log): functools.partial(_mathematical, lambda x, *base: x.log() / base[0].log() if base else x.log()),
    id(math.fabs): functools.partial(_mathematical, torch.abs),
    **{id(getattr(math, f)): functools.partial(_mathematical, getattr(torch, f)) for f in _FUNCTIONS.split()},
    **{id(f): lambda value, f=f: f(_number(value)) for f in (math.floor, math.ceil, math.trunc)},
}
_ON_COLLECTIONS: dict[int, Callable[..., Any]] = {id(any): _any, id(all): functools.partial(_any, negated=True)}


def overloaded(function: Any) -> Any:
    """What to call in place of `function`."""
    if function is min or function is max:  # torch.export replaces these two while it runs.
        return functools.partial(_extreme, operator.lt if function is min else operator.gt, function)
    is_method = type(function) is types.BuiltinMethodType and isinstance(function.__self__, Tensor)
    if is_method and function.__name__ == "item":  # A region cannot take PyTorch's own symbolic float.
        return lambda: _number(function.__self__) if is_capturing() else function()
    if (special := _ON_RUN_TIME_VALUES.get(id(function))) is None:
        return _ON_COLLECTIONS.get(id(function), function)
    return lambda *args, **kwargs: (special if any(map(is_run_time, args)) else function)(*args, **kwargs)


def is_in(value: Any, container: Any) -> Any:
    """`value in container`."""
    if type(container) in (list, tuple, set, frozenset, range, dict) and is_run_time(value):
        if isinstance(value, Tensor) and isinstance(container, set | frozenset | dict):
            return value in container  # These find a tensor by its identity.
        return _any(item is value or value == item for item in container)
    return value in container


def _picked(items: Sequence[Any], position: Tensor) -> Any:
    kinds, first = set(map(kind_of, items)), items[0]
    if None not in kinds:
        dtype = KINDS[kind := max(kinds, key=list(KINDS).index)]  # type: ignore[arg-type, index]
        is_known = all(map(is_constant, items))
        table = torch.tensor(items, dtype=dtype) if is_known else torch.stack([as_tensor(x, dtype) for x in items])
        return Number(table[position], kind)
    if all(isinstance(x, Tensor) and (x.shape, x.dtype) == (first.shape, first.dtype) for x in items):
        row = torch.stack(list(items))[position].clone()
        note_aliases([[row]], [{("an item of a list",): stand_in(x)} for x in items])
        return row
    if isinstance(first, tuple | list) and all(type(x) is type(first) and len(x) == len(first) for x in items):
        parts = [_picked(column, position) for column in zip(*items, strict=True)]
        return getattr(first, "_make", type(first))(parts)
    cause = "a list that is indexed at run time must hold numbers, tensors of one shape and dtype, or tuples of those"
    raise Interrupt(BridgeError(cause, fix="choose among other things with `if`, or with bridge.switch"))


@dataclasses.dataclass(frozen=True)
class _Table:
    items: Any

    def __getitem__(self, index: Any) -> Any:
        if not any(map(is_run_time, index if type(index) is tuple else [index])):
            return self.items[index]
        if isinstance(self.items, np.ndarray):
            picked = torch.tensor(self.items)[index]
            return picked if picked.ndim else _number(picked)
        if type(index) is tuple:
            raise Interrupt(ValueNeededError())
        position, count = _index(index).exact(), len(self.items)
        if not count:
            raise IndexError("an empty list has no items")
        message = f"index {{}} is out of range for a {type(self.items).__name__} of {count}"
        torch.ops.bridge.check((position >= -count) & (position < count), position, message, "IndexError")
        return _picked(list(self.items), position)


def indexable(value: Any) -> Any:
    """What to index in place of `value`."""
    is_table = type(value) in (list, range, np.ndarray, torch.nn.ParameterList) or isinstance(value, tuple)
    return _Table(value) if is_table else value
