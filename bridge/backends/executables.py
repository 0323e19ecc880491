"""A program on a user's backend, as an `Executable`."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch_mlir import ir

from bridge.autodiff.randomness import draws
from bridge.backends.interface import Backend
from bridge.backends.interpreter import Interpreter
from bridge.backends.modules import transformed
from bridge.backends.reduction import Spec, reduce_for_table, spec_of
from bridge.capture.captured import Captured
from bridge.errors import BridgeError, SourceLine, raising_line, summary
from bridge.graph.nodes import all_nodes, example, outputs
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import functionalize
from bridge.graph.passes.manager import GraphPass, run_graph_passes
from bridge.ir.dtypes import describe
from bridge.ir.passes import Observer, run_passes
from bridge.ir.walk import main_function
from bridge.lowering.sizes import require_known_shapes
from bridge.ops.spelling import spelled_exactly
from bridge.ops.verifier import tensor_of
from bridge.runtime.executable import Executable, Signature, graph_parameters


class MissingPrimitivesError(BridgeError):
    """`missing` maps each op that the table lacks to the line that first needs it."""

    def __init__(self, backend: Backend, missing: dict[Any, SourceLine | None]) -> None:
        rows = [f"  {op}" + (f"\n    at {where}" if where else "") for op, where in missing.items()]
        super().__init__("\n".join([f"the backend {backend.name} lacks:", *rows]), fix="add each to its primitives")
        self.missing = missing
        self.where = None


def prepared(captured: Captured, backend: Backend) -> Captured:
    """The program, decomposed as far as the backend needs and then rewritten by its `fx_transforms`."""
    require_known_shapes(captured.graph)
    graph = decompose(captured.graph, backend)
    for transform in backend.fx_transforms:
        step = GraphPass("fx-transform", functools.partial(transformed, transform=transform))
        graph, changed = functionalize(run_graph_passes(graph, [step]))
        if changed:
            raise BridgeError("a transform makes the graph change its input", fix="use ops that return new tensors")
        graph = decompose(graph, backend)
    return dataclasses.replace(captured, graph=graph)


def _tensor(backend: Backend, array: Any, out: Spec) -> torch.Tensor:
    tensor = backend.to_tensor(array)
    given = describe(tensor.shape, tensor.dtype) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
    if given != describe(*out):
        cause = f"the backend {backend.name} gives {given} for a result that is {describe(*out)}"
        raise BridgeError(cause, fix="find the op with bridge.backends.first_difference, or correct to_tensor")
    return tensor


def run_table(backend: Backend, graph: fx.Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run a reduced graph that takes and returns tensors."""
    results = Interpreter(backend, None).run(graph, list(map(backend.to_array, inputs)))
    return [_tensor(backend, *pair) for pair in zip(results, spec_of(example(outputs(graph))), strict=True)]


class BackendExecutable(Executable):
    """Converts tensors to the backend's arrays and back, and checks what the backend returns."""

    def __init__(self, backend: Backend, signature: Signature) -> None:
        super().__init__(signature)
        self._backend = backend

    @abc.abstractmethod
    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        """`execute` on the backend's arrays."""

    def execute(self, inputs: Sequence[torch.Tensor], seed: torch.Tensor | None) -> list[Any]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._run([self._backend.to_array(x.detach().resolve_conj().resolve_neg()) for x in inputs], seed)
            # A backend may return views of its inputs, or buffers that it will use again.
            return [y.clone(memory_format=torch.contiguous_format) if torch.is_tensor(y) else y for y in results]


class TableExecutable(BackendExecutable):
    """Interprets a prepared graph with the backend's primitives. Raises `MissingPrimitivesError` if it lacks some."""

    def __init__(self, captured: Captured, backend: Backend) -> None:
        super().__init__(backend, Signature(graph_parameters(captured), captured.written))
        table = backend.primitives or {}
        self._graph, used = reduce_for_table(captured.graph, table, backend)
        if missing := {op: line for op, line in used.items() if op not in table}:
            raise MissingPrimitivesError(backend, missing)
        self.draws = any(draws(node, if_unknown=False) for node in all_nodes(self._graph))
        self._results = spec_of(example(outputs(captured.graph)))

    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        results = Interpreter(self._backend, seed).run(self._graph, arrays)
        return [
            y if out is None else _tensor(self._backend, y, out) for y, out in zip(results, self._results, strict=True)
        ]


class ModuleExecutable(BackendExecutable):
    """Runs what the backend's compiler makes of a module. It sees the seed and the status as ordinary tensors."""

    def __init__(self, stablehlo: ir.Operation, backend: Backend, observe: Observer | None = None) -> None:
        super().__init__(backend, Signature.of(stablehlo))
        kind = main_function(stablehlo).attributes["function_type"].value
        self._results = [Spec(tuple(shape), dtype) for shape, dtype in map(tensor_of, kind.results)]  # type: ignore[arg-type]
        module = stablehlo.clone(ip=False).operation
        run_passes(module, backend.mlir_passes, observe)
        assert backend.compiler is not None
        try:
            self._function = backend.compiler(spelled_exactly(module))
        except BridgeError:
            raise
        except Exception as error:
            cause = f"the compiler of the backend {backend.name} raised {summary(error)}"
            raise BridgeError(cause, fix="dump_dir shows the module that it got", where=raising_line(error)) from error
        if not callable(self._function):
            cause = f"the compiler of the backend {backend.name} returned {type(self._function).__name__}"
            raise BridgeError(cause, fix="return a function that takes main's arguments and returns its results")

    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        given = self._function(*arrays)
        if not isinstance(given, list | tuple) or len(given) != len(self._results):
            cause = f"the backend {self._backend.name} does not return main's {len(self._results)} results"
            raise BridgeError(cause, fix="return a list with one array for each")
        return [_tensor(self._backend, array, out) for array, out in zip(given, self._results, strict=True)]
