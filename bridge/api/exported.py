"""A captured program at each of its stages, and the same program ready to call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch_mlir import ir

from bridge.api.gradients import refusing_gradients
from bridge.api.options import Options, is_native
from bridge.capture.convention import Convention, Template
from bridge.capture.environment import Environment
from bridge.capture.exporting import Captured, adopt_exported, capture
from bridge.errors import BridgeError, CallbackWarning, user_line
from bridge.ir.context import mlir_context, source_line
from bridge.ir.passes import run_passes
from bridge.ir.text import print_module
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature
from bridge.lowering.callbacks import callback_sites
from bridge.lowering.pipeline import to_hybrid
from bridge.ops.dialects import dialects_of
from bridge.ops.linearity import check_consumption
from bridge.ops.parsing import parse_module
from bridge.runtime.executable import Executable, libraries_of, parameters_of

STAGES = ("fx", "hybrid", "optimized", "runtime", "kernels", "stablehlo")


class Exported:
    """A program in the hybrid IR. Later stages are made when they are first asked for."""

    def __init__(
        self, hybrid: ir.Operation, convention: Convention, options: Options, captured: Captured | None = None
    ) -> None:
        self.convention = convention
        self.weights: Mapping[str, torch.Tensor] = captured.weights if captured else {}
        """The tensors that `main` takes after the call's own, by name."""
        self._captured = captured
        self._pipeline = options.pipeline()
        self._modules = {"hybrid": hybrid}
        if self._pipeline.observe:
            self._pipeline.observe("hybrid", hybrid)

    @staticmethod
    def of(captured: Captured, options: Options) -> Exported:
        with mlir_context():
            return Exported(to_hybrid(captured), captured.convention, options, captured)

    def _module(self, stage: str) -> ir.Operation:
        if stage not in self._modules:
            if stage == "optimized":
                self._modules[stage] = self._pipeline.optimized(self._modules["hybrid"])
            else:
                self._modules[stage] = self._pipeline.lowered(self._module("optimized"), native=stage == "runtime")
        return self._modules[stage]

    def mlir(self, stage: str = "hybrid", *, locations: bool = False, elide: int | None = None) -> str:
        """The text of a stage. `locations` adds each op's source line; `elide` hides constants of more elements."""
        if stage not in STAGES:
            raise BridgeError(f"there is no stage {stage!r}", fix=f"use one of {', '.join(STAGES)}")
        if stage == "fx":
            if self._captured is None:
                raise BridgeError("a program read from IR has no fx stage", fix="ask for a later stage")
            return self._captured.source.print_readable(print_output=False).rstrip() + "\n"
        with mlir_context():
            if stage == "kernels":
                texts = [
                    print_module(library.generate().operation) for library in libraries_of(self._module("runtime"))
                ]
                return "".join(texts) or "// This program has no native kernels.\n"
            return print_module(self._module(stage), locations=locations, elide=elide)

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
        with mlir_context():
            return parameters_of(self._modules["hybrid"])

    def compile(self, target: str = "cpu") -> Program:
        stage = "runtime" if is_native(target) else "stablehlo"
        with mlir_context():
            _require_values(self._modules["hybrid"])
            for dialect in dialects_of(self._module("optimized")):
                if dialect.check_runnable:
                    dialect.check_runnable(self._module("optimized"))
            program = Program(self, Executable(self._module(stage)), self._callbacks(stage))
        if program.callbacks:
            message = f"{', '.join(program.callbacks)}: not compiled, so run by a call back to PyTorch"
            warnings.warn_explicit(message, CallbackWarning, *(user_line() or (__file__, 0)))
        return program


def _require_values(module: ir.Operation) -> None:
    for op in walk(module):
        if "value" in op.attributes and isinstance(op.attributes["value"], ir.DenseResourceElementsAttr):
            cause = "the values of a constant were elided"
            raise BridgeError(cause, fix="export the program again without eliding").at(source_line(op.location))


class Program:
    """An exported program, compiled for one target. Call it with arguments like those it was exported with."""

    def __init__(self, exported: Exported, executable: Executable, callbacks: list[str]) -> None:
        self.exported = exported
        self.callbacks = callbacks
        """The ops that run by a call back to PyTorch."""
        self.mlir = exported.mlir
        self._executable = executable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run([*self.exported.convention.flatten(args, kwargs), *self.exported.weights.values()])

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Call with a tensor for each argument of `main`, weights included."""
        return self.exported.convention.results.fill(refusing_gradients(self._executable(tensors), tensors))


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
            return Exported.of(adopt_exported(f), chosen)
        require_callable(f)
        return Exported.of(capture(f, args, kwargs or {}, Environment(f)), chosen)


def require_callable(f: object) -> None:
    if not callable(f) or isinstance(f, type):
        raise BridgeError(f"{f!r} is not a program", fix="pass a function, an nn.Module instance or an ExportedProgram")


def parse(text: str, *, file: str = "<text>", **options: Any) -> Exported:
    """A program from the text of its `hybrid`, `optimized` or `stablehlo` stage. It takes weights as arguments."""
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
        return Exported(
            module, Convention.positional([p.name for p in parameters_of(module)], results), Options.of(options)
        )
