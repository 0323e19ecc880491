"""Capturing branches and loop bodies as PyTorch's higher-order ops, without Dynamo.

Those ops need every value that a region uses as an explicit operand. A rehearsal on fake tensors finds them; the
trace that follows recognises them by identity, so the user's closures need no rewriting.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from bridge.adapters.torch import (
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    below_autograd,
    forget_constant,
    is_traced_or_real,
    off_the_record,
    pytree,
    traced_symbols,
    unknown_like,
)
from bridge.capture.context import context
from bridge.capture.guards.writes import refusing_assignments
from bridge.capture.modes.counters import exact_value
from bridge.capture.modes.numbers import Number
from bridge.capture.modes.recording import recording, stand_in
from bridge.errors import BridgeError
from bridge.graph.nodes import SYMBOLIC
from bridge.graph.regions import RegionCall, RegionOp
from bridge.graph.transforms import CUSTOM_GRADIENT, HOOK
from bridge.ir.context import deeper_recursion
from bridge.ops.definition import bind

Tensors = tuple[torch.Tensor, ...]
Region = Callable[..., Any]
MAX_DEPTH = 128
_FRAMES_PER_REGION = 100  # PyTorch's tracer takes about 70.
_NEST_LESS = "use bridge.switch for a long chain of conditions, and a loop for recursion"


def _leaves(values: object) -> Iterator[Any]:
    """The leaves of a pytree, but for ints. Most are the arguments of ops, for which PyTorch's own walk is slow."""
    if isinstance(values, torch.Tensor):
        yield values
    elif type(values) is tuple or type(values) is list:
        for value in values:
            if type(value) is not int and value is not None:
                yield from _leaves(value)
    else:
        yield from pytree.tree_leaves(values)


class _FreeValues(TorchFunctionMode):
    """Collects the tensors and symbols that are used but not made."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, torch.Tensor] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.symbols: set[Any] = set()

    def note_made(self, values: object) -> None:
        self.made.update((id(leaf), leaf) for leaf in _leaves(values) if isinstance(leaf, torch.Tensor))

    def note_used(self, values: object) -> None:
        for leaf in _leaves(values):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in self.made:
                forget_constant(leaf)
                self.tensors |= {id(x): x for x in (leaf, exact_value(leaf))}
            elif isinstance(leaf, Number):
                self.note_used(leaf.tensor)
            elif isinstance(leaf, SYMBOLIC):
                self.symbols |= leaf.node.expr.free_symbols
            elif isinstance(leaf, slice):
                self.note_used([leaf.start, leaf.stop, leaf.step])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        self.note_used((args, kwargs) if kwargs else args)
        result = func(*args, **(kwargs or {}))
        self.note_made(result)
        return result


class _SeeingTorchRegions(TorchDispatchMode):
    """Dynamo hides `torch.cond` and its kin from function modes, but passes their closures on as operands."""

    supports_higher_order_operators = True

    def __init__(self, free: _FreeValues) -> None:
        super().__init__()
        self.free = free

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            self.free.note_used((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.free.note_made(result)
        return result


class Rehearsal:
    """Runs a region op's regions off the record to find their free values, and then records the op."""

    def __init__(self) -> None:
        self._is_nested = context.rehearsal is not None
        self._free: _FreeValues = context.rehearsal or _FreeValues()
        self.note_used, self.note_made = self._free.note_used, self._free.note_made

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Rehearse the enclosed code."""
        with contextlib.ExitStack() as stack:
            if not self._is_nested:
                stack.enter_context(context.using(rehearsal=self._free))
                for mode in (off_the_record(), self._free, _SeeingTorchRegions(self._free)):
                    stack.enter_context(mode)
            yield

    def _captures(self) -> tuple[Any, ...]:
        known, free = traced_symbols(), self._free
        # Dynamo, tracing a nested torch.cond, has fake tensors of its own.
        tensors = list(filter(is_traced_or_real, {id(t): t for t in map(stand_in, free.tensors.values())}.values()))
        for tensor in tensors:
            forget_constant(tensor)
        return (*tensors, *(known[symbol] for symbol in sorted(free.symbols & known.keys(), key=str)))

    def record(
        self, op: RegionOp, operands: Sequence[Any], regions: Sequence[Region], carries: Tensors, like: Any
    ) -> Tensors:
        """Record the call, whose results are `like` those given. Inside another rehearsal, that is all it takes."""
        if self._is_nested:
            self.note_used((operands, carries))
            return tuple(map(unknown_like, like))
        carries = tuple(map(_plain, carries))
        call = RegionCall(
            op, operands, [_traced(region, len(carries)) for region in regions], carries, self._captures()
        )
        with nesting(), below_autograd():
            results = tuple(op.target(*call.args))
        if sources := [x for x in call.inputs if isinstance(x, torch.Tensor) and x.requires_grad]:
            with off_the_record():
                _History.apply(len(sources), *sources, *(y for y in results if y.is_floating_point() or y.is_complex()))
        return results


class _History(torch.autograd.Function):
    """Tells autograd that the other tensors come from the first `count`, for `requires_grad` and `backward()`."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> Tensors:
        ctx.mark_dirty(*tensors[count:])
        return tensors[count:]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the one layout on which all branches and trips agree. PyTorch compares even a size 1's stride."""
    offset = tensor.storage_offset()
    is_plain = isinstance(offset, int) and offset == 0 and tensor.is_contiguous() and not tensor.is_conj()
    if is_plain and not any(isinstance(size, int) and size < 2 for size in tensor.shape):
        return tensor
    with off_the_record():
        strides = tensor.new_empty(tensor.shape).stride()
    is_plain = is_plain and all(map(statically_known_true, map(operator.eq, strides, tensor.stride())))
    return tensor if is_plain else tensor.clone(memory_format=torch.contiguous_format)


def _traced(region: Region, count: int) -> Region:
    def run(*values: Any) -> Any:
        # A loop's fake results are its body's. The trace would take an outer tensor among them for the loop's result.
        taken = set(map(id, values[count:]))

        def own(result: torch.Tensor) -> torch.Tensor:
            result = _plain(stand_in(result))
            result = result.clone() if count and id(result) in taken else result
            taken.add(id(result))
            return result

        with recording():
            return pytree.tree_map_only(torch.Tensor, own, region(*values[:count]))

    return run


@contextlib.contextmanager
def nesting() -> Iterator[None]:
    """Count the enclosed code as one region deeper."""
    if context.depth >= MAX_DEPTH:
        raise BridgeError(f"branches and loops nest more than {MAX_DEPTH} deep", fix=_NEST_LESS)
    with context.using(depth=context.depth + 1), deeper_recursion(_FRAMES_PER_REGION):
        try:
            yield
        except RecursionError as error:  # Python 3.12 has a second limit, for calls through C, that cannot be raised.
            cause = f"Python's limit on recursion is reached where branches and loops nest {context.depth} deep"
            raise BridgeError(cause, fix=_NEST_LESS) from error


def capture_region_op(op: RegionOp, operands: Sequence[Any], regions: Sequence[Region], carries: Tensors) -> Tensors:
    """Record a call of `op`. Each region takes the carries alone; what else it uses becomes a capture."""
    rehearsal = Rehearsal()
    with off_the_record():
        stand_ins = list(map(unknown_like, carries))
    rehearsal.note_made(stand_ins)
    subject = "a backward method or a hook" if op in (CUSTOM_GRADIENT, HOOK) else "a branch or a loop body"
    with nesting(), refusing_assignments(subject), rehearsal.running():
        for region in regions:
            rehearsal.note_used(result := region(*map(unknown_like, stand_ins)))
    return rehearsal.record(op, operands, regions, tuple(carries), result)


class _ShowingOps(_SeeingTorchRegions):
    def __init__(self, on_op: Callable[[Any, dict[str, Any]], None]) -> None:
        super().__init__(_FreeValues())
        self.on_op = on_op

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, OpOverload):
            self.on_op(func, bind(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def rehearse(function: Callable[[], Any], *, on_op: Callable[[Any, dict[str, Any]], None] | None = None) -> Any:
    """During capture, the fake results of a call that leaves no trace: the way to learn their shapes.

    `on_op(op, arguments)` is shown each op that it runs, with the arguments by name.
    """
    if torch.compiler.is_dynamo_compiling():
        return function()
    with contextlib.ExitStack() as stack:
        if context.rehearsal is None:
            stack.enter_context(context.using(rehearsal=_FreeValues()))
            stack.enter_context(off_the_record())
        stack.enter_context(_ShowingOps(on_op) if on_op else contextlib.nullcontext())
        return function()
