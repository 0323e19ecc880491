"""The state of the capture that this thread is running."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx


class Asks(enum.IntEnum):
    """How much of autograd's state a program asks about. Each includes the one before."""

    NOTHING = 0
    MODE = 1
    HISTORY = 2
    """Whether a tensor requires a gradient, and where that comes from."""


class Interrupt(BaseException):
    """Carries an `error` out of the program, past its own `except` clauses."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class AutogradQuestion(BaseException):
    """The program asks about autograd's state, which this capture does not reproduce. Another one must."""

    def __init__(self, asks: Asks, *, needs_marks: bool = False) -> None:
        self.asks, self.needs_marks = asks, needs_marks


class MarksNeeded(BaseException):
    """The program uses a transform or a hook that PyTorch cannot trace. Another capture must record it as marks."""


class Prepare(BaseException):
    """The program's first call would set up some state. `action` does so outside the capture, which starts again."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action


@dataclasses.dataclass
class Notes:
    """What one run of a program has come across."""

    has_numbers: bool = False
    """Whether any `Number` exists, so that the arguments of ops must be searched for them."""
    aliases: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The `Alias` of each tensor that Python's own control flow made, by its storage."""
    copied: list[tuple[str, Any, Any, list[Any]]] = dataclasses.field(default_factory=list)
    """The containers that it copied and their copies, each after a name and a line, and before its parts."""
    marks_transforms: bool = False
    """Whether derivatives, `vmap`s and hooks are recorded as marks, which a first capture does without."""
    has_vmap: bool = False
    has_backward: bool = False
    functions: list[type] = dataclasses.field(default_factory=list)
    """The `autograd.Function`s that are being recorded."""
    is_in_hook: bool = False
    calls_hooks_back: bool = False
    """Set once a tensor's hook has turned out to need Python."""


class CaptureContext(threading.local):
    """All that the parts of a capture share. Each thread has its own, and `using` is the one way to change it."""

    is_recording = False
    """Whether the user's code is running under the capture's modes."""
    fakes: Mapping[int, torch.Tensor] | None = None
    """The fake that stands for each real tensor of a closure, a global or an attribute, by that tensor's id."""
    monitor: Any = None
    """The `Monitor` that notes which Python state the program can name."""
    passes: Sequence[CapturePass] = ()
    blocks: list[Any] | None = None
    """The blocks of deferred calls in all the graphs, if some may stay in them to be packed."""
    graphs: tuple[fx.Graph, ...] = ()
    """The graphs that are being traced: the program's, and those of the regions around the code that is running."""
    depth = 0
    """How many regions lie around the code that is running."""
    rehearsal: Any = None
    """While a region runs on fake tensors outside the trace, the collector of its free values."""
    notes = Notes()
    line: Any = None
    """The source line to give new nodes, if not the one that is running."""

    @contextlib.contextmanager
    def using(self, **fields: Any) -> Iterator[None]:
        """Set these fields for the enclosed code."""
        outer = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(outer)


context = CaptureContext()


@dataclasses.dataclass(frozen=True)
class CapturePass:
    """An entry for `passes=` that works while the program is captured, so gradients and guards cover what it adds."""

    name: str
    capturing: Callable[[], contextlib.AbstractContextManager[None]]
    """Gives the context in which the program runs."""
    state: object = None
    """What that reads. It counts as part of the program: it is guarded, and its tensors are weights."""


def is_capturing() -> bool:
    """Whether this thread runs a program for `bridge.compile` or `bridge.export` to capture, and not inside Dynamo."""
    return not torch.compiler.is_dynamo_compiling() and context.is_recording
