"""A tensor with no memory of its own, through PyTorch's private way to make one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import pytree


class Deferred(torch.Tensor):
    """Stands for `held`, an array elsewhere. Any PyTorch op on it works on `fetch(held)` instead."""

    held: Any
    fetch: Callable[[Any], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(held: Any, dtype: torch.dtype, device: torch.device, fetch: Callable[[Any], torch.Tensor]) -> Deferred:
        tensor = torch.Tensor._make_wrapper_subclass(Deferred, held.shape, dtype=dtype, device=device)
        tensor.held, tensor.fetch = held, fetch
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # Autograd's hooks detach what they save.
            return Deferred.of(args[0].held, args[0].dtype, args[0].device, args[0].fetch)
        args, kwargs = pytree.tree_map_only(Deferred, lambda x: x.fetch(x.held), (args, kwargs or {}))
        return func(*args, **kwargs)
