"""Reading PyTorch's exceptions: their private types, the ops that raised them, and what text must be matched.

`tests/capture/test_failures.py` provokes each case from PyTorch itself.
"""

from __future__ import annotations

import enum
import re
import traceback

from torch._C._functorch import TransformType
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode


class Failure(enum.Enum):
    """The reasons for which `torch.export` gives up that have a message of their own."""

    VALUE_NEEDED = enum.auto()
    DATA_DEPENDENT_SHAPE = enum.auto()
    REGION_MUTATION = enum.auto()
    REGION_IN_VMAP = enum.auto()
    REGION_ALIASING = enum.auto()
    REGION_READS_ITEM = enum.auto()
    ESCAPED_TENSOR = enum.auto()
    SIZE_OUT_OF_RANGE = enum.auto()
    SIZE_CONSTRAINED = enum.auto()


_BY_GRAPH_BREAK = {
    "Data-dependent branching": Failure.VALUE_NEEDED,
    "Encountered input mutation during higher order op tracing": Failure.REGION_MUTATION,
    "Unsupported functorch tracing attempt": Failure.REGION_IN_VMAP,
    "Encountered aliasing during higher order op tracing": Failure.REGION_ALIASING,
    "Attempted to wrap unbacked SymInt": Failure.REGION_READS_ITEM,
}
"""Dynamo has one exception type for all that it cannot trace, and names the case in its `gb_type`."""
_ESCAPED = "found a fake tensor in the exported program"
_OUT_OF_RANGE = re.compile(r"(\d+) not in range \[(\d+), (\w+)\]")


def failed_ops(error: BaseException) -> list[OpOverload]:
    """The torch ops whose calls `error` came out of, outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [frame.f_locals["self"] for frame, _ in frames if frame.f_code is OpOverload.__call__.__code__]


def classify(error: BaseException) -> tuple[Failure, tuple[str, ...]] | None:
    """Which known failure `error` is, with the details that its message needs; None for any other."""
    if isinstance(error, GuardOnDataDependentSymNode):
        return Failure.VALUE_NEEDED, ()
    if isinstance(error, DynamicOutputShapeException):
        return Failure.DATA_DEPENDENT_SHAPE, (str(error.func),)
    if isinstance(error, ConstraintViolationError):
        if outside := _OUT_OF_RANGE.match(str(error)):
            return Failure.SIZE_OUT_OF_RANGE, (outside[1], outside[2], outside[3].replace("int_oo", "any"))
        lines = re.findall(r"^  - (.*)", str(error), re.MULTILINE)
        reasons = dict.fromkeys(re.split(r"\. If you|\.? ?For more info", line)[0] for line in lines)
        return Failure.SIZE_CONSTRAINED, ("\n  ".join(reasons or str(error).splitlines()[:1]),)
    if isinstance(error, KeyError) and error.args == (TransformType.Vmap,):
        return Failure.REGION_IN_VMAP, ()  # The region op has no batching rule.
    if type(error) is RuntimeError and _ESCAPED in str(error):
        return Failure.ESCAPED_TENSOR, ()
    failure = _BY_GRAPH_BREAK.get(getattr(error, "gb_type", ""))
    return (failure, ()) if failure else None


def traced_stack(error: BaseException) -> traceback.StackSummary:
    """The stack of the code that Dynamo was tracing when it raised `error`; empty for other exceptions."""
    return getattr(error, "real_stack", None) or traceback.StackSummary()
