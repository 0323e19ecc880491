"""Ops that change several tensors, or have no functional twin, written as in-place ops that have one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from bridge.adapters.torch import OpOverload, pytree, schema
from bridge.graph.nodes import example
from bridge.graph.passes.manager import PatternRewriter
from bridge.graph.quantization import observe_and_fake_quantize
from bridge.graph.tracing import call_traced
from bridge.ops.definition import bind

aten, prims = torch.ops.aten, torch.ops.prims


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: float) -> Any:
    results = aten.native_batch_norm(x, weight, bias, mean, variance, True, *rest)
    return *results, x.new_empty(0, dtype=torch.uint8)


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Tensor:
    first, *others = torch.meshgrid([torch.arange(size) for size in x.shape], indexing="ij")
    first = first % (x.shape[1] + 1) if wrap else first
    return x.masked_fill_(torch.stack([first == other for other in others]).all(0), value)


_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    prims.copy_to.default: lambda old, new: old.copy_(new),
    aten.fill_diagonal_.default: _fill_diagonal,
    aten.polygamma_.default: lambda x, order: x.copy_(x.polygamma(order)),
}
_OVERRIDES: dict[Any, Callable[..., Any]] = {
    aten._batch_norm_with_update.default: _batch_norm,
    aten.fused_moving_avg_obs_fake_quant.default: observe_and_fake_quantize,
    **_IN_PLACE,
}
_FOR_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, alpha=1: torch.add(a, b, alpha=alpha),
    "sub": lambda a, b, alpha=1: torch.sub(a, b, alpha=alpha),
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "clone": lambda x, layout: x.clone(),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order, dtype: aten.linalg__powsum(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(op: OpOverload) -> Callable[..., Any]:
    """`torch._foreach_add` and its kin, of which optimizers and gradient clipping are made."""
    name = schema(op).name.removeprefix("aten::_foreach_").removesuffix("_")
    function = _FOR_ONE_TENSOR.get(name) or getattr(torch, name)

    def run(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        arguments = bind(op, args, kwargs)
        if isinstance(arguments.get("scalars"), Tensor):
            arguments["scalars"] = arguments["scalars"].unbind()
        count = len(next(value for value in arguments.values() if isinstance(value, list | tuple)))
        results = []
        for row in zip(*(v if isinstance(v, list | tuple) else [v] * count for v in arguments.values()), strict=True):
            results.append(function(*row))
            if schema(op).is_mutable:
                row[0].copy_(results[-1])
        return results if schema(op).returns else None

    return run


def is_expanded(op: Any) -> bool:
    is_for_each = isinstance(op, OpOverload) and schema(op).name.startswith("aten::_foreach_")
    return op in _OVERRIDES or (is_for_each and not any(argument.is_out for argument in schema(op).arguments))


class ExpandInplace(PatternRewriter):
    """The pass. It runs before functionalization, which knows only ops that change one tensor."""

    name = "expand-inplace"

    def matches(self, node: fx.Node) -> bool:
        return is_expanded(node.target)

    def replace(self, node: fx.Node) -> Any:
        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
        results = call_traced(self, _OVERRIDES.get(op) or _for_each(op), *args, **kwargs)
        if op in _IN_PLACE:
            return args[0]
        # Later views are known by the memory that they share with the captured results.
        for result, fake in zip(
            pytree.tree_leaves(results or ()),
            pytree.tree_leaves([] if example(node) is None else example(node)),
            strict=True,
        ):
            result.meta["val"] = fake
        return results
