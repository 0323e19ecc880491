"""A program on a user's backend, callable on flat tensors as `runtime.Executable` is."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge.backends.interface import Backend
from bridge.backends.interpreter import Interpreter
from bridge.backends.modules import transformed
from bridge.backends.reduction import Spec, reduce_for_table, spec_of
from bridge.capture.adopt import Captured
from bridge.capture.convention import ir_name
from bridge.errors import BridgeError, SourceLine, raising_line, summary
from bridge.graph.nodes import example, outputs, placeholders
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.functionalize import functionalize
from bridge.ir.dtypes import describe
from bridge.ir.passes import Observer, run_passes
from bridge.ir.walk import main_function
from bridge.lowering import signature
from bridge.lowering.sizes import require_known_shapes
from bridge.ops.effects import failure, new_seed
from bridge.ops.verifier import tensor_of
from bridge.runtime.executable import Parameter, parameters_of, refuse_aliases


class MissingPrimitivesError(BridgeError):
    """`missing` maps each op that the table lacks to the line that first needs it."""

    def __init__(self, backend: Backend, missing: dict[Any, SourceLine | None]) -> None:
        rows = [f"  {op}" + (f"\n    at {where}" if where else "") for op, where in missing.items()]
        super().__init__("\n".join([f"the backend {backend.name} lacks:", *rows]), fix="add each to its primitives")
        self.missing = missing
        self.where = None


def prepared(captured: Captured, backend: Backend) -> Captured:
    """Decomposed as far as the backend needs, and then transformed by it."""
    require_known_shapes(captured.graph)
    graph = decompose(captured.graph, backend)
    for transform in backend.fx_transforms:
        graph, changed = functionalize(transformed(graph, transform))
        if changed:
            raise BridgeError("a transform makes the graph change its input", fix="use ops that return new tensors")
        graph = decompose(graph, backend)
    return dataclasses.replace(captured, graph=graph)


class BackendExecutable(abc.ABC):
    def __init__(self, backend: Backend, parameters: list[Parameter], written: Sequence[int]) -> None:
        self.parameters = parameters
        self._backend, self.written = backend, written

    @abc.abstractmethod
    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        """The results as tensors and numbers, and then the new values of the written inputs."""

    def _tensor(self, array: Any, out: Spec) -> torch.Tensor:
        tensor = self._backend.to_tensor(array)
        given = describe(tensor.shape, tensor.dtype) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        if given != describe(*out):
            cause = f"the backend {self._backend.name} gives {given} for a result that is {describe(*out)}"
            raise BridgeError(cause, fix="find the op with bridge.backends.check_conformance, or correct to_tensor")
        return tensor

    def __call__(self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None = None) -> list[Any]:
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.check(tensor)
        refuse_aliases(self.parameters, tensors, self.written)
        plain = [tensor.detach().resolve_conj().resolve_neg() for tensor in tensors]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._run([self._backend.to_array(tensor) for tensor in plain], seed)
            # A backend may return views of its inputs, or buffers that it will use again.
            results = [y.clone(memory_format=torch.contiguous_format) if torch.is_tensor(y) else y for y in results]
            for position in reversed(self.written):
                tensors[position].copy_(results.pop())
        return results


class TableExecutable(BackendExecutable):
    def __init__(self, captured: Captured, backend: Backend) -> None:
        names, fakes = [*captured.convention.tensors, *captured.weights], example(placeholders(captured.graph))
        names += [f"arg{position}" for position in range(len(names), len(fakes))]
        parameters = [
            Parameter(ir_name(name), *spec_of(fake), name in captured.weights)  # type: ignore[call-arg]
            for name, fake in zip(names, fakes, strict=True)
        ]
        super().__init__(backend, parameters, captured.written)
        table = backend.primitives or {}
        self._graph, used = reduce_for_table(captured.graph, table, backend)
        if missing := {op: line for op, line in used.items() if op not in table}:
            raise MissingPrimitivesError(backend, missing)
        self._results = spec_of(example(outputs(captured.graph)))

    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        results = Interpreter(self._backend, seed).run(self._graph, arrays)
        return [y if out is None else self._tensor(y, out) for y, out in zip(results, self._results, strict=True)]


class ModuleExecutable(BackendExecutable):
    """The user's compiler sees the seed and the status as an ordinary argument and result."""

    def __init__(self, stablehlo: ir.Operation, backend: Backend, observe: Observer | None = None) -> None:
        main = main_function(stablehlo)
        kind, (arguments, results) = main.attributes["function_type"].value, signature.roles(main)
        written = [roles[signature.WRITES].value for roles in results if signature.WRITES in roles]
        super().__init__(backend, parameters_of(stablehlo), written)
        self._has_seed = len(arguments) > len(self.parameters)
        self._has_status = bool(results) and signature.STATUS in results[-1]
        self._numbers = [signature.NUMBER in roles for roles in results]
        self._results = [Spec(tuple(shape), dtype) for shape, dtype in map(tensor_of, kind.results)]  # type: ignore[arg-type]
        checks = stablehlo.attributes.get(signature.CHECKS, ())
        self._checks = [{entry.name: entry.attr.value for entry in check} for check in checks]
        module = stablehlo.clone(ip=False).operation
        run_passes(module, backend.mlir_passes, observe)
        assert backend.compiler is not None
        try:
            self._function = backend.compiler(module)
        except BridgeError:
            raise
        except Exception as error:
            cause = f"the compiler of the backend {backend.name} raised {summary(error)}"
            raise BridgeError(cause, fix="dump_dir shows the module that it got", where=raising_line(error)) from error
        if not callable(self._function):
            cause = f"the compiler of the backend {backend.name} returned {type(self._function).__name__}"
            raise BridgeError(cause, fix="return a function that takes main's arguments and returns its results")

    def _run(self, arrays: list[Any], seed: torch.Tensor | None) -> list[Any]:
        if self._has_seed:
            arrays.append(self._backend.to_array(new_seed() if seed is None else seed))
        given = self._function(*arrays)
        if not isinstance(given, list | tuple) or len(given) != len(self._results):
            cause = f"the backend {self._backend.name} does not return main's {len(self._results)} results"
            raise BridgeError(cause, fix="return a list with one array for each")
        results = [self._tensor(array, out) for array, out in zip(given, self._results, strict=True)]
        number, value = results.pop().tolist() if self._has_status else (0, 0)
        if number:
            check = self._checks[number - 1]
            where = SourceLine(check["file"], check["line"]) if "file" in check else None
            raise failure(check["message"], check["error"], value).at(where)
        return [y.item() if is_number else y for y, is_number in zip(results, self._numbers, strict=False)]
