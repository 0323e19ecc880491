"""The option `method`, by which a dialect that has several ways to run a value is told one, and says which it took."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from bridge.errors import SourceLine

AUTO = "auto"


class MethodChoice(NamedTuple):
    """How one value of a program, such as a quantum register, is run, and why."""

    subject: str
    method: str
    reason: str
    where: SourceLine | None = None

    def __str__(self) -> str:
        return f"{self.subject}{f' at {self.where}' if self.where else ''}\n  {self.method}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class MethodRequest:
    """What the compiler asks of a dialect's choice of methods. The dialect appends each one to `choices`."""

    method: str = AUTO
    """`auto`, or the one that the user forces."""
    is_native: bool = False
    """For `check_runnable`: whether the target has the native kernels."""
    may_fuse: bool = False
    """Whether `fuse_graph` is called. It is not if a user's pass must see each op."""
    choices: list[MethodChoice] = dataclasses.field(default_factory=list)


_request = contextvars.ContextVar[MethodRequest]("request")


def method_request() -> MethodRequest:
    """Return the request of the compile that is running."""
    return _request.get(None) or MethodRequest()


@contextlib.contextmanager
def requesting(**changes: Any) -> Iterator[list[MethodChoice]]:
    """Change the request for the enclosed code, and give the choices that it makes."""
    token = _request.set(request := dataclasses.replace(method_request(), **changes, choices=[]))
    try:
        yield request.choices
    finally:
        _request.reset(token)


def repeat_choices(choices: list[MethodChoice]) -> None:
    """Add to the running request those that it lacks."""
    known = method_request().choices
    seen = set(map(id, known))
    known += [choice for choice in choices if id(choice) not in seen]
