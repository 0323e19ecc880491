"""Adding a node to the graph that PyTorch is tracing, without going through its dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode

from bridge.adapters.torch import count_dispatch_modes, is_tracing, is_transforming


def plain_tracer() -> Any:
    """The tracer of this thread, unless something else also watches or changes the calls."""
    is_watched = count_dispatch_modes() > 1 or torch._C._is_any_autocast_enabled() or is_transforming()
    mode = None if is_watched or not is_tracing() else get_proxy_mode()
    return mode.tracer if mode is not None and mode.pre_dispatch else None


def traced_node(tracer: Any, tensor: object) -> fx.Node | None:
    """The node of a plain fake tensor with fixed sizes, whose value the trace does not know."""
    if type(tensor) is not FakeTensor or tensor.constant is not None or tensor._has_symbolic_sizes_strides:
        return None
    slot = tracer.tensor_tracker.get(tensor)
    is_plain = tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return slot.proxy.node if is_plain and slot is not None and slot.constant is None else None


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def add_call(
    tracer: Any,
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mode: FakeTensorMode,
    on_meta: Callable[[], torch.Tensor],
) -> torch.Tensor:
    """Record the call, whose result on the meta device is `on_meta()`. That result has no autograd history."""
    with in_kernel_invocation_manager(mode), torch._C._AutoDispatchBelowAutograd():
        meta = on_meta()
    # The graph keeps its own, since the program may change the result's shape in place.
    result, kept = (FakeTensor(mode, meta, torch.device("cpu")) for _ in range(2))
    node = fx.proxy.TracerBase.create_node(tracer, "call_function", target, tuple(args), dict(kwargs), target._opname)
    node.meta["val"] = kept
    node.meta["nn_module_stack"] = {
        key: (path, f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else kind)
        for key, (path, kind) in tracer.module_stack.items()
    }
    tracer.tensor_tracker[result] = _ProxyTensor(fx.Proxy(node, tracer), None)
    return result
