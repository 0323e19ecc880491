"""A captured program at each of its stages."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_mlir import ir

from bridge.api import weights as weight_files
from bridge.api.gradients import Derivative
from bridge.api.options import Options, is_native
from bridge.api.program import DynamicProgram, InferenceProgram, Program
from bridge.backends.executables import ModuleExecutable, TableExecutable, prepared
from bridge.backends.interface import Backend, find_backend
from bridge.capture.adopt import Captured
from bridge.capture.convention import Convention, ir_name
from bridge.capture.dynamic_shapes.specialize import specialize
from bridge.errors import BridgeError, CallbackWarning, warn
from bridge.graph.nodes import example, placeholders
from bridge.graph.passes.decompose import decompose
from bridge.ir.context import mlir_context, source_line
from bridge.ir.text import print_module
from bridge.ir.walk import walk
from bridge.lowering import signature
from bridge.lowering.callbacks import callback_sites
from bridge.lowering.pipeline import to_hybrid
from bridge.lowering.routes import Target, lowered_for, stage_text
from bridge.lowering.sizes import known_number
from bridge.lowering.table import rules
from bridge.lowering.torch_dialect import to_torch_dialect
from bridge.ops.dialects import dialect_stages, dialects_of
from bridge.runtime.alignment import align_weights
from bridge.runtime.executable import Executable, Parameter, libraries_of, parameters_of
from bridge.runtime.mesh import Mesh, mesh_of
from bridge.runtime.mesh_executable import MeshExecutable
from bridge.runtime.refinement import refined
from bridge.saving.programs import Saved, write_program
from bridge.support.files import write_atomically

STAGES = ("fx", "hybrid", "optimized", "runtime", "kernels", "stablehlo", "torch")
_STAGES_WITH_MAIN = ("hybrid", "optimized", "runtime", "stablehlo")
WEIGHT_PLACES = ("file", "inline", "arguments")


class Exported:
    """A program in the hybrid IR. Later stages are made when they are first asked for."""

    def __init__(
        self, hybrid: ir.Operation | None, convention: Convention, options: Options, captured: Captured | None = None
    ) -> None:
        self.convention = convention
        self.weights: Mapping[str, torch.Tensor] = captured.weights if captured else {}
        """The tensors that `main` takes after the call's own, by name."""
        self._captured = captured
        self._options = options
        self._target: str | None = None
        self._saves_from: int | None = None
        """In a forward program, the position of the first result that is only for the backward one."""
        self._pipeline = options.pipeline()
        self._modules: dict[str, ir.Operation] = {}
        self.sizes = captured.sizes if captured else signature.size_rules(hybrid)
        """Which sizes it takes, if some are dynamic."""
        if hybrid is not None:
            self._adopt(hybrid)

    def _adopt(self, hybrid: ir.Operation) -> None:
        self._modules["hybrid"] = hybrid
        if self._pipeline.observe:
            self._pipeline.observe("hybrid", hybrid)

    @staticmethod
    def of(captured: Captured, options: Options, target: str | None = None) -> Exported:
        with mlir_context():
            # A dynamic program runs as static ones, and a user's backend changes the graph first, so their own IR is
            # built only for those who ask to see it.
            hybrid = None if captured.sizes or find_backend(target) else to_hybrid(captured, options.keep_whole)
            exported = Exported(hybrid, captured.convention, options, captured)
            exported._target = target
            return exported

    def _module(self, stage: str) -> ir.Operation:
        if stage not in self._modules:
            if stage == "hybrid":
                assert self._captured is not None
                self._adopt(to_hybrid(self._captured, self._options.keep_whole))
            elif stage == "optimized":
                self._modules[stage] = self._pipeline.optimized(self._module("hybrid"))
            else:
                self._modules[stage] = self._pipeline.lowered(self._module("optimized"), native=stage == "runtime")
        return self._modules[stage]

    def mlir(
        self, stage: str = "hybrid", *, locations: bool = False, elide: int | None = None, inline_weights: bool = False
    ) -> str:
        """The text of a stage. `locations` adds each op's source line; `elide` hides constants of more elements."""
        if stage not in STAGES:
            return self._dialect_stage(stage, inline_weights)
        if stage == "fx":
            if self._captured is None:
                raise BridgeError("a program read from IR has no fx stage", fix="ask for a later stage")
            if self._captured.source is None:
                return f"{self._captured.graph}\n"
            return self._captured.source.print_readable(print_output=False).rstrip() + "\n"
        with mlir_context():
            if stage == "torch":
                if self._captured is None or inline_weights:
                    cause = "the torch stage is made from the captured graph, with the weights as arguments"
                    raise BridgeError(cause, fix="export the Python program, and do not bind or inline anything")
                return print_module(to_torch_dialect(self._captured.graph), locations=locations, elide=elide)
            if stage == "kernels":
                texts = [
                    print_module(library.generate().operation) for library in libraries_of(self._module("runtime"))
                ]
                return "".join(texts) or "// This program has no native kernels.\n"
            module = self._module(stage)
            if inline_weights:
                module = module.clone(ip=False).operation
                weight_files.inline_weights(module, self.weights)
            return print_module(module, locations=locations, elide=elide)

    def _dialect_stage(self, stage: str, inline_weights: bool) -> str:
        owners = dialect_stages()
        if stage not in owners:
            raise BridgeError(f"there is no stage {stage!r}", fix=f"use one of {', '.join([*STAGES, *owners])}")
        with mlir_context():
            module = self._module("optimized")
            if inline_weights:
                module = module.clone(ip=False).operation
                weight_files.inline_weights(module, self.weights)
            return stage_text(module, owners[stage], stage)

    def bind(self, *args: Any, **kwargs: Any) -> Exported:
        """The same program with these arguments and its weights as constants. It takes nothing."""
        return self.bind_tensors(self.convention.flatten(args, kwargs))

    def bind_tensors(self, inputs: Sequence[torch.Tensor]) -> Exported:
        """`bind`, with a tensor for each argument of `main` that is not a weight."""
        tensors = [*inputs, *self.weights.values()]
        if self.sizes:
            raise BridgeError("a program with dynamic sizes cannot be bound", fix="export it with fixed sizes")
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.check(tensor)
        with mlir_context():
            module = self._module("hybrid").clone(ip=False).operation
            weight_files.inline_arguments(module, [p.name for p in self.parameters], tensors)
            return Exported(module, Convention.positional([], self.convention.results), self._options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program and its weights to one file, for `bridge.load`."""
        with mlir_context():
            write_program(os.fsdecode(path), Saved(self._module("optimized"), self.convention, self.weights))

    def write_mlir(
        self,
        path: str | os.PathLike[str],
        stage: str = "hybrid",
        *,
        weights: str = "file",
        locations: bool = False,
        elide: int | None = None,
    ) -> None:
        """Write a stage's text. Weights go into a safetensors `file` beside it, go `inline`, or stay `arguments`."""
        if weights not in WEIGHT_PLACES:
            raise BridgeError(f"weights cannot go to {weights!r}", fix=f"use one of {', '.join(WEIGHT_PLACES)}")
        if weights != "file" or not self.weights or stage not in _STAGES_WITH_MAIN:
            text = self.mlir(stage, locations=locations, elide=elide, inline_weights=weights == "inline")
            return write_atomically(path, text)
        beside = Path(path).with_suffix(".safetensors")
        if beside == Path(path) or (Path(path).exists() and not Path(path).is_file()):
            raise BridgeError(
                f"the weights cannot go beside {path}", fix="name a .mlir file, or put the weights inline"
            )
        with mlir_context():
            module = self._module(stage).clone(ip=False).operation
            module.attributes[weight_files.FILE] = ir.StringAttr.get(beside.name)
            text = print_module(module, locations=locations, elide=elide)
        weight_files.write_weights(beside, self.weights)
        return write_atomically(path, text)

    def __str__(self) -> str:
        return self.mlir()

    @property
    def callbacks(self) -> list[str]:
        """The ops that run by a call back to PyTorch on the `cpu` target."""
        return self._callbacks("runtime")

    def _callbacks(self, stage: str) -> list[str]:
        with mlir_context():
            return sorted({site.definition.name for site in callback_sites(self._module(stage))})

    @property
    def parameters(self) -> list[Any]:
        """The name, shape and dtype of each argument of `main`."""
        if self._captured is not None and (self.sizes or "hybrid" not in self._modules):
            names = [*self.convention.tensors, *self.weights]
            return [
                Parameter(ir_name(name), tuple(map(known_number, x.shape)), x.dtype, k >= len(self.convention.tensors))
                for k, (name, x) in enumerate(zip(names, example(placeholders(self._captured.graph)), strict=True))
            ]
        with mlir_context():
            return parameters_of(self._modules["hybrid"])

    @property
    def is_differentiable(self) -> bool:
        return self._captured is not None

    def differentiate(self, wanted: Sequence[bool] | None = None) -> Derivative:
        """The `forward` and `backward` programs for the gradients of all of `main`'s arguments, or those `wanted`."""
        if self._captured is None or self.sizes:
            raise BridgeError("this program has no gradient to export", fix="export it from Python, with fixed sizes")
        if wanted is None:
            wanted = [p.dtype.is_floating_point or p.dtype.is_complex for p in self.parameters]
        derived = dataclasses.replace(self._options, keep_whole=())
        with mlir_context():
            derive = functools.partial(Exported.of, options=derived, target=self._target)
            derivative = Derivative(self._captured, wanted, self._options.gradient, derive)
        derivative.forward._saves_from = len(derivative.split.is_active)
        return derivative

    def as_seen_by(self, target: str) -> Exported:
        """The program after the decomposition and the transforms of a user's backend; else itself."""
        backend = find_backend(target)
        if self._captured is None or backend is None or (backend.compiler and not backend.fx_transforms):
            return self
        with mlir_context():
            return Exported.of(prepared(self._captured, backend), self._options, target)

    def decomposed(self) -> torch.fx.Graph:
        """The graph in primitives."""
        if self._captured is None:
            raise BridgeError("a program read from IR has no graph", fix="export it from Python")
        with mlir_context():
            return decompose(self._captured.graph, find_backend(self._target) or rules)

    def _on_backend(self, backend: Backend, kind: type[Program]) -> Program:
        if self._captured is None and (backend.compiler is None or backend.fx_transforms):
            cause = f"the backend {backend.name} needs the FX graph, which a program read from IR does not have"
            raise BridgeError(cause, fix="compile it from its Python source")
        if backend.compiler is None and self._options.passes:
            raise BridgeError(f"the backend {backend.name} runs no MLIR passes", fix="leave out passes=")
        shown = self.as_seen_by(backend.name)
        executable: Any
        if backend.compiler is None:
            executable = TableExecutable(shown._captured, backend)  # type: ignore[arg-type]
        else:
            _require_values(shown._module("hybrid"))
            executable = ModuleExecutable(shown._module("stablehlo"), backend, self._pipeline.observe)
        program = kind(self, executable, [], backend.name)
        program.mlir = shown.mlir
        return program

    def _on_mesh(self, optimized: ir.Operation, mesh: Mesh, shapes: Any = None) -> MeshExecutable:
        if mesh.splits_state:
            module = self._pipeline.lowered(mesh.announced_in(optimized), native=False)
        else:
            module = self._module("stablehlo")
        return MeshExecutable(module if shapes is None else refined(module, shapes), mesh, self._saves_from)

    def compile(self, target: Any = "cpu", *, quiet: bool = False) -> Program:
        """`quiet` leaves out the warning about calls back."""
        stage = "runtime" if is_native(target) else "stablehlo"
        align_weights(self.weights.values())
        if self.sizes:
            return DynamicProgram(self, target)
        kind = InferenceProgram if self._captured and self._captured.is_inference_only else Program
        with mlir_context():
            if backend := find_backend(target):
                return self._on_backend(backend, kind)
            _require_values(self._module("hybrid"))
            if isinstance(target, Target):
                module, callbacks = lowered_for(target, self._module("optimized"), self._pipeline)
                program = kind(self, Executable(module), callbacks, target)
            elif mesh := mesh_of(target):
                program = kind(self, self._on_mesh(self._module("optimized"), mesh), [], target)
            else:
                for dialect in dialects_of(self._module("optimized")):
                    if dialect.check_runnable:
                        dialect.check_runnable(self._module("optimized"))
                program = kind(self, Executable(self._module(stage)), self._callbacks(stage), target)
        if program.callbacks and not quiet:
            message = f"{', '.join(program.callbacks)}: not compiled, so run by a call back to PyTorch"
            warn(message, CallbackWarning)
        return program

    def compile_for(self, shapes: Sequence[Sequence[int]], target: str) -> Program:
        """A dynamic program as a static one, for inputs of these shapes."""
        assert self.sizes is not None
        sizes = self.sizes.solve([parameter.name for parameter in self.parameters], shapes)
        if self._captured is not None:
            return Exported.of(specialize(self._captured, sizes), self._options, target).compile(target)
        if find_backend(target) or isinstance(target, Target):
            raise BridgeError(f"the target {target} takes no dynamic IR", fix="export the program with fixed sizes")
        with mlir_context():
            _require_values(self._modules["hybrid"])
            if mesh := mesh_of(target):
                return Program(self, self._on_mesh(self._module("optimized"), mesh, shapes), [])
            return Program(self, Executable(refined(self._module("stablehlo"), shapes)), self._callbacks("stablehlo"))


def _require_values(module: ir.Operation) -> None:
    for op in walk(module):
        value = op.attributes["value"] if op.name == "stablehlo.constant" else None
        if not isinstance(value, ir.DenseElementsAttr | None) and str(value).startswith("dense_resource"):
            cause = "the values of a constant were elided"
            raise BridgeError(cause, fix="export the program again without eliding").at(source_line(op.location))
