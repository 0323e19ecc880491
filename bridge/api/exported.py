"""A captured program at each of its stages."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_mlir import ir

from bridge.api import weights as weight_files
from bridge.api.arrays import with_tensors
from bridge.api.buckets import Buckets
from bridge.api.gradients import Derivative
from bridge.api.options import Options
from bridge.api.printing import Printer, form_of, has_main
from bridge.api.program import DynamicProgram, InferenceProgram, Program, TrainingProgram
from bridge.api.transformed import Transformed
from bridge.autodiff.expansion import DropCustomGradients, expand_marks
from bridge.capture.captured import Captured
from bridge.capture.convention import Convention
from bridge.capture.dynamic_shapes.specialize import specialize
from bridge.capture.floats import with_constant_floats
from bridge.errors import BridgeError, CallbackWarning, warn
from bridge.graph.passes.decompose import decompose
from bridge.graph.passes.manager import observed
from bridge.ir.context import mlir_context
from bridge.lowering import signature
from bridge.lowering.callbacks import called_back
from bridge.lowering.pipeline import Form
from bridge.lowering.sizes import KEEP_SHAPES_FIXED
from bridge.lowering.stages import Stages
from bridge.ops.dialects import DEFAULT_GRADIENT
from bridge.padding.graphs import with_fixed_sizes
from bridge.runtime.alignment import align_weights
from bridge.runtime.executable import Signature, graph_parameters, parameters_of
from bridge.runtime.refinement import refined
from bridge.saving.portable import versioned_artifact
from bridge.saving.programs import Saved, SavedGradient, Wiring, write_program
from bridge.support.files import write_atomically
from bridge.targets import Target, resolve_target
from bridge.targets.cpu import XlaTarget

WEIGHT_PLACES = ("file", "inline", "arguments")
_OWN_STAGES = ("fx", "hybrid", "optimized", "runtime", "kernels")
"""They show a varying float as the input that it is. The others are for other tools, and have it as a constant."""


def _warning_of_callbacks(program: Program) -> Program:
    if program.callbacks:
        warn(f"{', '.join(program.callbacks)}: not compiled, so run by a call back to PyTorch", CallbackWarning)
    return program


def _plain(captured: Captured, options: Options) -> Captured:
    """The program as it runs. One with dynamic sizes is expanded for each set of them."""
    graph = captured.graph
    if not captured.sizes:
        with options.choosing():
            graph = expand_marks(graph, options.gradient, is_differentiated=False)
    if (graph := DropCustomGradients().apply(graph)) is captured.graph:
        return captured
    expand = captured.expand and functools.cache(lambda: _plain(captured.expanded(), options))
    return dataclasses.replace(captured, graph=observed("expand-derivatives", graph), expand=expand)


class Exported:
    """A captured program, as `bridge.export` and `bridge.parse` return it. Each stage is made on first use."""

    def __init__(
        self, hybrid: ir.Operation | None, convention: Convention, options: Options, captured: Captured | None = None
    ) -> None:
        self.convention = convention
        """How a call's arguments and results map to those of `main`."""
        self.weights: Mapping[str, torch.Tensor] = captured.weights if captured else {}
        """The tensors that `main` takes after the call's own, by name."""
        self.sizes = captured.sizes if captured else signature.size_rules(hybrid)
        """Which sizes it takes, if some are dynamic."""
        if captured and options.gradient != DEFAULT_GRADIENT:  # Another method looks at each op.
            captured = captured.expanded()
        self._marked = captured
        """The graph as it is differentiated. Its own derivatives are not built yet, and custom gradients are kept."""
        captured = captured and _plain(captured, options)
        self._captured, self._options = captured, options
        self._target: Target | None = None
        self._stages = Stages(captured, options.pipeline(), options.keep_whole, hybrid)
        if hybrid is not None:
            options.refuse_capture_passes()
            if options.patterns:
                raise BridgeError("a pattern needs the captured graph, which IR has not", fix="apply it on export")
            self._stages.module("hybrid")

    @staticmethod
    def of(captured: Captured, options: Options, target: Any = None) -> Exported:
        """Wrap a captured graph. Give `target` if it is about to be compiled for that; else it is lowered at once."""
        exported = Exported(None, captured.convention, options, captured)
        if target is not None:  # It may change the graph first, or need no IR at all.
            exported._target = resolve_target(target)
        elif not captured.sizes:  # A dynamic program runs as static ones, so its own IR is only for reading.
            with mlir_context():
                exported._stages.packed.module("hybrid")
        return exported

    def mlir(
        self,
        stage: str = "hybrid",
        *,
        locations: bool = False,
        elide: int | None = None,
        inline_weights: bool = False,
        keeps: Sequence[str] = (),
        workarounds: bool = True,
    ) -> str:
        """The text of a stage: `fx`, `hybrid`, `optimized`, `runtime`, `kernels`, `stablehlo`, `linalg`, `irdl`,
        `torch` or a dialect's.

        `locations` adds each op's source line and module, `elide` hides constants of more elements, and
        `inline_weights` turns the weights into constants. In `stablehlo` and `linalg`, the ops of the dialects that it
        `keeps` stay ops. Without `workarounds`, `stablehlo` has its plain form, which IREE lacks for dynamic sizes.
        Raises `BridgeError` if there is no such stage, or it cannot hold this program.
        """
        with mlir_context():
            own = self if stage in _OWN_STAGES else self.with_constant_floats()
            form = form_of(stage, keeps, workarounds)
            return Printer(own._stages, own.weights if inline_weights else None, locations, elide, form).text(stage)

    def bytecode(self, version: str | None = None, *, inline_weights: bool = False, workarounds: bool = True) -> bytes:
        """The `stablehlo` stage as a portable artifact for StableHLO `version`, such as `"1.8.0"`, and later ones.

        The default is the newest version. Raises `BridgeError` for an unknown one, or one that lacks an op or a type.
        """
        with mlir_context():
            own = self.with_constant_floats()
            printer = Printer(
                own._stages, own.weights if inline_weights else None, False, None, Form(workarounds=workarounds)
            )
            return versioned_artifact(printer.module("stablehlo"), version)

    def to_jax(self) -> Callable[..., Any]:
        """The program as a function of JAX arrays, which works under `jax.jit` and closes over the weights.

        It takes `seed=` if it draws random numbers, returns the new values of the inputs that it changes after its
        results, and raises on a failed check. Raises `BridgeError` if StableHLO alone cannot run the program.
        """
        from bridge.api.to_jax import JaxFunction  # JAX is slow to import, and most programs do without it.

        with mlir_context():
            own = self.with_constant_floats()
        if own.convention.counts:
            raise BridgeError("JAX has no result whose size depends on the data", fix=KEEP_SHAPES_FIXED)
        return JaxFunction(own.convention, own.parameters, own.weights, own._portable_for, is_dynamic=bool(own.sizes))

    def _portable_for(self, shapes: Sequence[Sequence[int]]) -> ir.Operation:
        self._stages.require_values()
        if not self.sizes:
            return self._stages.module("stablehlo")
        static = self._specialized(shapes, None)
        return static._stages.module("stablehlo") if static else refined(self._stages.module("stablehlo"), shapes)

    def note_floats(self, operands: Sequence[torch.Tensor]) -> None:
        """Take over the values of the varying floats from the tensors that a call passes to `main`."""
        if self._captured and (floats := self._captured.floats):
            values = dict(zip(floats, operands[-len(floats) :], strict=True))
            arguments = {argument: values[name].item() for name, argument in floats.items() if argument}
            self.weights = {**self.weights, **values}
            self.convention = dataclasses.replace(self.convention, constants={**self.convention.constants, **arguments})

    def with_constant_floats(self) -> Exported:
        """The program with the latest value of each varying float as a constant."""
        if not (self._marked and self._marked.floats):
            return self
        captured = dataclasses.replace(self._marked, convention=self.convention)
        return Exported.of(with_constant_floats(captured, self.weights), self._options)

    def bind(self, *args: Any, **kwargs: Any) -> Exported:
        """The same program with these arguments and its weights as constants. It takes nothing.

        Raises `BridgeError` if the arguments do not fit, or the program has dynamic sizes.
        """
        return self.bind_tensors(self.convention.flatten(*with_tensors(args, kwargs)))

    def bind_tensors(self, inputs: Sequence[torch.Tensor]) -> Exported:
        """`bind`, with a tensor for each argument of `main` that is not a weight."""
        tensors = [*inputs, *self.weights.values()]
        if self.sizes:
            raise BridgeError("a program with dynamic sizes cannot be bound", fix="export it with fixed sizes")
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.check(tensor)
        with mlir_context():
            module = self._stages.module("hybrid").clone(ip=False).operation
            weight_files.inline_arguments(module, [p.name for p in self.parameters], tensors)
            options = dataclasses.replace(self._options, passes=self._stages.pipeline.user_passes)
            return Exported(module, Convention.positional([], self.convention.results, self.convention.counts), options)

    def save(self, path: str | os.PathLike[str], *, gradients: bool = False) -> None:
        """Write the program and its weights to one file, for `bridge.load`.

        With `gradients`, the loaded program has first derivatives in its inputs and in the weights that require one.
        Raises `BridgeError`, and leaves an existing file as it was, if the program or the file cannot be written.
        """
        with mlir_context():
            own = self.with_constant_floats()
            gradient = own._saved_gradient() if gradients else None
            write_program(os.fsdecode(path), dataclasses.replace(own.saved(), gradient=gradient))

    def saved(self) -> Saved:
        """What a file holds of it."""
        return Saved(self._stages.module("optimized"), self.convention, self.weights)

    def _saved_gradient(self) -> SavedGradient:
        """For all inputs of floating type, or for none if one of those has no gradient."""
        if self.sizes:
            raise BridgeError("a program with dynamic sizes cannot be saved with gradients", fix="use fixed sizes")
        trained = [weight.requires_grad for weight in self.weights.values()]
        inputs = [p.dtype.is_floating_point or p.dtype.is_complex for p in self.parameters if not p.is_weight]
        try:
            return self._saved_gradient_for([*inputs, *trained])
        except BridgeError:
            if not any(trained):
                raise
            return self._saved_gradient_for([*[False] * len(inputs), *trained])

    def _saved_gradient_for(self, wanted: Sequence[bool]) -> SavedGradient:
        derivative = self.differentiate(wanted)
        is_active, saved_inputs, _ = derivative.layout()
        found, backward = derivative.backward_for(tuple(is_active))  # type: ignore[misc]
        asked, active = ([k for k, flag in enumerate(flags) if flag] for flags in (wanted, is_active))
        wiring = Wiring(asked, active, list(saved_inputs), found.reads, found.gives, list(found.caveats))
        return SavedGradient(
            dataclasses.replace(derivative.forward.saved(), weights=self.weights), backward.saved(), wiring
        )

    def write_mlir(
        self,
        path: str | os.PathLike[str],
        stage: str = "hybrid",
        *,
        weights: str = "file",
        locations: bool = False,
        elide: int | None = None,
        keeps: Sequence[str] = (),
        workarounds: bool = True,
    ) -> None:
        """Write a stage's text. Weights go into a safetensors `file` beside it, go `inline`, or stay `arguments`.

        The text and that file are stamped with one id, which `bridge.parse` checks. The other options are as for
        `mlir`. Raises `BridgeError` as that does, or if a file cannot be written.
        """
        with mlir_context():
            printer = self.printer(weights, locations, elide, form_of(stage, keeps, workarounds))
            if not has_main(stage):
                return write_atomically(path, printer.text(stage))
            return self._write(path, printer.module(stage), weights, lambda module: printer.print(module).encode())

    def write_bytecode(
        self,
        path: str | os.PathLike[str],
        version: str | None = None,
        *,
        weights: str = "file",
        workarounds: bool = True,
    ) -> None:
        """Write what `bytecode` gives. The weights go where they do for `write_mlir`."""
        with mlir_context():
            module = self.printer(weights, False, None, Form(workarounds=workarounds)).module("stablehlo")
            self._write(path, module, weights, functools.partial(versioned_artifact, version=version))

    def printer(self, weights: str, locations: bool, elide: int | None, form: Form) -> Printer:
        """What prints its stages for other tools, with the options of `write_mlir`."""
        if weights not in WEIGHT_PLACES:
            raise BridgeError(f"weights cannot go to {weights!r}", fix=f"use one of {', '.join(WEIGHT_PLACES)}")
        own = self.with_constant_floats()
        return Printer(own._stages, own.weights if weights == "inline" else None, locations, elide, form)

    def _write(self, path: Any, module: ir.Operation, weights: str, serialize: Callable[[ir.Operation], bytes]) -> None:
        floats = self._marked.floats if self._marked else ()
        if weights == "file" and (stored := {name: x for name, x in self.weights.items() if name not in floats}):
            return weight_files.write_with_weights(Path(path), module, stored, serialize)
        return write_atomically(path, serialize(module))

    def __deepcopy__(self, memo: dict[int, Any]) -> Exported:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), weights=copy.deepcopy(self.weights, memo))  # All else never changes.
        return twin

    def __reduce__(self) -> Any:
        raise BridgeError("an exported program cannot be pickled", fix="use its .save(path), and bridge.load")

    def __copy__(self) -> Exported:
        return self.__deepcopy__({id(self.weights): self.weights})

    def __str__(self) -> str:
        return self.mlir()

    @property
    def callbacks(self) -> list[str]:
        """The ops that run by a call back to PyTorch on the `cpu` target."""
        with mlir_context():
            return called_back(self._stages.module("runtime"))

    @property
    def parameters(self) -> list[Any]:
        """The `name`, `shape`, `dtype` and `is_weight` of each argument of `main`."""
        hybrid = self._stages.built_hybrid()
        if self._captured is not None and (self.sizes or hybrid is None):
            return graph_parameters(self._captured)
        with mlir_context():
            return parameters_of(hybrid)

    def changed_weights(self) -> list[str]:
        """The names of the weights that a call changes."""
        with mlir_context():
            written = self._captured.written if self._captured else Signature.of(self._stages.module("hybrid")).written
        return [name for k, name in enumerate(self.weights, len(self.convention.tensors)) if k in written]

    @property
    def is_differentiable(self) -> bool:
        """Whether it has the graph that gradients are made from. A program that was read from IR has none."""
        return self._captured is not None

    def gradients_to_build(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """The arguments to `differentiate` for, if a call wants the gradients of these."""
        return wanted

    def differentiate(self, wanted: Sequence[bool] | None = None) -> Derivative[Exported]:
        """The `forward` and `backward` programs for the gradients of all of `main`'s arguments, or those `wanted`.

        Raises `BridgeError` if the program was read from IR.
        """
        if self._marked is None:
            raise BridgeError("this program has no gradient to export", fix="export it from Python")
        if wanted is None:
            wanted = [p.dtype.is_floating_point or p.dtype.is_complex for p in self.parameters]
        derived = dataclasses.replace(self._options, keep_whole=())
        with mlir_context(), derived.dumping_graphs(), derived.choosing():
            derive = functools.partial(Exported.of, options=derived, target=self._target)
            derivative = Derivative(self._marked.expanded(), wanted, self._options.gradient, derive)
        derivative.forward._stages.saves_from = len(derivative.split.is_active)
        return derivative

    def transformed(self, target: Any, plain: Any) -> Transformed:
        """Its programs under `torch.func`, for `target`. `plain` is the executable of the program itself."""

        def captured(is_packed: bool) -> Captured:
            if (marked := (self.packed_for(target) if is_packed else self)._marked) is None:
                raise BridgeError("a program read from IR has no gradient and no batch", fix="compile it from Python")
            return marked.expanded()

        options = dataclasses.replace(self._options, keep_whole=())
        return Transformed(
            captured, lambda graph: Exported.of(graph, options, target).compile(target, quiet=True), plain
        )

    def as_seen_by(self, target: Any) -> Exported:
        """The program as `target` gets it: for a user's backend, after its decomposition and transforms."""
        with mlir_context():
            captured = self._stages.captured and resolve_target(target).prepare(self._stages.captured)
            if captured is None or captured is self._stages.captured:
                return self
            return Exported.of(captured, self._options, target)

    def packed_for(self, target: Any) -> Exported:
        """The program with each long run of a dialect's ops as one op, if `target` takes it so; else itself."""
        with mlir_context():
            if not resolve_target(target).takes_packed_runs or self._stages.packed is self._stages:
                return self
        twin = copy.copy(self)
        twin._stages, twin._captured = self._stages.packed, self._stages.packed.captured
        twin._marked = self._marked and dataclasses.replace(self._marked, expand=None)
        return twin

    def decomposed(self) -> torch.fx.Graph:
        """The FX graph in its target's primitives. Raises `BridgeError` if the program was read from IR."""
        if self._captured is None:
            raise BridgeError("a program read from IR has no graph", fix="export it from Python")
        with mlir_context():
            return decompose(self._captured.expanded().graph, (self._target or Target).primitives)

    def compile(self, target: Any = "cpu", *, quiet: bool = False) -> Program:
        """Compile it for `cpu`, `xla`, `cuda`, a `Mesh`, a backend's name or an `ext.Target`.

        Ops that run by a call back to PyTorch give a `CallbackWarning`, unless `quiet`. Raises `BridgeError` if there
        is no such target, or the program cannot run there.
        """
        target = resolve_target(target)
        align_weights(self.weights.values())
        if self.sizes:
            return DynamicProgram(self, target)
        with mlir_context(), self._options.dumping_graphs(), self._options.choosing() as methods:
            self._stages.require_values()
            packed = self.packed_for(target)
            prepared = self.as_seen_by(target) if packed is self else self
            executable = target.compile((prepared if packed is self else packed)._stages)
        kind = InferenceProgram if self._captured and self._captured.is_inference_only else Program
        program = kind(self, executable, executable.callbacks, target)
        program.mlir, program._methods = prepared.mlir, methods
        return program if quiet else _warning_of_callbacks(program)

    def compile_for_call(self, tensors: Sequence[torch.Tensor], target: Any) -> Program:
        """`compile`, leaving for later what a call with these tensors, and the weights, does not need."""
        wanted = tuple(tensor.requires_grad for tensor in (*tensors, *self.weights.values()))
        captured, target = self._captured, resolve_target(target)
        may_wait = target.compiles_on_demand and self._stages.pipeline.is_plain and not self._options.keep_whole
        is_training = torch.is_grad_enabled() and any(wanted) and not self.convention.is_step
        if not (may_wait and is_training) or captured is None or captured.is_inference_only or self.sizes:
            return self.compile(target)
        try:
            program = TrainingProgram(self, captured.written, wanted, target)
        except Exception:  # A fault of the program itself is reported first. One of its gradient comes with the call.
            return self.compile(target)
        return _warning_of_callbacks(program)

    def compile_for(self, shapes: Sequence[Sequence[int]], target: Any) -> Program:
        """Compile a dynamic program for arguments of these shapes. Raises `BridgeError` if it does not take them."""
        with mlir_context(), self._options.dumping_graphs():
            if static := self._specialized(shapes, target):
                return static.compile(target)
            self._stages.require_values()
            executable = resolve_target(target).compile_for(self._stages, shapes)
        return Program(self, executable, executable.callbacks, target)

    def _specialized(self, shapes: Sequence[Sequence[int]], target: Any) -> Exported | None:
        """A dynamic program for arguments of these shapes, which it must take. None if it has no graph."""
        assert self.sizes is not None
        sizes = self.sizes.solve([parameter.name for parameter in self.parameters], shapes)
        if self._marked is None:
            return None
        graph = specialize(self._marked.graph, self.sizes, sizes)
        static = with_fixed_sizes(dataclasses.replace(self._marked, graph=graph, sizes=None))
        return Exported.of(static, self._options, target)

    def buckets(self, target: Any) -> Buckets | None:
        """The padded programs of a dynamic one, if it has a graph and `target` is XLA."""
        if self._marked is None or self._options.keep_whole or not isinstance(target, XlaTarget):
            return None
        return Buckets(self._marked, lambda padded: Exported.of(padded, self._options, target).compile(target))
