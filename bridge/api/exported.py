"""A captured program at each of its stages, and the same program ready to call."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_mlir import ir

from bridge.api import weights as weight_files
from bridge.api.gradients import Derivative, Gradients, refuse_transforms
from bridge.api.options import Options, is_native
from bridge.backends.executables import ModuleExecutable, TableExecutable, prepared
from bridge.backends.interface import Backend, find_backend
from bridge.backends.placement import Placed, capturing_on_host, on_host, together
from bridge.capture.convention import Convention, Template, ir_name
from bridge.capture.decompose import decompose
from bridge.capture.environment import Environment
from bridge.capture.exporting import Captured, adopt_exported, capture
from bridge.capture.failures import InferenceOnlyError
from bridge.capture.graphs import example, placeholders
from bridge.capture.outlining import unmatched
from bridge.capture.specialize import specialize
from bridge.errors import BridgeError, BridgeWarning, CallbackWarning, user_line
from bridge.ir.context import mlir_context, source_line
from bridge.ir.files import write_atomically
from bridge.ir.passes import run_passes
from bridge.ir.text import print_module
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature
from bridge.lowering.callbacks import callback_sites
from bridge.lowering.pipeline import to_hybrid
from bridge.lowering.routes import Target, lowered_for, stage_text
from bridge.lowering.sizes import known_number, require_known_shapes
from bridge.lowering.table import rules
from bridge.lowering.torch_dialect import to_torch_dialect
from bridge.ops.dialects import dialect_stages, dialects_of
from bridge.ops.linearity import check_consumption
from bridge.ops.parsing import parse_module
from bridge.runtime.alignment import align_weights
from bridge.runtime.executable import Executable, Parameter, libraries_of, parameters_of
from bridge.runtime.mesh import MeshExecutable, mesh_of
from bridge.runtime.refinement import refined
from bridge.saving.programs import Saved, write_program

STAGES = ("fx", "hybrid", "optimized", "runtime", "kernels", "stablehlo", "torch")
_STAGES_WITH_MAIN = ("hybrid", "optimized", "runtime", "stablehlo")
WEIGHT_PLACES = ("file", "inline", "arguments")
MOST_PROGRAMS = 64
"""How many signatures one compiled callable keeps. The oldest goes first."""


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
            return Derivative(self._captured, wanted, self._options.gradient, derive)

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
                program = kind(self, MeshExecutable(self._module(stage), mesh), [], target)
            else:
                for dialect in dialects_of(self._module("optimized")):
                    if dialect.check_runnable:
                        dialect.check_runnable(self._module("optimized"))
                program = kind(self, Executable(self._module(stage)), self._callbacks(stage), target)
        if program.callbacks and not quiet:
            message = f"{', '.join(program.callbacks)}: not compiled, so run by a call back to PyTorch"
            warnings.warn_explicit(message, CallbackWarning, *(user_line() or (__file__, 0)))
        return program

    def compile_for(self, shapes: Sequence[Sequence[int]], target: str) -> Program:
        """A dynamic program as a static one, for inputs of these shapes."""
        assert self.sizes is not None
        sizes = self.sizes.solve([parameter.name for parameter in self.parameters], shapes)
        if self._captured is not None:
            return Exported.of(specialize(self._captured, sizes), self._options, target).compile(target)
        if find_backend(target) or isinstance(target, Target) or mesh_of(target):
            raise BridgeError(f"the target {target} takes no dynamic IR", fix="export the program with fixed sizes")
        with mlir_context():
            _require_values(self._modules["hybrid"])
            return Program(self, Executable(refined(self._module("stablehlo"), shapes)), self._callbacks("stablehlo"))


def _require_values(module: ir.Operation) -> None:
    for op in walk(module):
        value = op.attributes["value"] if op.name == "stablehlo.constant" else None
        if not isinstance(value, ir.DenseElementsAttr | None) and str(value).startswith("dense_resource"):
            cause = "the values of a constant were elided"
            raise BridgeError(cause, fix="export the program again without eliding").at(source_line(op.location))


class Program:
    """An exported program, compiled for one target. Call it with arguments like those it was exported with."""

    def __init__(self, exported: Exported, executable: Executable, callbacks: list[str], target: Any = "xla") -> None:
        self.exported = exported
        self.callbacks = callbacks
        """The ops that run by a call back to PyTorch."""
        self.mlir: Callable[..., str] = exported.mlir
        self.executable = Placed(executable)
        self._gradients = Gradients(exported, target, self.executable, executable.written)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run([*self.exported.convention.flatten(args, kwargs), *self.exported.weights.values()])

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call with a tensor for each argument of `main`, weights included."""
        refuse_transforms()
        is_training = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
        if is_training:
            tensors = together(tensors, self.executable.written)
        return self.exported.convention.results.fill((self._gradients if is_training else self.executable)(tensors))

    @property
    def backward(self) -> Exported:
        """The backward program of the latest call that wanted gradients."""
        if self._gradients.latest is None:
            raise BridgeError("no call has wanted a gradient yet", fix="call it with a tensor that requires one")
        return self._gradients.latest.backward


class InferenceProgram(Program):
    """Captured with gradients off, so its graph does not say which parts have one."""

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise InferenceOnlyError
        return super().run(tensors)


class DynamicProgram(Program):
    """XLA needs static sizes, so this compiles the one captured graph again for each new set of them."""

    def __init__(self, exported: Exported, target: str) -> None:
        self.exported = exported
        self.callbacks = []
        self.mlir = self._mlir
        self._target = target
        self._parameters = exported.parameters
        self._by_shapes: dict[tuple[Any, ...], Program] = {}
        self._latest: Program | None = None

    def _mlir(self, stage: str = "hybrid", **options: Any) -> str:
        is_static = stage in ("runtime", "kernels")  # They show what ran.
        return (self._latest.exported if self._latest and is_static else self.exported).mlir(stage, **options)

    def for_inputs(self, tensors: Sequence[torch.Tensor]) -> Program:
        """The static program that `run` uses for these tensors."""
        shapes = tuple(getattr(tensor, "shape", None) for tensor in tensors)
        program = self._by_shapes.get(shapes)
        if program is None:
            for parameter, tensor in zip(self._parameters, tensors, strict=True):
                parameter.check(on_host(tensor))
            with mlir_context():
                program = self._by_shapes[shapes] = self.exported.compile_for([t.shape for t in tensors], self._target)
                while len(self._by_shapes) > MOST_PROGRAMS:
                    del self._by_shapes[next(iter(self._by_shapes))]
        self._latest, self.callbacks = program, program.callbacks
        return program

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self.for_inputs(tensors).run(tensors)

    @property
    def backward(self) -> Exported:
        if self._latest is None:
            raise BridgeError(
                "the program has not been called yet", fix="call it with a tensor that requires a gradient"
            )
        return self._latest.backward


def of_users_program(captured: Captured, options: Options, target: str | None = None) -> Exported:
    """`Exported.of`, with the complaints that should come at once."""
    if missing := unmatched(captured.graph, options.keep_whole):
        names = ", ".join(getattr(entry, "__name__", str(entry).partition("(")[0]) for entry in missing)
        message = f"keep_whole: the program does not call {names}; the fx stage shows what it calls"
        warnings.warn_explicit(message, BridgeWarning, *(user_line() or (__file__, 0)))
    if captured.sizes:
        require_known_shapes(captured.graph)
    return Exported.of(captured, options, target)


def export(
    f: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Exported:
    """Capture a function, a module or an `ExportedProgram` and lower it, without running it."""
    chosen = Options.of(options)
    if not isinstance(args, tuple | list):
        raise BridgeError("the example arguments must be a tuple", fix="write (x,) for a single one")
    with mlir_context():
        if isinstance(f, torch.export.ExportedProgram):
            if chosen.dynamic_shapes is not None:
                raise BridgeError("an ExportedProgram has its sizes already", fix="give dynamic_shapes to torch.export")
            return of_users_program(adopt_exported(f), chosen)
        require_callable(f)
        environment = Environment(f)
        with capturing_on_host(environment.tensors.values()):
            captured = capture(f, args, kwargs or {}, environment, dynamic_shapes=chosen.dynamic_shapes)
        return of_users_program(captured, chosen)


def require_callable(f: object) -> None:
    if not callable(f) or isinstance(f, type):
        raise BridgeError(f"{f!r} is not a program", fix="pass a function, an nn.Module instance or an ExportedProgram")


def parse(text: str, *, file: str = "<text>", **options: Any) -> Exported:
    """A program from the text of its `hybrid`, `optimized` or `stablehlo` stage.

    Weights come from the file that the text names, in the folder of `file`. If it names none, they are arguments.
    """
    with mlir_context():
        module = parse_module(text, file)
        for op in walk(module):
            if op.name == "stablehlo.custom_call":
                # Nothing could verify the buffers that it hands to native code.
                cause = "IR with a custom call cannot be run from text"
                raise BridgeError(cause, fix="use the hybrid or optimized stage").at(source_line(op.location))
        main = main_function(module)
        signature.verify(main)
        run_passes(module, [check_consumption])
        count = sum(not roles.keys() & {signature.WRITES, signature.STATUS} for roles in signature.roles(main)[1])
        hole = torch.empty(0)
        results = Template.split(hole if count == 1 else (hole,) * count)[1]
        weights = weight_files.read_weights(module, Path(file).parent)
        names = [p.name for p in parameters_of(module) if not (weights and p.is_weight)]
        exported = Exported(module, Convention.positional(names, results), Options.of(options))
        exported.weights = weights
        return exported
