"""Capturing a function or a module with torch.export."""

from __future__ import annotations

import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from bridge.adapters.torch import FakeTensor, keeping_custom_ops, pytree, storage_key
from bridge.adapters.torch_modes import accepting_vmap_in_regions
from bridge.capture.associative import looping_tree_scans
from bridge.capture.convention import Convention, Template, named_leaves, opening_objects, signature_of
from bridge.capture.dynamic import DynamicSizes, size_rules
from bridge.capture.environment import Environment
from bridge.capture.failures import InferenceOnlyError, explaining_failures
from bridge.capture.functionalize import functionalize, has_mutation, reshaped_input_error
from bridge.capture.graphs import GraphBuilder, all_nodes, drop_unused_operands, from_module, placeholders
from bridge.capture.layouts import required_layouts
from bridge.capture.loops import with_counted_loops
from bridge.capture.modes import without_modes
from bridge.capture.recording import recording
from bridge.capture.regions import SYMBOLIC
from bridge.capture.running_statistics import cumulative_averages
from bridge.capture.size_rules import SizeRules
from bridge.capture.state import Attributes
from bridge.errors import BridgeError, BridgeWarning, user_line
from bridge.ir.timing import stage
from bridge.ops.dialects import graph_rewrites


@dataclasses.dataclass
class Captured:
    """A functional graph. Its inputs are the call's tensors, then `weights`. Its outputs are the results, then the new
    values of the inputs at the positions `written`."""

    graph: fx.Graph
    convention: Convention
    weights: dict[str, torch.Tensor]
    written: list[int]
    source: fx.GraphModule | None
    sizes: SizeRules | None = None
    """Which sizes the graph holds for, if some are dynamic."""
    depends_on_strides: bool = False
    """Whether the program changes a tensor in place, or reads one by strides. Either depends on the inputs' own."""
    is_inference_only: bool = False
    """Whether PyTorch could trace it only with gradients off."""
    layouts: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    """The order in memory of the dimensions of those inputs whose strides the results depend on."""


class _Root(torch.nn.Module):
    """What torch.export sees: flat tensors in and out, and the modules within reach as children."""

    def __init__(self, run: Callable[..., Any], environment: Environment) -> None:
        super().__init__()
        self.run = run
        modules = environment.modules
        inner = {id(child) for module in modules for child in module.children()}
        self.reachable = torch.nn.ModuleList(module for module in modules if id(module) not in inner)
        owned = {id(tensor) for tensor in (*self.parameters(), *self.buffers())}
        self.loose: dict[int, str] = {}
        """The buffer that stands for each tensor of a closure, a global or a plain attribute."""
        for tensor in environment.tensors.values():
            if id(tensor) not in owned and _is_dense_cpu(tensor) and not isinstance(tensor, FakeTensor):
                self.loose[id(tensor)] = name = f"loose_{len(self.loose)}"
                self.register_buffer(name, tensor.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        with recording({key: getattr(self, name) for key, name in self.loose.items()}):
            return self.run(tensors)


def _is_dense_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def require_dense_cpu(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise BridgeError(f"{name} is a {type(tensor).__name__}, not a tensor", fix="wrap it in torch.as_tensor")
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise BridgeError(f"{name} is not a dense tensor on the CPU", fix="convert it with .cpu() or .to_dense()")


@stage("capture")
def capture(
    program: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    environment: Environment,
    *,
    dynamic_shapes: Any = None,
    keep_strides: bool = False,
) -> Captured:
    signature = signature_of(program)
    leaves = named_leaves(signature, args, kwargs)
    tensors, call = Template.split((tuple(args), dict(kwargs)))
    call.require_plain("an argument")
    dynamic = DynamicSizes(dynamic_shapes, signature, args, kwargs)
    results: list[Template] = []
    unwritten: list[str] = []
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None

    def run(inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        positional, keywords = call.fill(inputs)
        attributes = Attributes(environment.modules)
        with dynamic.watching(inputs), attributes.watched(), cumulative_averages(environment.modules):
            returned = program(*positional, **keywords)
        if any(seen.ndim != given.ndim for seen, given in zip(inputs, tensors, strict=True)):
            raise reshaped_input_error()  # torch.export would fail on it first, and obscurely.
        flat, template = Template.split(opening_objects(returned), (torch.Tensor, *SYMBOLIC))
        template.require_plain("a result")
        results.append(template)
        flat, unwritten[:] = attributes.write_back(flat)
        return tuple(
            value.view_as(value) if isinstance(value, torch.Tensor) and id(value) in root.loose else value
            for value in flat
        )

    root = _Root(run, environment)

    def export(*, with_gradients: bool) -> torch.export.ExportedProgram:
        with (
            explaining_failures(),
            keeping_custom_ops(),
            accepting_vmap_in_regions(),
            looping_tree_scans(),
            torch.inference_mode(False),
        ):
            torch.set_grad_enabled(with_gradients)  # Leaving the inference mode restores it.
            return torch.export.export(root, examples(), dynamic_shapes=dynamic.for_export(), strict=False)

    def examples() -> tuple[torch.Tensor, ...]:
        # Fresh examples, since torch.export would take one tensor passed twice for one input.
        return tuple(
            torch.empty_strided(shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            if keep_strides
            else torch.empty(shape, dtype=tensor.dtype, device="cpu")
            for tensor, shape in zip(tensors, dynamic.example_shapes(), strict=True)
        )

    is_inference_only = False
    with dynamic.naming_arguments():
        try:
            exported = export(with_gradients=True)
        except InferenceOnlyError:
            exported, is_inference_only = export(with_gradients=False), True
    if unwritten:
        message = f"the compiled program does not update {', '.join(unwritten)}: keep state in a registered buffer"
        warnings.warn_explicit(message, BridgeWarning, *(user_line() or (__file__, 0)))
    convention = Convention.of_call(signature, leaves, results[-1])
    children = dict(root.named_modules(remove_duplicate=False))
    graph = from_module(exported.graph_module, children)
    captured = _adopt(exported, convention, graph, environment.tensors, root.loose, autocast)
    sizes = size_rules(exported, captured.graph, convention.tensors, dynamic)
    return dataclasses.replace(captured, sizes=sizes, is_inference_only=is_inference_only)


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
    captured = _adopt(exported, convention, from_module(exported.graph_module), {}, {})
    return dataclasses.replace(captured, sizes=size_rules(exported, captured.graph, convention.tensors))


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _reads_memory(graph: fx.Graph) -> bool:
    return any(re.search("as_strided|resize", str(node.target)) for node in all_nodes(graph))


def _is_literal(node: fx.Node) -> bool:
    return all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)


def _adopt(
    exported: torch.export.ExportedProgram,
    convention: Convention,
    original: fx.Graph,
    known: Mapping[str, Any],
    loose: Mapping[int, str],
    autocast: torch.dtype | None = None,
) -> Captured:
    """Put the call's tensors first, make literals constants, and drop the weights that nothing reads."""
    # torch.export passes some weights on as they are, and others as their `.data`.
    names: dict[object, str] = {loose.get(id(t)) or _memory(t): name for name, t in known.items() if _is_dense_cpu(t)}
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
        if node not in values and (spec.target in written_targets or (node.users and not _is_literal(node))):
            tensor: Any = stored[spec.target or ""]
            name = names.get(spec.target) or names.get(id(tensor)) or names.get(_memory(tensor)) or spec.target or ""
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
    plain = with_counted_loops(without_modes(builder.finish(results), autocast))
    for rewrite in (drop_unused_operands, *graph_rewrites()):
        rewrite(plain)
    graph, written = functionalize(plain)
    return Captured(
        graph,
        convention,
        weights,
        written,
        exported.graph_module,
        depends_on_strides=has_mutation(plain) or _reads_memory(plain),
        layouts=required_layouts(plain),
    )
