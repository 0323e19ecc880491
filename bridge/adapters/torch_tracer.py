"""Adding a node to the graph that PyTorch is tracing, without going through its dispatcher."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload, _get_dispatch_mode_pre_dispatch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from bridge.adapters.torch import TorchDispatchMode, count_dispatch_modes, is_tracing, is_transforming

_CPU, _PROXY = torch.device("cpu"), torch._C._TorchDispatchModeKey.PROXY
_BYPASSED = functools.reduce(
    DispatchKeySet.add,
    (DispatchKey.PreDispatch, DispatchKey.PythonTLSSnapshot, DispatchKey.PythonDispatcher, DispatchKey.AutocastCPU),
    DispatchKeySet(DispatchKey.Python),
)
without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = functools.partial(
    torch._C._ForceDispatchKeyGuard, DispatchKeySet(DispatchKey.BackendSelect), _BYPASSED
)
"""A context in which ops on meta tensors go straight to their kernels."""


class InPlaceOfTracer(TorchDispatchMode):
    """A mode that gets the calls where `make_fx`'s own would, and that counts as tracing."""

    supports_higher_order_operators, pre_dispatch = True, False

    def __init__(self) -> None:
        super().__init__()
        self._mode_key = _PROXY

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_plain_dispatch() -> bool:
    """Whether no autocast, transform, `autograd.Function` or inference mode changes what a call does."""
    return torch._C._is_fwd_grad_enabled() and not (torch._C._is_any_autocast_enabled() or is_transforming())


def first_function_mode() -> Any:
    """The `TorchFunctionMode` that would get a call first, if any."""
    is_on = torch._C._is_torch_function_mode_enabled()
    return torch._C._get_function_stack_at(torch._C._len_torch_function_stack() - 1) if is_on else None


def plain_tracer() -> Any:
    """The tracer of this thread, unless something else also watches or changes the calls."""
    is_watched = count_dispatch_modes() > 1 or torch._C._is_any_autocast_enabled() or is_transforming()
    mode = None if is_watched or not is_tracing() else get_proxy_mode()
    return mode.tracer if mode is not None and mode.pre_dispatch else None


def is_only_tracer(tracer: Any) -> bool:
    """Whether this result of `plain_tracer` still gets the calls, and no other dispatch mode does."""
    mode = _get_dispatch_mode_pre_dispatch(_PROXY)
    return mode is not None and mode.tracer is tracer and count_dispatch_modes() <= 1


def is_plain_fake(tensor: Any) -> bool:
    """Whether it is a dense fake CPU tensor with fixed sizes."""
    if type(tensor) is not FakeTensor or tensor._has_symbolic_sizes_strides or tensor.fake_device != _CPU:
        return False
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    return type(tensor.untyped_storage().nbytes()) is int  # It may be a slice of a tensor with dynamic sizes.


def traced_node(tracer: Any, tensor: Any, *, may_be_known: bool = False) -> fx.Node | None:
    """The node of a plain fake tensor. Unless it `may_be_known`, only if the trace does not know its value."""
    slot = tracer.tensor_tracker.get(tensor) if is_plain_fake(tensor) else None
    is_usable = slot is not None and (may_be_known or (slot.constant is None and tensor.constant is None))
    return slot.proxy.node if is_usable else None  # type: ignore[union-attr]


def track(tracer: Any, tensor: torch.Tensor, node: fx.Node) -> fx.Proxy:
    """Tell the tracer that `node` computes `tensor`. Assigning to the result's `node` tells it of another."""
    proxy = fx.Proxy(node, tracer)
    tracer.tensor_tracker[tensor] = _ProxyTensor(proxy, None)
    return proxy


class _AskingTracker(WeakIdKeyDictionary):
    before_lookup: Callable[[Any], None] = staticmethod(lambda key: None)
    keeps_first = False

    def __setitem__(self, key: Any, slot: Any) -> None:
        node = slot.proxy.node if self.keeps_first and super().__contains__(key) else None
        op = node and (node.args[0] if node.target is operator.getitem else node).target
        if not isinstance(op, OpOverload) or op._schema.is_mutable:
            super().__setitem__(key, slot)

    def get(self, key: Any, default: Any = None) -> Any:
        self.before_lookup(key)
        return super().get(key, default)

    def __getitem__(self, key: Any) -> Any:
        self.before_lookup(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.before_lookup(key)
        return super().__contains__(key)


def call_before_lookups(tracer: Any, hook: Callable[[Any], None]) -> None:
    """Have `hook(tensor)` run whenever anything asks the tracer for a tensor's node. It may `track` the tensor."""
    tracer.tensor_tracker.__class__ = _AskingTracker
    tracer.tensor_tracker.before_lookup = hook


def keep_first_nodes(tracer: Any) -> None:
    """Have a tensor keep its node when an op such as `contiguous` returns it as it is. A derivative in it needs one."""
    tracer.tensor_tracker.__class__ = _AskingTracker
    tracer.tensor_tracker.keeps_first = True


@functools.lru_cache(4096)
def _node_name(target: Any) -> str:
    return fx.Graph()._target_to_str(target)


def create_node(graph: fx.Graph, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
    """`graph.create_node` for a graph with no module, without its search of the arguments for symbolic numbers."""
    name = graph._graph_namespace.create_name(target if isinstance(target, str) else _node_name(target), None)
    node = fx.Node(graph, name, kind, target, args, kwargs)
    graph._graph_namespace.associate_name_with_obj(name, node)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def last_node(graph: fx.Graph) -> fx.Node:
    return graph._root._prev


def module_stack(tracer: Any) -> dict[str, tuple[str, str]]:
    """The calls of modules that are running, as a node's `meta["nn_module_stack"]`."""
    return {
        key: (path, f"{kind.__module__}.{kind.__qualname__}" if isinstance(kind, type) else kind)
        for key, (path, kind) in tracer.module_stack.items()
    }


def meta_view(fake: torch.Tensor, owner: torch.Tensor | None = None) -> torch.Tensor:
    """A meta tensor with a fake's layout, and its storage or that of `owner`. Call it without modes."""
    empty = torch.empty(0, dtype=fake.dtype, device="meta")
    storage = (fake if owner is None else owner).untyped_storage()
    return empty.set_(storage, fake.storage_offset(), fake.shape, fake.stride())


class FakeMaker:
    """Wraps meta tensors as fake CPU tensors of one mode, several times faster than their constructor."""

    def __init__(self, mode: FakeTensorMode) -> None:
        with without_function_modes(), without_dispatch_modes():
            self._state = dict(vars(FakeTensor(mode, torch.empty(0, device="meta"), _CPU)))

    def __call__(self, meta: torch.Tensor) -> Any:
        fake = torch.Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=_CPU)
        torch._C._set_throw_on_mutable_data_ptr(fake)
        fake.__dict__ = self._state.copy()
        return fake


def add_call(tracer: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], value: Any) -> fx.Node:
    """Append a call to the tracer's graph, with the fake `value`."""
    node = fx.proxy.TracerBase.create_node(tracer, "call_function", target, tuple(args), dict(kwargs), target._opname)
    node.meta["val"], node.meta["nn_module_stack"] = value, module_stack(tracer)
    return node


def fake_kernel(op: Any) -> Callable[..., Any]:
    """What `torch.library.register_fake` was given for a custom op, or else the op. Both take meta tensors."""
    kernel = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    return op if kernel is None else kernel
