"""`cond`, `for_loop` and `while_loop`: Python's own control flow in eager, regions when captured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from bridge.adapters.torch import is_tracing, pytree
from bridge.capture.context import is_capturing
from bridge.capture.control_flow.rehearsal import Region, Tensors, capture_cond, capture_while
from bridge.errors import BridgeError
from bridge.ir.dtypes import describe
from bridge.ops.effects import counting

Carry = TypeVar("Carry")


def _in_foreign_trace() -> bool:
    """Inside `torch.cond`, `torch.compile` or someone else's `torch.export`, only PyTorch's public ops will do."""
    return torch.compiler.is_dynamo_compiling() or is_tracing()


def _as_tensor(value: Any, role: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, (bool, torch.SymBool)):
        return torch.scalar_tensor(value, dtype=torch.bool)  # type: ignore[arg-type]
    if isinstance(value, (int, torch.SymInt)):
        return torch.scalar_tensor(value, dtype=torch.int64)  # type: ignore[arg-type]
    if isinstance(value, (float, torch.SymFloat)):
        return torch.scalar_tensor(value)  # type: ignore[arg-type]
    raise BridgeError(f"{role} holds a {type(value).__name__}", fix="use tensors and numbers, or pytrees of them")


def _flatten(tree: Any, role: str) -> tuple[Tensors, Any]:
    """The tensors in a pytree, and its structure. Numbers become tensors, and None stays in the structure."""
    leaves, spec = pytree.tree_flatten(tree)
    tensors = tuple(_as_tensor(leaf, role) for leaf in leaves if leaf is not None)
    return tensors, (spec, [leaf is None for leaf in leaves])


def _unflatten(tensors: Sequence[torch.Tensor], structure: Any) -> Any:
    remaining = iter(tensors)
    return pytree.tree_unflatten([None if absent else next(remaining) for absent in structure[1]], structure[0])


def _copies(tensors: Sequence[torch.Tensor]) -> Tensors:
    return tuple(tensor.clone() for tensor in tensors)


def _truth(value: Any, role: str) -> torch.Tensor:
    tensor = _as_tensor(value, role)
    if tensor.numel() != 1:
        raise BridgeError(
            f"{role} is {describe(tensor.shape, tensor.dtype)}, but must have one element",
            fix="reduce it with .any() or .all(), or choose element by element with torch.where",
        )
    tensor = tensor.reshape(()) if tensor.ndim else tensor
    return tensor if tensor.dtype == torch.bool else tensor != 0


def _like(result: Any, model: tuple[Tensors, Any], cause: str) -> Tensors:
    """The tensors of `result`, which must match `model` in structure, shapes and dtypes."""
    if isinstance(result, dict) and model[1][0].type is dict and set(result) == set(model[1][0].context):
        result = {key: result[key] for key in model[1][0].context}
    tensors, structure = _flatten(result, "a result")
    if structure != model[1] or any(
        a.dtype != b.dtype or a.shape != b.shape for a, b in zip(tensors, model[0], strict=True)
    ):
        first, second = (
            str(_unflatten([describe(t.shape, t.dtype) for t in part[0]], part[1])).replace("'", "")  # type: ignore[misc]
            for part in (model, (tensors, structure))
        )
        raise BridgeError(cause.format(first, second), fix="return the same structure, shapes and dtypes")
    return tensors


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any] | None = None, operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, decided at run time.

    A branch may return its input. With no `false_fn`, the operands come back: one alone, several as a tuple.
    """
    if not isinstance(operands, (tuple, list)):
        raise BridgeError("the operands of cond must be a tuple", fix="write (x,) for a single one")
    otherwise = false_fn or (lambda *same: same[0] if len(same) == 1 else same or None)
    if isinstance(pred, (bool, int)) or not (is_capturing() or _in_foreign_trace()):
        chosen = true_fn if (pred if isinstance(pred, int) else _truth(pred, "the predicate")) else otherwise
        tensors, structure = _flatten(chosen(*operands), "a result")
        return _unflatten(_copies(tensors), structure)
    predicate = _truth(pred, "the predicate")
    if not is_capturing():

        def copying(branch: Region) -> Region:
            return lambda: pytree.tree_map(lambda leaf: _as_tensor(leaf, "a result").clone(), branch(*operands))

        return torch.cond(predicate, copying(true_fn), copying(otherwise), ())
    model: list[tuple[Tensors, Any]] = []

    def first() -> Tensors:
        model[:] = [_flatten(true_fn(*operands), "a result")]
        return model[0][0]

    def second() -> Tensors:
        return _like(otherwise(*operands), model[0], "one branch returns {} and the other {}")

    return _unflatten(capture_cond(predicate, (first, second)), model[0][1])


def _run_loop(test: Region, body: Region, carry: Tensors) -> Tensors:
    if is_capturing():
        return capture_while(test, body, carry)
    if _in_foreign_trace():
        return tuple(torch.while_loop(test, lambda *values: _copies(body(*_copies(values))), _copies(carry)))
    carry = _copies(carry)  # As in a region, a change in place reaches nothing but the carry.
    while test(*carry):
        carry = _copies(body(*carry))
    return carry


_CARRY_CHANGED = "the loop's carry starts as {} but the body returns {}"


def while_loop(test: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`while test(carry): carry = body(carry)`, decided at run time. `carry` is a pytree; numbers become tensors."""
    model = start, structure = _flatten(carry, "the carry")
    results = _run_loop(
        lambda *values: _truth(test(_unflatten(values, structure)), "the loop's test"),
        lambda *values: _like(body(_unflatten(values, structure)), model, _CARRY_CHANGED),
        start,
    )
    return _unflatten(results, structure)


def for_loop(count: int | torch.Tensor, body: Callable[[torch.Tensor, Carry], Carry], carry: Carry) -> Carry:
    """`for i in range(count): carry = body(i, carry)`, as one loop in the IR.

    `i` is a 0-d int64 tensor, or a symbolic int inside `torch.cond`, `torch.while_loop` and `torch.compile`.
    """
    limit = _as_tensor(count, "the count")
    if limit.ndim or limit.dtype.is_floating_point or limit.dtype.is_complex:
        raise BridgeError(f"the count is {describe(limit.shape, limit.dtype)}", fix="pass one integer")
    limit = limit.clone() if limit is count else limit  # As with `range`, the body cannot change it.
    model = start, structure = _flatten(carry, "the carry")

    def trip(i: torch.Tensor, *values: torch.Tensor) -> Tensors:
        # Dynamo indexes with a symbolic int, but not with a 0-d tensor.
        index: Any = i.item() if _in_foreign_trace() and not is_capturing() else i
        return (i + 1, *_like(body(index, _unflatten(values, structure)), model, _CARRY_CHANGED))

    results = _run_loop(lambda i, *_: counting(i, limit), trip, (torch.zeros((), dtype=torch.int64), *start))
    return _unflatten(results[1:], structure)
