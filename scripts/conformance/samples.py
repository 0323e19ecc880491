"""PyTorch's OpInfo entries, and their samples as functions of tensors."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from bridge.adapters.torch import TorchDispatchMode, operator_database, pytree


@functools.cache
def entries() -> dict[str, Any]:
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in operator_database()}


def parse_kind(kind: str) -> tuple[torch.dtype, bool]:
    """The dtype of `float64` or `float64.grad`, and whether gradients are meant."""
    return getattr(torch, kind.removesuffix(".grad")), kind.endswith(".grad")


def supports(name: str, kind: str) -> bool:
    entry, (dtype, is_gradient) = entries()[name], parse_kind(kind)
    return dtype in (entry.supported_backward_dtypes if is_gradient else entry.supported_dtypes)("cpu")


class _DrawWatcher(TorchDispatchMode):
    """Some entries restore the generator's state when they finish, so each op is watched."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.drew |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


@dataclasses.dataclass
class Sample:
    entry: Any
    number: int
    call: tuple[Any, Any]

    def tensors(self) -> list[torch.Tensor]:
        """Fresh copies, with the same strides and offsets."""
        tensors = [x for x in pytree.tree_leaves(self.call) if isinstance(x, torch.Tensor)]
        return [copy.deepcopy(x.detach()).requires_grad_(x.requires_grad) for x in tensors]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        leaves, spec = pytree.tree_flatten(self.call)
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], spec)
        result = self.entry.op(*args, **kwargs)
        return pytree.tree_leaves(tuple(result) if isinstance(result, torch.Size) else result)

    def is_random(self) -> bool:
        with _DrawWatcher() as watcher:
            self.run(self.tensors())
        return watcher.drew

    def __str__(self) -> str:
        shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], self.call)
        return f"sample {self.number} {shown}".replace("'", "")


def samples_of(name: str, dtype: torch.dtype, most: int | None, *, requires_grad: bool = False) -> list[Sample]:
    """All of an entry's samples, or `most` of them, spread evenly from the first to the last."""
    entry = entries()[name]
    torch.manual_seed(0)
    given = entry.sample_inputs("cpu", dtype, requires_grad=requires_grad)
    found = [Sample(entry, k, ((s.input, *s.args), s.kwargs)) for k, s in enumerate(given)]
    if most is None or len(found) <= most:
        return found
    return [found[round(k * (len(found) - 1) / max(most - 1, 1))] for k in range(most)]


def gradients(inputs: Sequence[Sequence[torch.Tensor]], results: Any) -> list[list[torch.Tensor]]:
    """For the tensors of each sample that want one. The cotangents depend on nothing but the results' types."""
    leaves = [[x for x in tensors if x.requires_grad] for tensors in inputs]
    results = [y for y in pytree.tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
    cotangents = [torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0)) for y in results]
    found = iter(torch.autograd.grad(results, pytree.tree_leaves(leaves), cotangents, materialize_grads=True))
    return [[next(found) for _ in own] for own in leaves]
