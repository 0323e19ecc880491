"""What a model would ask of a backend, found without running it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from bridge.autodiff.expansion import as_it_runs, expand_marks
from bridge.autodiff.programs import JointGraph
from bridge.backends.executables import prepared
from bridge.backends.interface import backend_named
from bridge.backends.modules import as_module
from bridge.backends.placement import capturing_on_host
from bridge.backends.prims import ToPrims
from bridge.backends.reduction import reduce_for_table
from bridge.capture.captured import Captured
from bridge.capture.convention import Template
from bridge.capture.exporting import capture
from bridge.errors import BridgeError, SourceLine
from bridge.graph.passes.decompose import decompose
from bridge.ir.context import mlir_context
from bridge.lowering.table import rules
from bridge.ops.dialects import DEFAULT_GRADIENT
from bridge.padding.graphs import with_fixed_sizes


def captured_call(f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Captured:
    """The graph of a call, with a node for each op."""
    if not callable(f) or not isinstance(args, tuple | list):
        raise BridgeError("this takes a function or a module, and a tuple of arguments", fix="write (x,) for one")
    with capturing_on_host():
        return with_fixed_sizes(capture(f, args, kwargs or {}).expanded())


def graph_of(
    f: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, *, prims: bool = False
) -> fx.GraphModule:
    """The functional graph of a call, in the compiler's primitives or, wherever PyTorch can, in `torch.ops.prims`.

    It takes the call's tensors and then the weights, which are in its `meta["weights"]`, and returns a list.
    """
    with mlir_context():
        captured = captured_call(f, args, kwargs)
        graph = as_it_runs(captured.graph)
        module = as_module(ToPrims().apply(graph) if prims else decompose(graph, rules))
    module.meta["weights"] = dict(captured.weights)
    return module


def missing_primitives(
    target: str,
    f: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
) -> dict[Any, SourceLine | None]:
    """The ops that this call needs and the backend's table lacks, each with the line that first needs it.

    With `training`, also those for the gradients of the inputs and weights that require one.
    """
    backend = backend_named(target)
    if backend.primitives is None:
        raise BridgeError(f"the backend {target} has a compiler, not a table", fix="use check_conformance")
    with mlir_context():
        captured = captured_call(f, args, kwargs)
        graphs = [captured.graph]
        tensors: list[torch.Tensor] = [*Template.split((tuple(args), kwargs or {}))[0], *captured.weights.values()]
        if training and any(wanted := [tensor.requires_grad for tensor in tensors]):
            expanded = expand_marks(captured.graph, DEFAULT_GRADIENT, is_differentiated=True)
            split = JointGraph(expanded, wanted, captured.written)
            backward = split.backward(split.complete)
            graphs += [split.forward, *([backward.graph] if backward else [])]
        used: dict[Any, SourceLine | None] = {}
        for graph in graphs:
            graph = prepared(dataclasses.replace(captured, graph=as_it_runs(graph)), backend).graph
            used = reduce_for_table(graph, backend.primitives, backend)[1] | used
    return {op: used[op] for op in sorted(used, key=str) if op not in backend.primitives}
