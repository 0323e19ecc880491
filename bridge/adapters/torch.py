"""torch's private modules and attributes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch._decomp
import torch._guards
import torch._library.simple_registry
import torch._library.utils
import torch.fx.node
import torch.utils._pytree as pytree
from torch._C import _are_functorch_transforms_active
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.adapters.torch_modes import VMAP_MARKS, UnrecordedVmap

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "pytree",
]

Schema = torch._C.FunctionSchema
from_dlpack = torch._C._from_dlpack
empty_on_cpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""From a shape, strides and a dtype, as Inductor allocates."""
generating_code_lazily = functools.partial(_use_lazy_graph_module, True)
"""A context in which FX writes a graph's Python only if it runs. Each pass of export would, for every region."""
current_fake_mode: Callable[[], Any] = torch._guards.detect_fake_mode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
assert_true = torch._check
python_assert = torch._assert
all_true = torch._is_all_true
is_surely_contiguous = torch._prims_common.is_contiguous_or_false
"""`is_contiguous`, but False where dynamic sizes leave it open."""

MODULE_CALL = torch.nn.Module, "_call_impl"
"""The method that runs a module's hooks and its `forward`, once a tracer has noted the call."""

_TORCH_NAMESPACES = frozenset({"aten", "prim", "prims", "profiler", "export"})


def schema(op: OpOverload) -> Schema:
    return op._schema


def is_custom(target: object) -> bool:
    """Whether `target` is an op that does not belong to PyTorch itself."""
    return isinstance(target, OpOverload) and target.namespace not in _TORCH_NAMESPACES


def as_overload(op: object) -> OpOverload | None:
    """The overload meant by an overload, a packet of one overload or a `torch.library.custom_op`."""
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        return getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def custom_ops() -> Iterator[OpOverload]:
    """Every registered op outside PyTorch's own namespaces."""
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.partition("::")[0] not in _TORCH_NAMESPACES:
            with contextlib.suppress(AttributeError, RuntimeError):  # A kernel may precede its schema.
                yield find_op(qualified)


def find_op(qualified: str) -> OpOverload:
    """The op named `namespace::name` or `namespace::name.overload`."""
    return torch._library.utils.lookup_op(qualified)


def _has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_composite(op: OpOverload) -> bool:
    """Whether the op's kernel is itself written in other ops, which tracing sees."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or _has_kernel(op, key.name)


def has_autograd_kernel(op: OpOverload) -> bool:
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    if definition is not None:
        return definition._backward_fn is not None
    return is_composite(op) or _has_kernel(op, "Autograd") or _has_kernel(op, "AutogradCPU")


def autograd_forwards() -> dict[Any, str]:
    """The code of each `torch.autograd.Function`'s forward method, with the name of its class."""
    kinds = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    methods = {inspect.unwrap(kind.forward): kind.__name__ for kind in reversed(kinds)}
    return {method.__code__: name for method, name in methods.items() if inspect.isfunction(method)}


def has_fake_kernel(op: OpOverload) -> bool:
    definition = torch._library.custom_ops._maybe_get_opdef(op)
    if definition is not None:
        registered = definition._abstract_fn is not None
    else:
        entry = torch._library.simple_registry.singleton.find(op.name())
        registered = entry.fake_impl.kernel is not None or _has_kernel(op, "Meta") or is_composite(op)
    return registered or torch._library.utils.can_generate_trivial_fake_impl(op)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions; those toward Core ATen win over those toward prims."""
    return {**torch._decomp.decomposition_table, **torch._decomp._core_aten_decompositions_post_autograd()}


@contextlib.contextmanager
def keeping_custom_ops(region_ops: Iterable[Any]) -> Iterator[None]:
    """Stop FX from deleting a custom op whose results are unused: it may log, draw or consume something.

    The `region_ops` stay too, since they may change a tensor in place, and so do the marks around a `vmap`.
    """
    kept = torch.fx.node._side_effectful_functions
    added = {*custom_ops(), *region_ops, *VMAP_MARKS} - kept
    kept.update(added)
    try:
        yield
    finally:
        kept.difference_update(added)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors, real or fake, that are views of the same memory."""
    return torch.func.debug_unwrap(tensor).untyped_storage()._cdata


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values simply lie at its `data_ptr()`, row by row."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return torch._C._dispatch_keys(tensor).raw_repr() in _plain_keys() and tensor.is_contiguous()


@functools.cache
def _plain_keys() -> tuple[int, ...]:
    with torch.inference_mode(False):
        usual = empty_on_cpu((), (), torch.float32)
    with torch.inference_mode():
        return tuple(torch._C._dispatch_keys(x).raw_repr() for x in (usual, empty_on_cpu((), (), torch.float32)))


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that as many tensors differ from these only in their values, and that autocast is as it is now."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether tensors may carry tangents or batch dimensions that their data does not show."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_tracing() -> bool:
    """Whether PyTorch is tracing on this thread, as `torch.export` does, and not merely on another."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return True
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch) and bool(get_proxy_mode())


@contextlib.contextmanager
def off_the_record() -> Iterator[None]:
    """Run on fake tensors in the middle of a trace, leaving no mark on it."""
    mode = torch._guards.detect_fake_mode()
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        stack.enter_context(UnrecordedVmap())
        if mode is not None and mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def unknown_like(tensor: torch.Tensor) -> torch.Tensor:
    """A fake tensor of the same kind whose value tracing cannot assume."""
    fresh = tensor.clone()
    if isinstance(fresh, FakeTensor):
        fresh.constant = None
    return fresh


def traced_symbols() -> dict[Any, Any]:
    """The symbolic numbers that the graph being traced can already compute, by their sympy expressions."""
    mode = get_proxy_mode()
    tracker = getattr(mode.tracer, "sympy_expr_tracker", {}) if mode is not None else {}
    return {expression: entry.value for expression, entry in tracker.items()}


def is_traced_or_real(tensor: torch.Tensor) -> bool:
    """False for a fake tensor that the graph being traced knows nothing of."""
    mode = get_proxy_mode()
    return not isinstance(tensor, FakeTensor) or (mode is not None and tensor in mode.tracer.tensor_tracker)


def recomputed_attributes(module: torch.nn.Module) -> list[str]:
    """What the hooks of `weight_norm`, `spectral_norm` and pruning assign anew before each call."""
    hooks = (hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.utils."))
    return [getattr(hook, "name", None) or hook._tensor_name for hook in hooks]  # type: ignore[attr-defined]


def share_module_state(source: torch.nn.Module, twin: torch.nn.Module) -> None:
    """Give `twin` the very parameters, buffers and children of `source`, under the same keys."""
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        twin.__dict__[name] = source.__dict__[name]


def linked_function(name: str) -> int | None:
    """The address of a function in the libraries that torch itself runs on, such as its OpenMP runtime or LAPACK."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


def operator_database() -> list[Any]:
    """The OpInfo entries of PyTorch's own test suite. Importing them is slow, and needs expecttest."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def below_autograd() -> contextlib.AbstractContextManager[None]:
    """PyTorch's gradients of regions refuse mutation, and are not used here."""
    return torch._C._AutoDispatchBelowAutograd()


def forget_constant(tensor: torch.Tensor) -> None:
    """Stop the trace from folding a tensor made by `torch.tensor`, since a region may change it unseen."""
    if isinstance(tensor, FakeTensor):
        if tensor.constant is not None:
            tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
        mode = get_proxy_mode()
        if mode is not None and tensor in mode.tracer.tensor_tracker:
            mode.tracer.tensor_tracker[tensor].constant = None


def exported_guards(exported: torch.export.ExportedProgram) -> list[str]:
    """What the export assumed of its inputs, as Python text. Unlike the shape environment, it survives saving."""
    return list(exported._guards_code)


def python_text(expression: Any) -> str:
    """One of PyTorch's sympy expressions, written in Python."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling a function that the interpreter itself calls."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def move_storage(tensor: torch.Tensor) -> None:
    """Move a tensor's memory, and with it every view's, into a fresh allocation."""
    storage: Any = tensor.untyped_storage()
    storage._swap_data_ptr_(storage.clone())


def dynamic_size(shapes: Any, example: int) -> Any:
    """A new symbolic size in the shape environment `shapes`."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"size{len(shapes.var_to_range)}")
    return shapes.create_symintnode(shapes.create_symbol(example, source, DimDynamic.DYNAMIC), hint=example)


def operator_names() -> list[str]:
    """Every registered op, as `find_op` takes it."""
    return torch._C._dispatch_get_all_op_names()


def reference_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's decomposition of `op` toward prims."""
    return torch._decomp.decomposition_table.get(op)
