"""The machinery behind `torch.func`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import eager_transforms, pyfunctorch

_functorch: Any = torch._C._functorch
_vmap = importlib.import_module("torch._functorch.vmap")  # The package's attribute of this name may be the function.
TRANSFORMS = {
    "grad": (eager_transforms, "grad_and_value_impl"),
    "vjp": (eager_transforms, "_vjp_with_argnums"),
    "jvp": (eager_transforms, "_jvp_with_argnums"),
    "vmap": (_vmap, "_flat_vmap"),
}
"""The four functions that all of `torch.func`'s transforms go through, each by its module and name."""
pick_arguments, replace_arguments = eager_transforms._slice_argnums, eager_transforms._replace_args
broadcast_to_tree = torch.utils._pytree._broadcast_to_and_flatten
is_legacy_batch = _functorch.is_legacy_batchedtensor
"""Whether it is one of the batches that `torch.autograd.grad` makes for `is_grads_batched`."""


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Run as if no transform of `torch.func`, and no legacy `vmap`, were around the enclosed code."""
    legacy = torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))
    with pyfunctorch.temporarily_clear_interpreter_stack(), legacy:
        yield


@contextlib.contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Have `vmap` raise for an op that it has no rule for. It would call that op once for each member."""
    outer = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(outer)


def over_legacy_batch(function: Callable[..., Sequence[Any]], tensors: Sequence[Any]) -> list[Any]:
    """`function(*tensors)` by `torch.vmap`, where some of them are legacy batches."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    dims = tuple(0 if is_legacy_batch(x) else None for x in tensors)
    batches = [torch._remove_batch_dim(x, level, 0, 0) if is_legacy_batch(x) else x for x in tensors]
    return [torch._add_batch_dim(x, 0, level) for x in torch.vmap(function, dims)(*batches)]


def is_batch(tensor: torch.Tensor) -> bool:
    """Whether it stands for one member of a `vmap`."""
    return torch.func.debug_unwrap(tensor).ndim > tensor.ndim


def keeps_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def version_of(tensor: torch.Tensor) -> int:
    """A count of the changes in place. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version
