"""The targets that run on JAX's own devices: a `Mesh`, and `cuda`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_mlir import ir

from bridge.errors import BridgeError
from bridge.lowering.rules.collectives import refuse_replicas
from bridge.lowering.stages import Stages
from bridge.runtime.executable import Executable
from bridge.runtime.mesh import Mesh
from bridge.runtime.refinement import refined
from bridge.support.lazy import LazyModule
from bridge.targets.protocol import Shapes, Target, named_targets, resolve_target

if TYPE_CHECKING:
    import jax

    from bridge.runtime import mesh_executable
else:
    jax = LazyModule("jax")
    mesh_executable = LazyModule("bridge.runtime.mesh_executable")


class MeshTarget(Target):
    """StableHLO alone, partitioned over the devices of `mesh`."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def _lowered(self, program: Stages) -> ir.Operation:
        refuse_replicas(program.module("optimized"))
        if self._mesh.splits_state:
            return program.pipeline.lowered(self._mesh.announced_in(program.module("optimized")), native=False)
        return program.module("stablehlo")

    def compile(self, program: Stages) -> Executable:
        return mesh_executable.MeshExecutable(self._lowered(program), self._mesh, program.saves_from)

    def compile_for(self, program: Stages, shapes: Shapes) -> Executable:
        return mesh_executable.MeshExecutable(refined(self._lowered(program), shapes), self._mesh)


def _first_gpu() -> Mesh:
    try:
        return Mesh(jax.local_devices(backend="cuda")[:1])
    except RuntimeError:
        fix = 'use the cpu target, or on a machine with an NVIDIA GPU install the extra: pip install ".[cuda]"'
        raise BridgeError("the cuda target needs a GPU, and JAX finds none", fix=fix) from None


named_targets.update(cuda=_first_gpu)
resolve_target.register(Mesh, MeshTarget)
