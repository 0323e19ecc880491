"""What happens to each torch call while a program is being captured."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch.overrides import TorchFunctionMode

from bridge.adapters.torch import (
    FakeTensor,
    HigherOrderOperator,
    as_overload,
    has_fake_kernel,
    is_custom,
    pytree,
    storage_key,
)
from bridge.adapters.torch_autograd import running_function
from bridge.adapters.torch_errors import Failure, classify
from bridge.adapters.torch_state import current_tracer, is_unchanged, read_only_values
from bridge.adapters.torch_tracer import first_function_mode, keep_first_nodes, plain_tracer
from bridge.capture.context import Asks, Interrupt, context
from bridge.capture.modes.counters import CounterArithmetic
from bridge.capture.modes.deferral import Deferral
from bridge.capture.modes.grad_mode import GradModeTracker
from bridge.capture.modes.node_cache import NodeCache
from bridge.capture.modes.number_arguments import call_with_numbers
from bridge.capture.modes.overrides import Overrides
from bridge.errors import BridgeError, user_line
from bridge.graph.nodes import stack_trace
from bridge.graph.passes.functionalize import written_storages


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """What the trace knows a tensor as."""
    return tensor if context.fakes is None else context.fakes.get(id(tensor), tensor)


def _is_run_time_integer(index: object) -> bool:
    return (
        isinstance(index, torch.Tensor)
        and index.ndim == 0
        and index.dtype in (torch.int64, torch.int32, torch.int16, torch.int8)
    )


def _dimensions_taken(index: object) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    return index.ndim if isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8) else 1


def _item(tensor: torch.Tensor) -> Any:
    """Inside a region, the fake kernel of `item` fails on a view that was picked at run time."""
    if torch.compiler.is_dynamo_compiling() or tensor.ndim:
        return tensor.item()
    return torch.ops.aten._local_scalar_dense.default(tensor)


def _select_first(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Apply the 0-d integer tensors in an index, which `Tensor.__getitem__` would read while capturing."""
    items = index if isinstance(index, tuple) else (index,)
    if not any(_is_run_time_integer(item) for item in items):
        return tensor, index
    skipped = tensor.ndim - sum(_dimensions_taken(item) for item in items)
    dim, rest = 0, []
    for item in items:
        if _is_run_time_integer(item):
            tensor = tensor.select(dim, _item(item))
        else:
            dim += skipped if item is Ellipsis else _dimensions_taken(item)
            rest.append(item)
    return tensor, tuple(rest)


def _is_run_time_flag(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype is torch.bool


def _unconditional(tensor: torch.Tensor, index: Any, value: Any) -> tuple[torch.Tensor, Any, Any]:
    """An assignment without the 0-d masks in its index, which `Tensor.__setitem__` would read while capturing."""
    items = index if isinstance(index, tuple) else (index,)
    if not (flags := list(filter(_is_run_time_flag, items))):
        return tensor, index, value
    index = tuple(True if _is_run_time_flag(item) else item for item in items)
    value = value.to(tensor.dtype) if isinstance(value, torch.Tensor) else tensor.new_full((), value)
    return tensor, index, torch.where(torch.stack(flags).all(), value, tensor[index])


class _RunTimeIndexing(TorchFunctionMode):
    """Lets a loop's counter, or a mask with no dimensions, index tensors."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ or func is torch.Tensor.__setitem__:
            args = (*_select_first(args[0], args[1]), *args[2:])
            args = _unconditional(*args) if func is torch.Tensor.__setitem__ else args
        return _item(*args) if func is torch.Tensor.item else func(*args, **(kwargs or {}))


class _ScanningConstants(TorchFunctionMode):
    """PyTorch's tracer for `scan` fails on a real tensor in the closure, but takes a traced view of it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # Any region that Dynamo has traced may hold a scan.
        is_region = not torch.compiler.is_dynamo_compiling() and isinstance(func, HigherOrderOperator)
        if is_region and any(isinstance(argument, torch.fx.GraphModule) for argument in args):
            args = pytree.tree_map_only(torch.Tensor, lambda x: x if isinstance(x, FakeTensor) else x.view_as(x), args)
        return func(*args, **(kwargs or {}))


def _swapped(value: Any, fakes: Mapping[int, torch.Tensor]) -> Any:
    """An op's argument with fakes for its real tensors. It is the argument itself if it has none."""
    if isinstance(value, torch.Tensor):
        return value if isinstance(value, FakeTensor) else fakes.get(id(value), value)
    if isinstance(value, slice):
        return slice(*_swapped((value.start, value.stop, value.step), fakes))
    if isinstance(value, tuple | list):
        parts = [_swapped(part, fakes) for part in value]
        return value if all(map(operator.is_, parts, value)) else parts if isinstance(value, list) else tuple(parts)
    return {key: _swapped(part, fakes) for key, part in value.items()} if type(value) is dict else value


def _reads_values(func: Callable[..., Any], tensor: Any) -> bool:
    """Whether this takes a real tensor's values into Python, in a way that no op could follow."""
    is_indices = func is torch.Tensor.tolist and not (tensor.is_floating_point() or tensor.is_complex())
    return (is_indices or func is not torch.Tensor.tolist) and not isinstance(tensor, FakeTensor)


def _require_unchanged(fake: torch.Tensor) -> None:
    """Some ops, such as a batch norm, write without telling autograd, so the graphs are searched too."""
    written = written_storages(node for graph in context.graphs for node in graph.nodes)
    if not is_unchanged(fake) or storage_key(fake) in written:
        raise BridgeError(
            "Python reads the values of a tensor that the program has changed, which are known only at run time",
            fix="read them before the change, or compute with the tensor itself",
        )


_READERS = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.tolist}
_GRAD: Any = torch.Tensor.grad
_GRAD_ACCESSORS = {_GRAD.__get__, _GRAD.__set__}


class _StandingIn(TorchFunctionMode):
    """Swaps in fakes for the tensors of modules, closures and globals. PyTorch would read and change the real ones."""

    def __init__(self, fakes: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.fakes = fakes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in _GRAD_ACCESSORS:
            if isinstance(args[0], FakeTensor) and args[0].requires_grad and args[0].is_leaf:
                raise BridgeError("the program uses an argument's .grad", fix="pass the gradient as an argument too")
            return func(*args)
        swapped = _swapped(args, self.fakes)
        if func in _READERS and _reads_values(func, args[0]):
            _require_unchanged(swapped[0])
            context.monitor.valued[id(args[0])] = args[0]
            return read_only_values(func, *args, **kwargs)
        result = func(*swapped, **_swapped(kwargs, self.fakes))
        # After `self.total += x`, the name must still mean the user's tensor.
        return args[0] if args and result is swapped[0] else result


_CONVERSIONS = {getattr(torch.Tensor, f"__{name}__") for name in ("bool", "int", "index", "float")}


class _Locating(TorchFunctionMode):
    """Gives each node the user's line. torch.export itself records only frames named `forward`, and slowly.

    As the outermost mode, it also turns the monitor off for the time of the op, and offers the op to `deferral`.
    """

    def __init__(self, deferral: Deferral | None) -> None:
        super().__init__()
        self.deferral = deferral

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        monitor = context.monitor
        if kwargs and any(map(callable, kwargs.values())):  # Such as a `distance_function`, which must be watched.
            monitor = None
        was_watching = monitor is not None and monitor.pause()
        try:
            result = self.deferral.call(func, args, kwargs) if self.deferral else None
            return self._run(func, args, kwargs) if result is None else result
        finally:
            if was_watching:
                monitor.resume()

    def _run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        meta, where = torch.fx.traceback.get_current_meta(), context.line or user_line()
        outer = meta.get("stack_trace", "")
        if where:
            function = running_function()  # The graph shows nothing else of an autograd function.
            meta["stack_trace"] = stack_trace(where, f"{function[0]}.apply" if function else "forward")
        try:
            if context.notes.has_numbers:
                return call_with_numbers(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))
        except Exception as error:
            require_fake_kernel(func)
            if func in _CONVERSIONS and classify(error) == (Failure.VALUE_NEEDED, ()):
                raise Interrupt(error) from None
            raise
        finally:
            meta["stack_trace"] = outer


def call_op(op: Callable[..., Any], *args: Any) -> Any:
    """Return `op(*args)`. For one of a dialect's `run_ops`, capture then does without PyTorch's dispatcher."""
    mode = None if torch.compiler.is_dynamo_compiling() else first_function_mode()
    result = mode.deferral.call(op, args, None) if type(mode) is _Locating and mode.deferral else None
    return op(*args) if result is None else result


def require_fake_kernel(target: object) -> None:
    op = as_overload(target)
    if op is not None and is_custom(op) and not has_fake_kernel(op):
        raise BridgeError(
            f"the custom op {op.name()} has no fake kernel, so the shapes of its results are unknown",
            fix=f'give it one with @torch.library.register_fake("{op.name()}")',
        ) from None


@contextlib.contextmanager
def recording(fakes: Mapping[int, torch.Tensor] | None = None) -> Iterator[None]:
    """Run the user's code for capture. PyTorch leaves this while it traces a region, so regions enter it again.

    `fakes` stand in for real tensors, by their ids. Every call goes through PyTorch if the program asks about a
    tensor's history, since the results of the shortcuts have none.
    """
    fakes = context.fakes if fakes is None else fakes
    takes_shortcuts = not (context.monitor and context.monitor.reads.asks_autograd is Asks.HISTORY)
    blocks, grad_mode = context.blocks, GradModeTracker()
    tracer = current_tracer()
    graphs = (*context.graphs, tracer.graph) if tracer else context.graphs
    if tracer and context.notes.marks_transforms:
        keep_first_nodes(tracer)
    can_defer = takes_shortcuts and plain_tracer() is not None
    deferral = (
        Deferral({} if fakes is None else fakes, [] if blocks is None else blocks, grad_mode) if can_defer else None
    )
    with (
        context.using(is_recording=True, fakes=fakes, graphs=graphs),
        torch.fx.traceback.preserve_node_meta(),
        NodeCache() if takes_shortcuts else contextlib.nullcontext(),
        _RunTimeIndexing(),
        _ScanningConstants(),
        Overrides(grad_mode),
        _StandingIn({} if fakes is None else fakes),
        CounterArithmetic(),
        _Locating(deferral),
    ):
        yield
    if deferral:
        deferral.finish(may_pack=blocks is not None)
