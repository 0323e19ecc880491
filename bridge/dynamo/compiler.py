"""One graph of Dynamo's, run by the machinery of `bridge.compile`, which also differentiates it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from bridge.adapters.dynamo import set_grad_enabled
from bridge.api.cache import Call, Found
from bridge.api.compiled import CompiledFunction
from bridge.api.options import Options
from bridge.api.program import DynamicProgram, Program
from bridge.autodiff.rules import gradient_of_opaque
from bridge.backends.placement import registration
from bridge.capture.shared_memory import Sharing
from bridge.dynamo.aliases import Aliases
from bridge.dynamo.inputs import Inputs
from bridge.dynamo.nodes import fake_of, warn_of_fallback
from bridge.dynamo.opaque import opaque_nodes
from bridge.dynamo.replay import replay_for
from bridge.errors import BridgeError

Observer = Callable[[Program, Sequence[bool]], None]
"""Gets each new static program, and for each of its inputs whether the call wants its gradient."""


@dataclasses.dataclass
class Statistics:
    """What the backend has done in this process."""

    graphs: int = 0
    """Graphs that Dynamo handed over."""
    captures: int = 0
    """Traces of such a graph; one serves all the sizes that it holds for."""
    programs: int = 0
    """Programs compiled for one set of sizes. With gradients, each also has a forward and a backward program."""

    def __sub__(self, earlier: Statistics) -> Statistics:
        return Statistics(
            *(a - b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True))
        )


totals = Statistics()


def statistics() -> Statistics:
    """Return what the backend has done so far. Subtract an earlier result to measure a piece of code."""
    return dataclasses.replace(totals)


class _NotCompiledError(Exception):
    """Nothing has run yet, so another way may be tried."""

    def __init__(self, error: BridgeError) -> None:
        self.error = error


class _Function(CompiledFunction):
    def __init__(self, function: Callable[..., Any], target: str, options: Options, observe: Observer | None) -> None:
        super().__init__(function, target, options)
        self._observe = observe
        self._specializer.log.is_quiet = True  # Dynamo has its own account of recompiles.
        self._captures: weakref.WeakSet[Program] = weakref.WeakSet()
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()

    def _find(self, call: Call, sharing: Sharing | None = None) -> Found:
        try:
            found = super()._find(call, sharing)
            program, tensors = found.entry.program, found.operands(call)
            static = program.for_inputs(tensors) if isinstance(program, DynamicProgram) else program
        except BridgeError as error:
            raise _NotCompiledError(error) from None
        totals.captures += program not in self._captures
        self._captures.add(program)
        if static not in self._programs:
            totals.programs += 1
            self._programs.add(static)
            if self._observe:
                self._observe(static, [torch.is_grad_enabled() and x.requires_grad for x in tensors])
        return found


class _Body:
    """The function that is captured. It is an object so that the graph is not taken for the user's changing state."""

    def __init__(self, run: Callable[[Sequence[Any]], Any]) -> None:
        self._run = run

    def __call__(self, *inputs: Any) -> Any:
        return self._run(inputs)


class CompiledGraph:
    """Calls like the graph's module."""

    def __init__(self, module: fx.GraphModule, target: str, options: Options, observe: Observer | None) -> None:
        self._module, self._target, self._options, self._observe = module, target, options, observe
        self._aliases = Aliases(module.graph)
        kinds = opaque_nodes(module.graph)
        crossing = [*module.graph.find_nodes(op="placeholder"), *self._aliases.computed]
        self._opaque = {node: gradient_of_opaque(kinds[node]) for node in crossing if node in kinds}
        self._grad_modes = [node.args[0] for node in module.graph.nodes if node.target is set_grad_enabled]
        self._ways = {general: Inputs(module.graph, general=general) for general in (True, False)}
        self._is_general = self._ways[True].is_open
        self._functions: dict[tuple[bool, bool], _Function] = {}

    def __call__(self, *inputs: Any) -> Any:
        if not self._aliases.has_hidden_views:
            return self._compiled(inputs)
        obstacle = "this graph returns a view that was made inside vmap or a region"
        warn_of_fallback(f"{obstacle}, so it runs in eager PyTorch", self._module.graph.nodes)
        return self._module.forward(*inputs)

    def _compiled(self, inputs: Sequence[Any]) -> Any:
        has_grad = torch.is_grad_enabled()
        with torch.set_grad_enabled(has_grad or any(self._grad_modes)):
            given = self._computed(inputs, has_grad)
            computed = [self._leaving(node, y) for node, y in zip(self._aliases.computed, given, strict=True)]
            results = self._aliases.results(inputs, computed)
        if self._grad_modes:
            torch.set_grad_enabled(bool(self._grad_modes[-1]))
        return results

    def _computed(self, inputs: Sequence[Any], has_grad: bool) -> Any:
        if self._is_general and self._ways[True].takes(inputs):
            try:
                return self._run(True, inputs, has_grad)
            except _NotCompiledError:  # Some op needs the value of a size or a number while it is captured.
                self._is_general = False
        try:
            return self._run(False, inputs, has_grad)
        except _NotCompiledError as failure:
            error = failure.error
        raise error

    def _run(self, general: bool, inputs: Sequence[Any], has_grad: bool) -> Any:
        way = self._ways[general]
        if (general, has_grad) not in self._functions:
            options = dataclasses.replace(self._options, dynamic_shapes=way.dynamic_shapes)
            body = _Body(lambda arguments: self._captured(way.unpack(arguments), has_grad))
            self._functions[general, has_grad] = _Function(body, self._target, options, self._observe)
        pairs = zip(way.nodes, way.pack(inputs), strict=True)
        arguments = [self._opaque[node].save(x) if node in self._opaque else x for node, x in pairs]
        return self._functions[general, has_grad](*arguments)

    def _captured(self, values: dict[fx.Node, Any], has_grad: bool) -> Any:
        values = {node: self._opaque[node].restore(x) if node in self._opaque else x for node, x in values.items()}
        outer = torch.is_grad_enabled()
        if self._grad_modes:
            torch.set_grad_enabled(has_grad)
        results = replay_for(self._module, values, self._aliases.computed)
        if self._grad_modes:
            torch.set_grad_enabled(outer)
        pairs = zip(self._aliases.computed, results, strict=True)
        return tuple(self._opaque[node].save(y) if node in self._opaque else y for node, y in pairs)

    def _leaving(self, node: fx.Node, value: Any) -> Any:
        if node in self._opaque:
            value = self._opaque[node].restore(value)
        is_placed = registration.device is not None and isinstance(value, torch.Tensor)
        return value.to(fake_of(node).device) if is_placed else value
