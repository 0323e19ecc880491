"""What the functions that users call share: turning Python values into an op's arguments, and consuming registers."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from bridge import BridgeError, ext
from dialects.quantum.ir import ops
from dialects.quantum.ir.definition import run_eagerly
from dialects.quantum.ir.register import REUSE_FIX
from dialects.quantum.reference import kernels, tape  # noqa: F401  Importing `kernels` gives the ops theirs.

Register: TypeAlias = torch.Tensor
Wire: TypeAlias = int | torch.Tensor
Wires: TypeAlias = Wire | Iterable[Wire]
Angle: TypeAlias = float | torch.Tensor

_CONSUMED, _FRESH = "_consumed_by", "_is_fresh"


class Step(NamedTuple):
    op: Any
    q: Register
    args: tuple[Any, ...]
    result: Any


class _Log(threading.local):
    steps: list[Step] | None = None
    is_dry = False


_log = _Log()


def is_eager(q: object) -> bool:
    return not torch.compiler.is_dynamo_compiling() and type(q) is torch.Tensor and not ext.is_tracing()


def is_recorded() -> bool:
    """Whether tensors have no values: in a trace, or in the rehearsal of a region."""
    return ext.is_capturing() or ext.is_tracing()


def mark_consumed(q: Register, consumer: str) -> None:
    where = ext.user_line()
    setattr(q, _CONSUMED, f"quantum.{consumer}" + (f" on line {where.line}" if where else ""))


def mark_fresh(q: Register) -> Register:
    if not torch.compiler.is_dynamo_compiling():
        setattr(q, _FRESH, True)
    return q


def is_fresh(q: Register) -> bool:
    """Whether `q` is known to come straight from `alloc`."""
    return not torch.compiler.is_dynamo_compiling() and hasattr(q, _FRESH)


def require_unconsumed(q: Register) -> None:
    if hasattr(q, _CONSUMED):
        raise BridgeError(f"this register is used again after {getattr(q, _CONSUMED)} consumed it", fix=REUSE_FIX)


def unconsumed(q: Any, consumer: str | None = None) -> Register:
    """Return `q` after checking, in eager, that no op has consumed it. With `consumer`, mark it as consumed."""
    if not isinstance(q, torch.Tensor):
        fix = "unpack it, as in `q, bit = qu.measure(q, 0)`" if isinstance(q, tuple) else "pass the register first"
        raise BridgeError(f"a {type(q).__name__} is not a register", fix=fix)
    if is_eager(q):
        require_unconsumed(q)
        if consumer:
            mark_consumed(q, consumer)
    return q


def call(op: Any, q: Register, *args: Any) -> Any:
    """Call an op on `q`. `torch.func` and forward mode cannot see into a custom op, so they get its formula."""
    if is_eager(q) and ext.is_transforming():
        return run_eagerly(op, ext.bind(op, (q, *args), {}))
    return op(q, *args)


@contextlib.contextmanager
def logging_steps(*, is_dry: bool = False) -> Iterator[list[Step]]:
    """During capture, list the ops that consume a register in the enclosed code. A dry run leaves them out."""
    outer, _log.steps, _log.is_dry = (_log.steps, _log.is_dry), [], is_dry
    try:
        yield _log.steps
    finally:
        _log.steps, _log.is_dry = outer


def consuming(op: Any, q: Register, *args: Any) -> Any:
    """Call an op, and mark `q` as consumed by it."""
    if isinstance(q, torch.Tensor) and not is_eager(q):
        result = q if _log.is_dry else ext.call_op(op, q, *args)
        if _log.steps is not None:
            _log.steps.append(Step(op, q, args, result))
        return result
    unconsumed(q)
    name = op.name().partition("::")[2]
    if tape.is_open() and name in ops.UNITARIES:
        tape.record(name, ext.bind(op, (q, *args), {}))  # Here, above autograd, the angles keep their history.
        result = q.clone()
    else:
        result = call(op, q, *args)
    unconsumed(q, name)
    return result


def integer(number: Any, role: str) -> Any:
    if type(number) is int:
        return number
    if isinstance(number, torch.Tensor):
        if number.numel() == 1 and not (number.dtype.is_floating_point or number.dtype.is_complex):
            return number.to(torch.int64).item() if number.dtype == torch.bool else number.item()
    elif isinstance(number, (int, torch.SymInt)):
        return number
    elif hasattr(number, "__index__"):
        return operator.index(number)
    raise BridgeError(f"{role} must be one integer, not {number!r}", fix="pass an int or a 0-d integer tensor")


def wire_list(wires: Any) -> list[Any]:
    """One wire or several as a list of integers, symbolic where they are known only at run time."""
    is_one = wires.ndim == 0 if isinstance(wires, torch.Tensor) else not isinstance(wires, Iterable)
    return [integer(wire, "a wire") for wire in ([wires] if is_one else wires)]


def optional_wires(wires: Wires | None) -> list[Any] | None:
    return None if wires is None else wire_list(wires)


def tensor_of(values: Any, role: str, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return ext.exact_value(values)
    if isinstance(values, np.floating):
        values = float(values)
    if isinstance(values, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.scalar_tensor(values, dtype=dtype)  # type: ignore[arg-type]
    if isinstance(values, (list, tuple)) and any(
        isinstance(leaf, torch.Tensor | np.ndarray) for leaf in ext.pytree.tree_leaves(values)
    ):
        parts = [tensor_of(value, role, dtype) for value in values]
        return torch.stack(torch.broadcast_tensors(*parts), -1) if dtype is torch.float64 else torch.stack(parts)
    try:
        return torch.tensor(values, dtype=dtype if isinstance(values, (list, tuple)) else None)
    except (TypeError, ValueError, RuntimeError):
        kind = "numbers" if dtype.is_complex else "real numbers"
        raise BridgeError(f"{role} cannot be {values!r}", fix=f"pass {kind} or a tensor") from None


def fixed_wires(wires: Wires, user: str) -> list[int]:
    """`wire_list`, for a function that must know the wires while it is compiled."""
    listed = wire_list(wires)
    if torch.SymInt in map(type, listed):
        raise BridgeError(f"{user} needs wires that are known while compiling", fix="use ints, in a Python loop")
    return listed


def require(holds: torch.Tensor, cause: str, fix: str, error: type[Exception] = ValueError) -> None:
    """Raise unless all of `holds` is true: at once in eager, and else when the program runs."""
    if is_recorded():
        torch.ops.bridge.check(holds.all(), None, f"{cause}; {fix}", error.__name__)
    elif not torch.func.debug_unwrap(holds).all():
        raise ext.bridge_error_like(error)(cause, fix=fix)
