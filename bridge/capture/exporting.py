"""Capturing a function or a module with torch.export."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.adapters.torch import FakeTensor, keeping_custom_ops
from bridge.adapters.torch_modes import annotate_vmap_markers
from bridge.capture.adopt import Captured, adopt, is_dense_cpu
from bridge.capture.context import context
from bridge.capture.control_flow.associative import looping_tree_scans
from bridge.capture.convention import Convention, Template, named_leaves, opening_objects, signature_of
from bridge.capture.dynamic_shapes.specs import DynamicSizes, size_rules
from bridge.capture.failures import InferenceOnlyError, explaining_failures
from bridge.capture.guards.environment import Environment
from bridge.capture.guards.state import Attributes
from bridge.capture.modes.recording import recording
from bridge.errors import warn
from bridge.graph.nodes import SYMBOLIC, from_module
from bridge.graph.passes.functionalize import reshaped_input_error
from bridge.graph.regions import region_ops
from bridge.graph.running_statistics import cumulative_averages
from bridge.support.timing import stage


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
            if id(tensor) not in owned and is_dense_cpu(tensor) and not isinstance(tensor, FakeTensor):
                self.loose[id(tensor)] = name = f"loose_{len(self.loose)}"
                self.register_buffer(name, tensor.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        with recording({key: getattr(self, name) for key, name in self.loose.items()}):
            return self.run(tensors)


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
        with (
            explaining_failures(),
            dynamic.watching(inputs),
            context.using(modules=environment.modules),
            cumulative_averages(environment.modules),
        ):
            returned = program(*positional, **keywords)
        annotate_vmap_markers()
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
            keeping_custom_ops(region_ops),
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
        warn(message)
    convention = Convention.of_call(signature, leaves, results[-1])
    children = dict(root.named_modules(remove_duplicate=False))
    graph = from_module(exported.graph_module, children)
    captured = adopt(exported, convention, graph, environment.tensors, root.loose, autocast)
    sizes = size_rules(exported, captured.graph, convention.tensors, dynamic)
    return dataclasses.replace(captured, sizes=sizes, is_inference_only=is_inference_only)
