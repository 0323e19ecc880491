"""Turning PyTorch's failures during capture into errors that a user can act on, and hiding its noise."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any

from bridge.adapters.torch_errors import Failure, classify, failed_ops, traced_stack
from bridge.capture.context import Interrupt
from bridge.capture.modes.numbers import ValueNeededError
from bridge.capture.modes.recording import require_fake_kernel
from bridge.errors import (
    BridgeError,
    SourceLine,
    bridge_error_like,
    innermost_user_line,
    is_user_file,
    raising_line,
    summary,
)

_MESSAGES = {
    Failure.DATA_DEPENDENT_SHAPE: (
        "torch.export cannot capture {}, whose result's shape depends on the data",
        "call it outside the program, or wrap it in a torch.library op of fixed shape",
    ),
    Failure.REGION_IN_VMAP: (
        "a branch or a loop cannot be captured inside torch.vmap",
        "put the vmap inside the region, or use torch.where for a branch",
    ),
    Failure.REGION_ALIASING: (
        "a branch or a loop body returns its input, or is given one twice",
        "return a .clone() of the input, or use bridge.cond and bridge.while_loop, which allow this",
    ),
    Failure.REGION_READS_ITEM: (
        "torch.cond and its kin cannot use a number that .item() gave outside them",
        "call .item() inside the region, or use bridge.cond and bridge.while_loop",
    ),
    Failure.ESCAPED_TENSOR: (
        "a tensor escapes the trace: out of a branch or a loop, or past the torch ops that it can see",
        "return what a region computes, and use tensors only through torch ops",
    ),
    Failure.SIZE_OUT_OF_RANGE: (
        "an input has size {}, outside its range in dynamic_shapes, {} to {}",
        "pass a size in that range, or widen the Dim",
    ),
    Failure.SIZE_CONSTRAINED: (
        "the program does not work for every size in dynamic_shapes:\n  {}",
        "narrow the Dim's range, leave that size fixed, or use Dim.AUTO",
    ),
}
"""The cause, with a `{}` for each detail that `classify` gives, and the fix."""


class InferenceOnlyError(BridgeError):
    """The program has a region that PyTorch can trace only with gradients off."""

    def __init__(self) -> None:
        super().__init__(
            "PyTorch has no gradient for its own regions if they change an outside tensor in place",
            fix="run under torch.no_grad(), or use bridge.cond, bridge.for_loop and bridge.while_loop",
        )


def _chain(error: BaseException | None) -> list[BaseException]:
    """`error`, and then each exception that caused the one before."""
    chain: list[BaseException] = []
    while isinstance(error, Exception) and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _failing_line(chain: list[BaseException]) -> SourceLine | None:
    for error in chain:
        if where := innermost_user_line(SourceLine(frame.filename, frame.lineno or 0) for frame in traced_stack(error)):
            return where
    return next(filter(None, map(raising_line, reversed(chain))), None)


def _explain(chain: list[BaseException]) -> BridgeError:
    for link in chain:
        if isinstance(link, BridgeError):
            return link
    try:
        for op in (op for link in chain for op in failed_ops(link)):
            require_fake_kernel(op)
    except BridgeError as missing:
        return missing
    for failure, details in filter(None, map(classify, chain)):
        if failure is Failure.REGION_MUTATION:
            return InferenceOnlyError()
        if failure is Failure.VALUE_NEEDED:
            return ValueNeededError()
        return BridgeError(_MESSAGES[failure][0].format(*details), fix=_MESSAGES[failure][1])
    root = chain[0] if type(chain[0]).__module__ == "builtins" else chain[-1]
    kind = type(root) if type(root).__module__ == "builtins" else RuntimeError
    return bridge_error_like(kind)(
        f"the program cannot be captured: {summary(root)}",
        fix="check that it runs in eager PyTorch on these inputs, and that it uses tensors only through torch ops",
    )


class _NoiseFilter:
    """Picks out what PyTorch itself reports on this thread. It is a logging filter, and a warning filter's pattern."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        """Whether to show a record. Those below warnings are there only if the user asked for them."""
        is_noise = record.name.partition(".")[0] == "torch" and record.levelno >= logging.WARNING
        return not (is_noise and threading.get_ident() == self._thread)

    def match(self, module: str) -> bool:
        """Whether to hide a warning that points into `module`. With a `stacklevel`, one of the user's own may."""
        is_noise = module.partition(".")[0] in ("torch", "copyreg", "contextlib")
        is_ours = is_noise and threading.get_ident() == self._thread
        return is_ours and not is_user_file(sys._getframe(1).f_code.co_filename)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide PyTorch's own warnings and logged errors on this thread, and nothing else.

    `warnings.catch_warnings` would hide other threads' warnings too, and undo the filters that they add meanwhile.
    """
    noise = _NoiseFilter()
    loggers = [logger for name, logger in logging.root.manager.loggerDict.copy().items() if name.startswith("torch")]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, Warning, noise, 0))
    for handler in handlers:
        handler.addFilter(noise)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(noise)
        if entry in filters:  # The program may have reset them.
            filters.remove(entry)


@contextlib.contextmanager
def _delivering_interrupts() -> Iterator[None]:
    """Raise an `Interrupt`'s error, with the frames that both have passed."""
    try:
        yield
        return
    except Interrupt as interrupt:
        error, outer = interrupt.error, list(traceback.walk_tb(interrupt.__traceback__))
    for frame, line in reversed(outer):
        error.__traceback__ = types.TracebackType(error.__traceback__, frame, frame.f_lasti, line)
    raise error


def failing_frames(error: BaseException) -> list[types.FrameType]:
    """The frames, outermost first, that the first failure behind an explained `error` passed through."""
    stacks = ([frame for frame, _ in traceback.walk_tb(link.__traceback__)] for link in reversed(_chain(error)))
    return next((stack for stack in stacks if any(is_user_file(frame.f_code.co_filename) for frame in stack)), [])


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """Run the enclosed code `quietly`, and raise what it fails with as a `BridgeError` at the user's line.

    It belongs around the user's code too: `torch.export` prints the partial graph for some errors that reach it.
    """
    try:
        with quietly(), _delivering_interrupts():
            yield
    except BridgeError:
        raise
    except Exception as error:
        chain = _chain(error)
        explained = _explain(chain).at(_failing_line(chain))
        raise explained from (None if explained in chain else error)
