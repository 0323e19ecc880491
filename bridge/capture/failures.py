"""Turning the ways in which capture fails into errors that a user can act on."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from bridge.adapters.torch import find_op
from bridge.capture.modes.recording import require_fake_kernel
from bridge.errors import BridgeError, SourceLine, bridge_error_like, innermost_user_line, raising_line, summary

_BRANCH_FIX = "use torch.cond or bridge.cond for an `if`, bridge.while_loop for a `while`, or torch.where"
_ALIASING_FIX = "return a .clone() of the input, or use bridge.cond and bridge.while_loop, which allow this"


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _culprit(chain: list[BaseException]) -> SourceLine | None:
    for error in chain:
        # Dynamo, which traces the branches of torch.cond, interprets the user's code and keeps its stack apart.
        frames = getattr(error, "real_stack", None) or ()
        if where := innermost_user_line(SourceLine(frame.filename, frame.lineno or 0) for frame in frames):
            return where
    return next(filter(None, map(raising_line, reversed(chain))), None)


class InferenceOnlyError(BridgeError):
    """The program has a region that PyTorch can trace only with gradients off."""

    def __init__(self) -> None:
        super().__init__(
            "PyTorch has no gradient for its own regions if they change an outside tensor in place, "
            "or for some scans of dynamic length",
            fix="run under torch.no_grad(), or use bridge.cond, bridge.for_loop and bridge.while_loop",
        )


def _explain(error: Exception) -> BridgeError:
    chain = _chain(error)
    text = "\n".join(map(str, chain))
    for link in chain:
        if isinstance(link, BridgeError):
            return link
    for namespace, name, overload in re.findall(
        r"(\w+)(?:\.|::)(\w+)(?:\.(\w+))?", text if "fake" in text.lower() else ""
    ):
        try:
            require_fake_kernel(find_op(f"{namespace}::{name}.{overload or 'default'}"))
        except BridgeError as missing:
            return missing
        except (AttributeError, RuntimeError):
            continue
    if any(isinstance(link, GuardOnDataDependentSymNode) for link in chain) or re.search(
        "data.dependent (expression|branching|control flow)", text, re.IGNORECASE
    ):
        cause = "Python needs a tensor's value here, as an `if` does, but that is known only at run time"
        return BridgeError(cause, fix=_BRANCH_FIX)
    if "input mutation during higher order op" in text or re.search(r"call_function scan\(.*requires_grad=True", text):
        return InferenceOnlyError()
    if type(error).__name__ == "DynamicOutputShapeException":
        cause = f"torch.export cannot capture {getattr(error, 'func', error)}, whose result's shape depends on the data"
        return BridgeError(cause, fix="call it outside the program, or wrap it in a torch.library op of fixed shape")
    if "TransformType.Vmap" in text or "Unsupported functorch tracing attempt" in text:
        cause = "a branch or a loop cannot be captured inside torch.vmap"
        return BridgeError(cause, fix="put the vmap inside the region, or use torch.where for a branch")
    if "wrap unbacked SymInt" in text:
        cause = "torch.cond and its kin cannot use a number that .item() gave outside them"
        return BridgeError(cause, fix="call .item() inside the region, or use bridge.cond and bridge.while_loop")
    if "found a fake tensor in the exported program" in text:
        cause = "a tensor escapes the trace: out of a branch or a loop, or past the torch ops that it can see"
        return BridgeError(cause, fix="return what a region computes, and use tensors only through torch ops")
    if outside := re.search(r"(\d+) not in range \[(\d+), (\w+)\]", text):
        cause = f"an input has size {outside[1]}, outside its range in dynamic_shapes, {outside[2]} to {outside[3]}"
        return BridgeError(cause.replace("int_oo", "any"), fix="pass a size in that range, or widen the Dim")
    if "Constraints violated" in text:
        reasons = [re.split(r"\. If you|\.? ?For more info", line)[0] for line in re.findall(r"^  - (.*)", text, re.M)]
        cause = "\n  ".join(["the program does not work for every size in dynamic_shapes:", *dict.fromkeys(reasons)])
        return BridgeError(cause, fix="narrow the Dim's range, leave that size fixed, or use Dim.AUTO")
    if re.search("alias(ing|es) ", text, re.IGNORECASE) and re.search("cond|while_loop|higher.order", text):
        return BridgeError("a branch or a loop body returns its input, or is given one twice", fix=_ALIASING_FIX)
    root = chain[0] if type(error).__module__ == "builtins" else chain[-1]
    kind = type(root) if type(root).__module__ == "builtins" else RuntimeError
    return bridge_error_like(kind)(
        f"the program cannot be captured: {summary(root)}",
        fix="check that it runs in eager PyTorch on these inputs, and that it uses tensors only through torch ops",
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """On a failure, torch logs tracebacks and prints the partial graph. The error says it better."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.filterwarnings("ignore", module=r"torch\.|copyreg")
            warnings.filterwarnings("ignore", r"The tensor attributes? \S+_flat_weights")  # An RNN's own cache.
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        with quietly():
            yield
    except BridgeError:
        raise
    except Exception as error:
        explained = _explain(error).at(_culprit(_chain(error)))
        raise explained from (None if explained in _chain(error) else error)
