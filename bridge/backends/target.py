"""A user's backend as a `Target`."""

from __future__ import annotations

from bridge.backends.executables import ModuleExecutable, TableExecutable, prepared
from bridge.backends.fallback.compilers import compiler_with_fallback
from bridge.backends.fallback.tables import table_with_fallback
from bridge.backends.interface import Backend
from bridge.capture.captured import Captured
from bridge.errors import BridgeError
from bridge.lowering.pipeline import Form
from bridge.lowering.stages import Stages
from bridge.runtime.executable import Executable
from bridge.targets import Target, resolve_target


class BackendTarget(Target):
    """Runs the FX graph on the backend's table of primitives, or hands StableHLO to its compiler."""

    def __init__(self, backend: Backend) -> None:
        self._backend = self.primitives = backend
        self._needs_graph = backend.compiler is None or bool(backend.fx_transforms)
        self.stages = Target.stages if backend.compiler else ()

    def __str__(self) -> str:
        return self._backend.name

    def prepare(self, captured: Captured) -> Captured:
        return prepared(captured, self._backend) if self._needs_graph else captured

    def compile(self, program: Stages) -> Executable:
        if self._backend.compiler and (program.captured or not self._needs_graph):
            if self._backend.fallback:
                return compiler_with_fallback(program, self._backend)
            module = program.module("stablehlo", Form(self._backend.keeps))
            return ModuleExecutable(module, self._backend, program.pipeline.observe)
        if program.captured is None:
            cause = f"the backend {self} needs the FX graph, which a program read from IR does not have"
            raise BridgeError(cause, fix="compile it from its Python source")
        if program.pipeline.user_passes:
            raise BridgeError(f"the backend {self} runs no MLIR passes", fix="leave out passes=")
        if self._backend.fallback:
            return table_with_fallback(program, self._backend)
        return TableExecutable(program.captured, self._backend)


resolve_target.register(Backend, BackendTarget)
