"""The targets that run on our own XLA client: `cpu`, `xla`, and `cpu` after a dialect's own lowering."""

from __future__ import annotations

from torch_mlir import ir

from bridge.ir.passes import Pass, run_passes
from bridge.ir.walk import walk
from bridge.lowering import routes
from bridge.lowering.custom_ops import lower_custom_ops_native
from bridge.lowering.rules.collectives import refuse_replicas
from bridge.lowering.stages import Stages
from bridge.ops.dialects import dialects_of
from bridge.ops.methods import requesting
from bridge.runtime.executable import Executable
from bridge.runtime.mailbox import CpuExecutable
from bridge.runtime.refinement import refined
from bridge.targets.protocol import Shapes, Target, named_targets, resolve_target


def require_runnable(optimized: ir.Operation, *, is_native: bool = True) -> None:
    """Raise `BridgeError` if a module needs replicas, or one of its dialects finds that this machine cannot run it."""
    refuse_replicas(optimized)
    for dialect in dialects_of(optimized):
        if dialect.check_runnable:
            with requesting(is_native=is_native):
                dialect.check_runnable(optimized)


class XlaTarget(Target):
    """`xla`: StableHLO alone, on XLA's CPU client."""

    lowered = "stablehlo"

    def compile(self, program: Stages) -> Executable:
        require_runnable(program.module("optimized"), is_native=self.lowered == "runtime")
        return CpuExecutable(program.module(self.lowered))

    def compile_for(self, program: Stages, shapes: Shapes) -> Executable:
        refuse_replicas(program.module("optimized"))
        return CpuExecutable(refined(program.module("stablehlo"), shapes))  # Kernels are built for fixed sizes.


class CpuTarget(XlaTarget):
    """`cpu`: the same, with native kernels and calls back to PyTorch."""

    lowered = "runtime"
    takes_packed_runs = compiles_on_demand = True
    stages = ("hybrid", "optimized", "runtime", "kernels")


class DialectTarget(Target):
    """An `ext.Target`, such as a quantum device: it lowers its dialect's ops, and the rest runs as on `cpu`."""

    stages = CpuTarget.stages

    def __init__(self, lowering: routes.Target) -> None:
        self._lowering = lowering

    def __str__(self) -> str:
        return str(self._lowering)

    def compile(self, program: Stages) -> Executable:
        refuse_replicas(optimized := program.module("optimized"))
        module, own = optimized.clone(ip=False).operation, Pass(type(self._lowering).__name__, self._lowering.lower)
        run_passes(module, [lower_custom_ops_native, own], program.pipeline.observe)  # Rules may use the dialect's ops.
        executable = CpuExecutable(program.pipeline.lowered(module, native=True))
        # The calls back that the target made are its way to run, and nothing to warn of.
        executable.callbacks = sorted({op.name for op in walk(optimized)}.intersection(executable.callbacks))
        return executable


named_targets.update(cpu=CpuTarget, xla=XlaTarget)
resolve_target.register(routes.Target, DialectTarget)
