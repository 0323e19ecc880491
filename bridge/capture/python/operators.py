"""What rewritten code calls. On values that are known, each does what Python would."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from bridge.capture.context import Interrupt
from bridge.capture.modes.numbers import Number
from bridge.capture.python import regions
from bridge.capture.python.builtins import RunTimeRange, indexable, is_in, is_run_time, overloaded, truth
from bridge.capture.python.forms import PerhapsBound, Unreadable
from bridge.capture.python.places import State, Variables
from bridge.capture.python.regions import Thunk
from bridge.errors import BridgeError
from bridge.ops.effects import require

__all__ = ["indexable", "is_in", "overloaded"]

MAX_GUARDED_TRIPS = 1000
"""How many items a `for` may have left once it may have been left, if it cannot be a loop in the IR."""


def read(value: Any) -> Any:
    """The value of a variable that a region may have assigned."""
    if type(value) is PerhapsBound:
        require(value.is_bound, value.cause.replace("may have", "has"), UnboundLocalError)
        value = value.value
    return value.refuse() if type(value) is Unreadable else value


class _Shown(str):
    def __format__(self, _: str) -> str:
        return str(self)


def shown(value: Any, text: str) -> Any:
    """A value in an error's message. One that is known only at run time shows as the `text` that computes it."""
    return _Shown(f"<{text}>") if is_run_time(value) else value


def not_(value: Any) -> Any:
    """`not value`."""
    return not test if type(test := truth(value)) is bool else Number(~test)


def assert_(value: Any, *message: Thunk) -> None:
    """`assert value, message`."""
    if (test := truth(value)) is False:
        raise AssertionError(*(part() for part in message))
    if test is not True:
        require(test, str(message[0]()) if message else "an assert failed", AssertionError)


def expected(has_returned: Any) -> bool:
    """Whether a function has a result. No region can give None in its place, so at run time it must have one."""
    if type(test := truth(has_returned)) is not bool:
        require(test, "the function ends without reaching this return, and so has no result")
    return test is not False


def if_(value: Any, then: Thunk, otherwise: Thunk, variables: Variables = ()) -> Any:
    """`then() if value else otherwise()`."""
    if type(test := truth(value)) is bool:
        return then() if test else otherwise()
    return regions.branch(State([then, otherwise], variables), test, then, otherwise)


def _as_number(test: Any) -> Any:
    return test if type(test) is bool else Number(test)


def short_circuit(first: Any, second: Thunk, is_or: bool, is_test: bool) -> Any:
    """`first or second()`, or else `first and second()`. If it `is_test`, only its truth counts."""
    if type(test := truth(first)) is bool:
        return (test if is_test else first) if test is is_or else second()
    paths: list[Thunk] = [lambda: _as_number(truth(second())), lambda: is_or] if is_test else [second, lambda: first]
    return regions.branch(State([second], ()), test, *(paths[::-1] if is_or else paths))


def _goes_on(stops: Thunk) -> Any:
    """Whether none of a loop's flags is set: a bool, or a `Number`."""
    stopped: Any = False
    for flag in stops():
        stopped = flag if stopped is False or flag is True else stopped if flag is False else stopped | flag
    return not_(stopped)


def _as_tensor(value: Any) -> Tensor:
    return torch.scalar_tensor(test, dtype=torch.bool) if type(test := truth(value)) is bool else test


def while_(test: Thunk, body: Thunk, stops: Thunk, variables: Variables) -> None:
    """`while test(): body()`. Trips run in Python until the test depends on a run-time value."""

    def verdict() -> Any:
        if type(going := _goes_on(stops)) is bool:
            return going and test()
        paths: list[Thunk] = [lambda: _as_number(truth(test())), lambda: False]
        return regions.branch(State([test], variables), going.tensor, *paths)

    def trip(_: Any) -> Tensor:
        body()
        return _as_tensor(verdict())

    while (first := truth(verdict())) is True:
        body()
    if first is not False:
        regions.loop(State([test, body], variables), first, trip, is_counted=False)


def _over_range(items: RunTimeRange, body: Callable[[Any], None], stops: Thunk, variables: Variables) -> None:
    def trip(counter: Any) -> Tensor | None:
        body(items.item(counter))
        return _as_tensor(_goes_on(stops) & (counter + 1 < items.count)) if stops() else None

    start = _as_tensor(_goes_on(stops) & (items.count > 0)) if stops() else items.count.exact()
    regions.loop(State([body], variables), start, trip, is_counted=not stops())


def _guarded(items: Iterator[Any], body: Callable[[Any], None], stops: Thunk, variables: Variables) -> None:
    """Run the remaining trips, each under the condition that no earlier one has left the loop."""
    remaining = list(itertools.islice(items, MAX_GUARDED_TRIPS + 1))
    if len(remaining) > MAX_GUARDED_TRIPS:
        cause = f"a `for` that may be left at run time has more than {MAX_GUARDED_TRIPS} items to capture one by one"
        raise Interrupt(BridgeError(cause, fix="loop over a range, and index tensors or lists of numbers with it"))
    for item in remaining:
        if (going := _goes_on(stops)) is False:
            break
        state = State([body], variables, item)
        regions.branch(state, _as_tensor(going), lambda item=item: body(item), lambda: None)  # type: ignore[misc]


def for_(items: Iterable[Any], body: Callable[[Any], None], stops: Thunk, variables: Variables, is_named: bool) -> None:
    """`for item in items: body(item)`. Trips run in Python until the loop may have been left."""
    if isinstance(items, RunTimeRange):
        return _over_range(items, body, stops, variables)
    iterator, going = iter(items), True
    for done, item in enumerate(iterator, 1):  # noqa: B007
        body(item)
        if (going := _goes_on(stops)) is not True:
            break
    if type(going) is bool:
        return None
    if is_named and iterator is items:
        cause = "a `for` that may be left at run time takes its items from an iterator that outlives it"
        raise Interrupt(BridgeError(cause, fix="loop over a list or a range"))
    if (rest := RunTimeRange.after(items, done)) is not None:
        try:
            return _over_range(rest, body, stops, variables)
        except Interrupt:  # The body may need the value of its counter, as to pick a layer.
            pass
    return _guarded(iterator, body, stops, variables)
