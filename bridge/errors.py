"""Errors and warnings that name the user's own source line."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import cachetools


class SourceLine(NamedTuple):
    """A line of a source file. It prints as `file:line: code`."""

    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {code}" if code else "")


class BridgeError(RuntimeError):
    """Base of every error that a user's program or file can cause.

    `cause` says what is wrong, `where` is the user's line and `fix` is the way out.
    """

    def __init__(self, cause: str, *, fix: str | None = None, where: SourceLine | None = None) -> None:
        RuntimeError.__init__(self, cause)
        self.cause = cause
        self.fix = fix
        self.where = where or user_line()
        self._is_placed = where is not None

    def at(self, where: SourceLine | None) -> BridgeError:
        """Set the error's source line to `where`, unless that is None or a line was set before. Returns the error."""
        if where and not self._is_placed:
            self.where, self._is_placed = where, True
        return self

    def __str__(self) -> str:
        lines = [self.cause, self.where and f"  at {self.where}", self.fix and f"  fix: {self.fix}"]
        return "\n".join(line for line in lines if line)

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, and those of `bridge_error_like` cannot be found by name.
        kind = type(self)
        return _new_error, (kind.__bases__[-1] if kind.__module__ == "bridge" else kind, self.args), vars(self)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BridgeError:
    combined = kind if issubclass(kind, BridgeError) else bridge_error_like(kind)
    error = combined.__new__(combined)
    error.args = args
    return error


class BridgeWarning(UserWarning):
    """Base of this package's warnings."""


class CallbackWarning(BridgeWarning):
    """Part of a compiled program runs by a call back to PyTorch."""


class FallbackWarning(BridgeWarning):
    """An op or a graph runs in eager PyTorch on the CPU, not on the target."""


class GradientWarning(BridgeWarning):
    """A gradient is not the one that a user might take it for."""


class RecompileWarning(BridgeWarning):
    """A compiled callable keeps compiling again for one reason. `bridge.explain` lists every compile."""


class StateWarning(BridgeWarning):
    """A compiled program does not follow, or does not change, some Python state as the eager one would."""


@cachetools.cached({})
def bridge_error_like(kind: type[BaseException]) -> type[BridgeError]:
    """A subclass of both `BridgeError` and `kind`, so that handlers written for eager PyTorch still catch it.

    It is `BridgeError` itself where the two cannot be combined.
    """
    if issubclass(BridgeError, kind) or issubclass(kind, BridgeError):
        return BridgeError
    try:
        combined = type(kind.__name__, (BridgeError, kind), {"__module__": "bridge"})
        combined("")
    except TypeError:  # The class is final or has its own memory layout.
        return BridgeError
    return combined


def _package_folder(name: str) -> str:
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "\0"


_library_paths = {_package_folder(name) for name in ("bridge", "torch", "torch_mlir", "jax", "numpy")}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED_CODE = ("<eval_with_key>", "<frozen ", "<torch_dynamo")


def hide_frames(path: str) -> None:
    """Never blame code in this file or folder: errors and locations name its caller."""
    _library_paths.add(path + os.sep if os.path.isdir(path) else path)
    is_user_file.cache_clear()


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether errors may blame this file: it is no part of Python, torch, JAX, NumPy, this compiler or a dialect."""
    if file.startswith((*_library_paths, *_GENERATED_CODE)):
        return False
    if file == "<string>":  # Libraries generate code under this name too.
        return sys.orig_argv[1:2] == ["-c"]
    return not file.startswith(_STANDARD_LIBRARY) or "site-packages" in file


def user_line() -> SourceLine | None:
    """The innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


_shown: dict[Any, Any] = {}  # With this, the default filter shows a warning once for each line.


def warn(message: str, category: type[Warning] = BridgeWarning, where: SourceLine | None = None) -> None:
    """Issue a warning that points at `where`, or else at the line of the user's code that is running."""
    warnings.warn_explicit(message, category, *(where or user_line() or (__file__, 0)), registry=_shown)


def innermost_user_line(lines: Iterable[SourceLine]) -> SourceLine | None:
    """The last of a stack's lines, outermost first, that is the user's."""
    return next((line for line in reversed(list(lines)) if is_user_file(line.file)), None)


def raising_line(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's code that `error` passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    return innermost_user_line(SourceLine(frame.f_code.co_filename, line) for frame, line in frames)


def summary(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    text = str(error).strip().split("\n")[0]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
