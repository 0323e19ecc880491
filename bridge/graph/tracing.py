"""Tracing a small function of torch ops on the fake values of one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from bridge.adapters.torch import FakeTensorMode, enable_python_dispatcher, generating_code_lazily, is_tracing, pytree
from bridge.graph.constants import plain_key
from bridge.graph.nodes import SYMBOLIC, GraphBuilder, example, from_module
from bridge.graph.recorder import record


@dataclasses.dataclass(frozen=True)
class Traced:
    """A graph, and how its flat outputs nest."""

    graph: fx.Graph
    structure: Any

    def inline(self, builder: GraphBuilder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Append the graph for a call on nodes. Several results come as a list."""
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if _is_input(example(leaf))]
        result = pytree.tree_unflatten(builder.inline(self.graph, inputs), self.structure)
        return list(result) if isinstance(result, tuple) else result


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC))


def _shape_environment(leaves: Sequence[Any]) -> ShapeEnv | None:
    for leaf in leaves:
        for number in leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]:
            if isinstance(number, SYMBOLIC):
                return number.node.shape_env
    return None


def _strides(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    is_symbolic = _shape_environment(tensor.stride()) is not None
    return None if is_symbolic and _shape_environment([tensor]) is None else tensor.stride()


def fresh(leaf: Any) -> Any:
    """A distinct tensor for every argument, or tracing would take `x + x` for a function of one."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    strides = _strides(leaf)
    if strides is None:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
    return torch.empty_strided(leaf.shape, strides, dtype=leaf.dtype, device="cpu")


def signature_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable | None:
    """Equal for calls that trace alike; None where something is symbolic."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    if _shape_environment(leaves) is not None:
        return None
    facts = [(x.shape, _strides(x), x.dtype) if isinstance(x, torch.Tensor) else plain_key(x) for x in leaves]
    return (spec, torch.get_default_dtype(), *facts)


def fake_mode_for(leaves: Sequence[Any]) -> FakeTensorMode:
    """A new fake mode that knows the dynamic sizes of these values."""
    return FakeTensorMode(shape_env=_shape_environment(leaves) or ShapeEnv(), allow_non_fake_inputs=True)


def trace(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
    """The graph of `function`. Its inputs are the tensors and symbolic numbers among the fake arguments."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    structure = []

    def flat(*inputs: Any) -> list[Any]:
        remaining = iter(inputs)
        call = pytree.tree_unflatten([next(remaining) if _is_input(leaf) else leaf for leaf in leaves], spec)
        results, nesting = pytree.tree_flatten(function(*call[0], **call[1]))
        structure.append(nesting)
        return results

    def inputs() -> list[Any]:
        return [fresh(leaf) for leaf in leaves if _is_input(leaf)]

    mode = fake_mode_for(leaves)
    with mode, enable_python_dispatcher(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        if not is_tracing() and (graph := record(flat, inputs(), mode)) is not None:
            return Traced(graph, structure[-1])
        with generating_code_lazily():
            # With no table at all, PyTorch 2.14 would drop every detach.
            module = make_fx(flat, decomposition_table={})(*inputs())
    return Traced(from_module(module), structure[-1])


def call_traced(builder: GraphBuilder, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Append the nodes for `function(*args, **kwargs)`, where the arguments hold nodes."""
    args, kwargs = fx.map_arg((args, kwargs), lambda node: node)
    return trace(function, example(args), example(kwargs)).inline(builder, args, kwargs)
