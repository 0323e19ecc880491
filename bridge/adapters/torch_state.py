"""The private parts of torch that guards need: where modules keep their state, and what traces a program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import _disable_current_modes

MODULE_STATE = ("_parameters", "_buffers", "_modules")
"""The attributes of a module that hold its parameters, buffers and children."""
MODULE_ACCESSORS = {
    getattr(torch.nn.Module, name).__code__ for name in ("__getattr__", "__setattr__", "__delattr__")
}  # fmt: skip
"""The code that looks in those for the name that its caller spelled out."""
MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
GLOBAL_HOOKS: dict[str, dict[int, Any]] = {
    name: getattr(modules, f"_global_{name}_hooks") for name in ("forward_pre", "forward", "backward_pre", "backward")
}
TRACING_MODULES = tuple(
    f"torch.{name}"
    for name in (
        *("fx", "export", "_export", "_dynamo", "_subclasses", "_higher_order_ops", "_functorch", "_library", "_ops"),
        *("_guards", "_dispatch", "_logging", "overrides", "utils._pytree", "utils._python_dispatch", "utils._sympy"),
        *("utils._config_module", "utils.weak"),
    )
)
AUTOGRAD_MODULES = ("torch.utils.hooks",)
"""The parts of torch that act otherwise, to a visible effect, when no tensor requires a gradient."""
_NO_OVERRIDES = (torch.Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__)  # type: ignore[attr-defined]
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
"""A number that changes with each write to the dictionary."""


def enters_dynamo(code: CodeType) -> bool:
    """Whether this is the function through which Dynamo takes over, as it does for the branches of `torch.cond`."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def dynamo_compile() -> object:
    """What stands for the compile that Dynamo is running on this thread, if there is one."""
    return torch._guards.CompileContext.try_get()


def has_own_hooks(module: torch.nn.Module) -> bool:
    """Whether calling this very module runs hooks, other than the global ones."""
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


@contextlib.contextmanager
def global_hooks_as(hooks: dict[str, dict[int, Any]]) -> Iterator[dict[str, dict[int, Any]]]:
    """Use these global module hooks in the enclosed code, and yield the usual ones."""

    def install(hooks: dict[str, dict[int, Any]]) -> None:
        for name, table in GLOBAL_HOOKS.items():
            if table != hooks.get(name, {}):
                table.clear()
                table.update(hooks.get(name, {}))

    usual = {name: dict(table) for name, table in GLOBAL_HOOKS.items()}
    install(hooks)
    try:
        yield usual
    finally:
        install(usual)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a plain fake tensor can stand for this one: it is dense, and its class overrides no op."""
    kind: Any = type(tensor)
    override = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    is_plain = override in _NO_OVERRIDES and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def has_freed_history(tensor: torch.Tensor) -> bool:
    """Whether the tensor comes from an `autograd.Function` whose backward can no longer run."""
    try:
        getattr(autograd_base(tensor).grad_fn, "saved_tensors", None)
    except RuntimeError:
        return True
    return False


def is_unchanged(fake: torch.Tensor) -> bool:
    """Whether no op has changed the tensor in place."""
    return fake._version == 0


def read_only_values(reader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In the middle of a trace, `tolist` or `numpy` of a real tensor. An array cannot be written."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        values = reader(*args, **kwargs)
    if hasattr(values, "flags"):
        values.flags.writeable = False
    return values


def autograd_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows this one as a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def current_tracer() -> Any:
    """The tracer that this thread records into, or None while it is off the record."""
    return getattr(get_proxy_mode(), "tracer", None)


def add_source(tracer: Any, like: torch.Tensor, mode: Any, after: fx.Node) -> tuple[fx.Node, torch.Tensor]:
    """Add a node with no operands to the graph being traced, and return it with its new fake tensor on the CPU."""
    with in_kernel_invocation_manager(mode), torch._C._AutoDispatchBelowAutograd(), torch.inference_mode(False):
        meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        fake, kept = (FakeTensor(mode, meta, torch.device("cpu")) for _ in range(2))
    with tracer.graph.inserting_after(after):
        node = tracer.create_node("call_function", torch.ops.aten.empty.memory_format, ([],), {})
    node.meta["val"] = kept
    tracer.tensor_tracker[fake] = _ProxyTensor(fx.Proxy(node, tracer), None)
    return node, fake


def name_modules(tracer: Any, module: torch.nn.Module, path: str) -> None:
    """Tell the tracer where a module lies, so that it notes the calls of it and of its children."""
    for name, child in module.named_modules(prefix=path):
        tracer.submodule_paths.setdefault(child, name)
