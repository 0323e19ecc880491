"""The one MLIR context of the process, and source locations in it."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Iterator

from torch_mlir import ir

from bridge.adapters.mlir import new_context
from bridge.errors import BridgeError, SourceLine

# Loading dialects into several contexts crashes, so there is one, and whoever compiles holds this lock.
compiler_lock = threading.RLock()

os.register_at_fork(  # A child must not inherit half of another thread's compile.
    before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
)

_context = functools.cache(new_context)
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_FRAMES_FOR_PASSES = 2000  # They recurse into regions.


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Compiling makes many objects that last, and the garbage collector would go over them again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def deeper_recursion(frames: int) -> Iterator[None]:
    """Allow the enclosed code so many more frames. Use it under the compiler's lock."""
    sys.setrecursionlimit(sys.getrecursionlimit() + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(sys.getrecursionlimit() - frames)


@contextlib.contextmanager
def mlir_context() -> Iterator[ir.Context]:
    """Enter the process's one MLIR context, under its lock. All IR is read and written inside this."""
    with (
        compiler_lock,
        deeper_recursion(_FRAMES_FOR_PASSES),
        _collecting_seldom(),
        _context() as context,
        ir.Location.unknown(),
    ):
        yield context


def location(where: SourceLine | None, path: str = "") -> ir.Location:
    """A source line, with the `path` of the module that runs it. As a `NameLoc` that would name the op's results."""
    line = ir.Location.file(where.file, where.line, 0) if where else ir.Location.unknown()
    return ir.Location.fused([line], ir.StringAttr.get(path)) if path else line


def source_line(loc: ir.Location) -> SourceLine | None:
    """Return the user's file and line in an op's location, or None if it has none."""
    if isinstance(loc, ir.FileLineColLoc):
        return SourceLine(loc.filename, loc.start_line)
    if isinstance(loc, ir.NameLoc):
        return source_line(loc.child_loc)
    if isinstance(loc, ir.CallSiteLoc):
        return source_line(loc.caller)
    if isinstance(loc, ir.FusedLoc):
        return next(filter(None, map(source_line, loc.locations)), None)
    return None


@contextlib.contextmanager
def located(where: SourceLine | None, loc: ir.Location | None = None) -> Iterator[None]:
    """Give new ops this line, or a location that holds it, and blame it for any `BridgeError`."""
    with loc or (location(where) if where else contextlib.nullcontext()):
        try:
            yield
        except BridgeError as error:
            error.at(where)
            raise


@contextlib.contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """A context in which new ops go in front of `op`, and get its source line."""
    loc = op.location
    with ir.InsertionPoint(op), located(source_line(loc), loc if isinstance(loc, ir.FusedLoc) else None):
        yield


def diagnostic_error(error: ir.MLIRError, heading: str, fix: str | None = None) -> BridgeError:
    """MLIR's first diagnostic as a `BridgeError`."""
    first = next(iter(error.error_diagnostics), None)
    if first is None:
        return BridgeError(f"{heading}: {error.message}", fix=fix)
    return BridgeError(
        f"{heading}: {first.message}", fix=fix, where=source_line(ir.Location.from_attr(first.location.attr))
    )
