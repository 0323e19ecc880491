"""Turning an `ExportedProgram` into a functional graph in this compiler's own form."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from bridge.adapters.torch import FakeTensor, pytree, storage_key
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention, Template, named_leaves
from bridge.capture.dynamic_shapes.specs import size_rules
from bridge.errors import BridgeError
from bridge.graph.deferred.expansion import expand_module
from bridge.graph.deferred.packing import pack
from bridge.graph.deferred.records import DEFERRED, Block
from bridge.graph.layouts import required_layouts
from bridge.graph.nodes import Child, GraphBuilder, all_nodes, from_module, placeholders
from bridge.graph.passes.counted_loops import CountedLoops
from bridge.graph.passes.expand_inplace import ExpandInplace
from bridge.graph.passes.functionalize import functionalize, has_mutation
from bridge.graph.passes.inline_modes import InlineModes
from bridge.graph.passes.manager import GraphPass, is_observed, observed, run_graph_passes
from bridge.graph.passes.unused_captures import drop_unused_captures
from bridge.graph.views import returned_views
from bridge.ops.dialects import graph_rewrites, hooks_take_packed_runs
from bridge.support.timing import stage


def is_dense_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def require_dense_cpu(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise BridgeError(f"{name} is a {type(tensor).__name__}, not a tensor", fix="wrap it in torch.as_tensor")
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise BridgeError(f"{name} is not a dense tensor on the CPU", fix="convert it with .cpu() or .to_dense()")


def adopt_exported(exported: torch.export.ExportedProgram) -> Captured:
    """A program that the user exported themselves."""
    inputs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    stand_ins = [arg.value if isinstance(arg, ConstantArgument) else torch.empty(0) for arg in inputs]
    args, kwargs = pytree.tree_unflatten(stand_ins, exported.call_spec.in_spec)
    names = exported.module_call_graph[0].signature.forward_arg_names or []
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    signature = inspect.Signature(parameters) if len(names) == len(args) + len(kwargs) else None
    returned = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    holes = [arg.value if isinstance(arg, ConstantArgument) else torch.empty(0) for arg in returned]
    results = Template.split(pytree.tree_unflatten(holes, exported.call_spec.out_spec))[1]
    convention = Convention.of_call(signature, named_leaves(signature, args, kwargs), results)
    captured = adopt(exported, from_module(exported.graph_module), convention, {})
    return dataclasses.replace(captured, sizes=size_rules(exported, captured.graph, convention.tensors))


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _reads_memory(graph: fx.Graph) -> bool:
    return any(re.search("as_strided|resize", str(node.target)) for node in all_nodes(graph))


def _read_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The placeholders that are used, other than as the literal of a `torch.tensor`."""
    literal = torch.ops.aten.lift_fresh_copy.default
    return {node for node in placeholders(graph) if any(user.target is not literal for user in node.users)}


def adopt(
    exported: torch.export.ExportedProgram,
    original: fx.Graph,
    convention: Convention,
    known: Mapping[str, Any],
    autocast: torch.dtype | None = None,
    read: Collection[fx.Node] | None = None,
) -> Captured:
    """Put the call's tensors first, make literals constants, and drop the weights that are not `read`."""
    read = _read_inputs(original) if read is None else read
    # torch.export passes some weights on as they are, and others as their `.data`.
    names: dict[object, str] = {_memory(t): name for name, t in known.items() if is_dense_cpu(t)}
    names |= {id(tensor): name for name, tensor in known.items()}
    stored = {**exported.constants, **exported.state_dict}
    specs = dict(zip(placeholders(original), exported.graph_signature.input_specs, strict=True))
    builder = GraphBuilder()
    values: dict[fx.Node, Any] = {}
    for node, spec in specs.items():
        if spec.kind is InputKind.USER_INPUT:
            values[node] = spec.arg.value if isinstance(spec.arg, ConstantArgument) else builder.copy(node, values.get)
        elif not isinstance(stored.get(spec.target or ""), torch.Tensor):
            cause = f"the exported program has an input of kind {spec.kind.name}"
            raise BridgeError(cause, fix="pass it as torch.export.export returns it, without run_decompositions")
    written_targets = {spec.target for spec in exported.graph_signature.output_specs if spec.target}
    weights: dict[str, torch.Tensor] = {}
    weight_nodes: dict[str, fx.Node] = {}
    for node, spec in specs.items():
        if node not in values and (spec.target in written_targets or node in read):
            tensor: Any = stored[spec.target or ""]
            name = names.get(id(tensor)) or names.get(_memory(tensor)) or spec.target or ""
            if isinstance(tensor, FakeTensor):
                raise BridgeError(f"the program keeps a tensor, {name}, from an earlier capture", fix="reset it")
            if name not in weights:
                weights[name], weight_nodes[name] = known.get(name, tensor), builder.copy(node, values.get)
            values[node] = weight_nodes[name]
    for node, spec in specs.items():
        if node not in values and node.users:
            values[node] = builder.add("get_attr", node.name, attribute=stored[spec.target or ""], val=node.meta["val"])
    flat = builder.inline(original, [values.get(node) for node in specs])
    targets = {spec.target or spec.arg.name: values.get(node) for node, spec in specs.items()}
    results = []
    for value, result in zip(flat, exported.graph_signature.output_specs, strict=True):
        if result.kind is not OutputKind.USER_OUTPUT:
            target = targets[result.target or ""]
            builder.add("call_function", torch.ops.aten.copy_.default, (target, value), val=target.meta["val"])  # type: ignore[union-attr]
        elif not isinstance(result.arg, ConstantArgument):
            results.append(value)
    passes = [InlineModes(autocast), CountedLoops(), GraphPass("drop-unused-captures", drop_unused_captures)]
    passes += itertools.starmap(GraphPass, graph_rewrites().items())
    plain = run_graph_passes(observed("capture", builder.finish(results)), passes)
    written: list[int] = []

    def without_mutation(graph: fx.Graph) -> fx.Graph:
        functional, written[:] = functionalize(graph)
        return functional

    graph = run_graph_passes(plain, [ExpandInplace(), GraphPass("functionalize", without_mutation)])
    views = returned_views(plain, written)
    return Captured(
        graph,
        dataclasses.replace(convention, views=views),
        weights,
        written,
        exported.graph_module,
        depends_on_strides=has_mutation(plain) or _reads_memory(plain) or views is not None,
        layouts=required_layouts(plain),
    )


def adopt_deferred(
    exported: torch.export.ExportedProgram,
    original: fx.Graph,
    blocks: Sequence[Block],
    modules: Mapping[str, Child],
    may_pack: bool,
    **how: Any,
) -> Captured:
    """`adopt` a graph that may have blocks of records. Its runs are packed, and expanded only on demand."""
    if not any(node.target is DEFERRED for node in all_nodes(original)):
        return adopt(exported, original, **how)

    def expanded() -> Captured:
        with stage("expand"):
            expand_module(exported.graph_module, blocks)
        return adopt(exported, from_module(exported.graph_module, modules), **how)

    if may_pack and hooks_take_packed_runs() and not is_observed():
        with contextlib.suppress(BridgeError):  # Only a node for each call can name the line of a wrong one.
            read = _read_inputs(original)  # Both forms take the same weights, though packing drops unused picks.
            with stage("pack"):
                has_packed = pack(original, blocks)
            if has_packed:
                return dataclasses.replace(
                    adopt(exported, original, read=read, **how), expand=functools.cache(expanded)
                )
    return expanded()
