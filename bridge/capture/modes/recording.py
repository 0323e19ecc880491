"""What happens to each torch call while a program is being captured."""

from __future__ import annotations

import contextlib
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
)
from bridge.adapters.torch_autograd import running_function
from bridge.capture.context import context
from bridge.capture.modes.node_cache import NodeCache
from bridge.capture.modes.overrides import Overrides
from bridge.errors import BridgeError, user_line


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """What the trace knows a tensor as."""
    return (context.fakes or {}).get(id(tensor), tensor)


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


class _RunTimeIndexing(TorchFunctionMode):
    """Lets a loop's counter index tensors."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ or func is torch.Tensor.__setitem__:
            args = (*_select_first(args[0], args[1]), *args[2:])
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


class _StandingIn(TorchFunctionMode):
    """Swaps in fakes for the tensors of closures and globals. PyTorch would read and change the real ones."""

    def __init__(self, fakes: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.fakes = fakes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            leaves, spec = pytree.tree_flatten((args, kwargs))
            if any(id(leaf) in self.fakes for leaf in leaves):
                swapped = [self.fakes.get(id(leaf), leaf) for leaf in leaves]
                result = func(*(call := pytree.tree_unflatten(swapped, spec))[0], **(call[1] or {}))
                # After `self.total += x`, the name must still mean the user's tensor.
                return args[0] if args and result is swapped[0] else result
        return func(*args, **(kwargs or {}))


class _Locating(TorchFunctionMode):
    """Gives each node the user's line. torch.export itself records only frames named `forward`, and slowly."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.register_hook:
            cause = "a compiled backward program cannot run a tensor's hook"
            raise BridgeError(cause, fix="register it outside the program, on an input, a weight or a result")
        meta, where = torch.fx.traceback.get_current_meta(), user_line()
        outer = meta.get("stack_trace", "")
        if where:
            function = running_function()  # The graph shows nothing else of an autograd function.
            name = f"{function[0]}.apply" if function else "forward"
            meta["stack_trace"] = f'  File "{where.file}", line {where.line}, in {name}\n    \n'
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            require_fake_kernel(func)
            raise
        finally:
            meta["stack_trace"] = outer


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

    `fakes` stand in for real tensors, by their ids.
    """
    fakes = context.fakes if fakes is None else fakes
    with (
        context.using(is_recording=True, fakes=fakes),
        torch.fx.traceback.preserve_node_meta(),
        NodeCache(),
        _RunTimeIndexing(),
        _ScanningConstants(),
        Overrides(),
        _StandingIn(fakes) if fakes else contextlib.nullcontext(),
        _Locating(),
    ):
        yield
