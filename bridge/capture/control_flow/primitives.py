"""`cond`, `for_loop` and `while_loop`: Python's own control flow in eager, regions when captured."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from bridge.adapters.torch import is_tracing, pytree
from bridge.adapters.torch_functorch import is_batch
from bridge.capture.context import is_capturing
from bridge.capture.control_flow.closure_conversion import Region, Tensors, capture_region_op
from bridge.capture.modes.counters import CounterArithmetic, as_counter
from bridge.capture.modes.numbers import Number
from bridge.errors import BridgeError
from bridge.graph.regions import RegionCall, RegionOp, region_ops
from bridge.ir.dtypes import describe
from bridge.ops.effects import counting

Carry = TypeVar("Carry")


def in_foreign_trace() -> bool:
    """Whether Dynamo or someone else's `torch.export` is tracing. Then only PyTorch's public region ops will do."""
    return not is_capturing() and (torch.compiler.is_dynamo_compiling() or is_tracing())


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


def as_integer(value: Any, role: str) -> torch.Tensor:
    """`value` as a 0-d tensor. Raises `BridgeError`, naming its `role`, unless it is one integer."""
    tensor = _as_tensor(value, role)
    if tensor.ndim or tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        raise BridgeError(f"{role} is {describe(tensor.shape, tensor.dtype)}", fix="pass one integer")
    return tensor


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


def as_truth(value: Any, role: str) -> torch.Tensor:
    """`value` as a 0-d bool tensor. Raises `BridgeError`, naming its `role`, unless it has one element."""
    tensor = _as_tensor(value, role)
    if tensor.numel() != 1:
        raise BridgeError(
            f"{role} is {describe(tensor.shape, tensor.dtype)}, but must have one element",
            fix="reduce it with .any() or .all(), or choose element by element with torch.where",
        )
    if not torch.compiler.is_dynamo_compiling() and is_batch(tensor):
        cause = f"{role} differs between the members of a vmap, which eager cannot follow"
        raise BridgeError(cause, fix="put bridge.compile around the function, or around the vmap")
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


def call_region_op(
    op: RegionOp, regions: Sequence[Region], operands: Sequence[Any] = (), carries: Sequence[torch.Tensor] = ()
) -> Tensors:
    """Use a registered region op in a program: evaluate it in eager, and record it during capture.

    Each region is a Python function that takes the carries, may close over any other tensors, and returns a tuple of
    tensors. So does this. Raises `BridgeError` inside `torch.compile`, `torch.cond` or a `torch.export` of your own.
    """
    if in_foreign_trace():
        cause = f"{op.name} cannot be traced by torch.compile, torch.cond or torch.export"
        raise BridgeError(cause, fix="use bridge.compile or bridge.export, and bridge.cond around it")
    if is_capturing():
        return capture_region_op(op, operands, regions, tuple(carries))
    # As in a captured region, no result shares memory with an input, and a change to a carry stays inside.
    copying = [lambda *values, region=region: _copies(pytree.tree_leaves(region(*values))) for region in regions]
    return tuple(op.evaluate(RegionCall(op, operands, copying, _copies(carries), ())))


def call_branches(op: RegionOp, selector: torch.Tensor, branches: Sequence[Region], operands: Sequence[Any]) -> Any:
    """`call_region_op` for an op that runs one of `branches` on `operands`. They return pytrees that must agree."""
    model: list[tuple[Tensors, Any]] = []

    def run(position: int) -> Tensors:
        result = branches[position](*operands)
        if position == 0 or not model:
            model[:] = [_flatten(result, "a result")]
            return model[0][0]
        return _like(result, model[0], "one branch returns {} and the other {}")

    regions = [functools.partial(run, position) for position in range(len(branches))]
    return _unflatten(call_region_op(op, regions, [selector]), model[0][1])


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any] | None = None, operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, decided at run time.

    `pred` is a bool or a tensor of one element. A branch may close over tensors, and may return its input. With no
    `false_fn`, the operands come back: one alone, several as a tuple. Capture raises `BridgeError` if the branches'
    results differ in structure, shapes or dtypes.
    """
    if not isinstance(operands, (tuple, list)):
        raise BridgeError("the operands of cond must be a tuple", fix="write (x,) for a single one")
    pred = pred.tensor if type(pred) is Number else pred
    otherwise = false_fn or (lambda *same: same[0] if len(same) == 1 else same or None)
    if isinstance(pred, (bool, int)) or not (is_capturing() or in_foreign_trace()):
        chosen = true_fn if (pred if isinstance(pred, int) else as_truth(pred, "the predicate")) else otherwise
        tensors, structure = _flatten(chosen(*operands), "a result")
        return _unflatten(_copies(tensors), structure)
    predicate = as_truth(pred, "the predicate")
    if is_capturing():
        return call_branches(region_ops[torch.ops.higher_order.cond], predicate, (true_fn, otherwise), operands)

    def copying(branch: Region) -> Region:
        return lambda: pytree.tree_map(_contiguous_copy, branch(*operands))

    return torch.cond(predicate, copying(true_fn), copying(otherwise), ())


def _contiguous_copy(leaf: Any) -> torch.Tensor:
    return _as_tensor(leaf, "a result").clone(memory_format=torch.contiguous_format)


def _run_loop(test: Region, body: Region, carry: Tensors) -> Tensors:
    if is_capturing():
        return capture_region_op(region_ops[torch.ops.higher_order.while_loop], (), (test, body), carry)
    if in_foreign_trace():
        return tuple(torch.while_loop(test, lambda *values: _copies(body(*_copies(values))), _copies(carry)))
    carry = _copies(carry)  # As in a region, a change in place reaches nothing but the carry.
    with CounterArithmetic():
        while test(*carry):
            carry = _copies(body(*carry))
    return carry


_CARRY_CHANGED = "the loop's carry starts as {} but the body returns {}"


def while_loop(test: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`while test(carry): carry = body(carry)`, decided at run time.

    `carry` is a pytree; numbers become tensors. Raises `BridgeError` if the body changes its structure, shapes or
    dtypes.
    """
    model = start, structure = _flatten(carry, "the carry")
    counts = [type(leaf) is int and not in_foreign_trace() for leaf in pytree.tree_leaves(carry) if leaf is not None]

    def given(values: Tensors) -> Any:
        return _unflatten([as_counter(x) if is_int else x for x, is_int in zip(values, counts, strict=True)], structure)

    results = _run_loop(
        lambda *values: as_truth(test(given(values)), "the loop's test"),
        lambda *values: _like(body(given(values)), model, _CARRY_CHANGED),
        start,
    )
    return _unflatten(results, structure)


def for_loop(count: int | torch.Tensor, body: Callable[[torch.Tensor, Carry], Carry], carry: Carry) -> Carry:
    """`for i in range(count): carry = body(i, carry)`, as one loop in the IR.

    `i` is a 0-d int64 tensor, or a symbolic int inside `torch.cond`, `torch.while_loop` and `torch.compile`.
    Arithmetic on it and on numbers has Python's precision. `carry` is a pytree; numbers become tensors. Raises
    `BridgeError` if the body changes its structure, shapes or dtypes.
    """
    limit = as_integer(count, "the count")
    limit = limit.clone() if limit is count else limit  # As with `range`, the body cannot change it.
    model = start, structure = _flatten(carry, "the carry")

    def trip(i: torch.Tensor, *values: torch.Tensor) -> Tensors:
        # Dynamo indexes with a symbolic int, but not with a 0-d tensor.
        index: Any = i.item() if in_foreign_trace() else as_counter(i)
        return (i + 1, *_like(body(index, _unflatten(values, structure)), model, _CARRY_CHANGED))

    results = _run_loop(lambda i, *_: counting(i, limit), trip, (torch.zeros((), dtype=torch.int64), *start))
    return _unflatten(results[1:], structure)
