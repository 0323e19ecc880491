"""Running StableHLO on JAX's own devices, with the batch split over them by XLA's SPMD partitioner."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from torch_mlir import ir

from bridge.adapters.jax import XlaError
from bridge.adapters.jax_mesh import PartitionedProgram, distributor
from bridge.errors import BridgeError, BridgeWarning, summary, user_line
from bridge.ir.walk import main_function, walk
from bridge.lowering import signature
from bridge.runtime.executable import Executable, parameters_of, portable_artifact

_SHARDING, _WHOLE = "mhlo.sharding", "{replicated}"


class Mesh:
    """A target: these JAX devices, or else all of them, each with its share of the inputs' first dimension."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        given = jax.devices() if devices is None else devices
        is_valid = isinstance(given, list | tuple) and all(isinstance(device, jax.Device) for device in given)
        if not is_valid or len({device.platform for device in given}) != 1 or len(set(given)) != len(given):
            raise BridgeError("a mesh takes distinct JAX devices of one kind", fix="pass some of jax.devices()")
        if all(device.process_index != jax.process_index() for device in given):
            raise BridgeError("the mesh has no device of this process", fix="include one of jax.local_devices()")
        self.devices = tuple(given)

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self


def mesh_of(target: object) -> Mesh | None:
    if target != "cuda":
        return target if isinstance(target, Mesh) else None
    try:
        return Mesh(jax.local_devices(backend="cuda")[:1])
    except RuntimeError:
        fix = "install the extra hlo-bridge[cuda] on a machine with an NVIDIA GPU, or use the cpu target"
        raise BridgeError("the cuda target needs a GPU, and JAX finds none", fix=fix) from None


class MeshExecutable(Executable):
    def __init__(self, module: ir.Operation, mesh: Mesh) -> None:
        self._devices, count = mesh.devices, len(mesh.devices)
        parameters = parameters_of(module)
        inputs = {k: p.shape[0] for k, p in enumerate(parameters) if p.shape and not p.is_weight}
        self.split = [k for k, rows in inputs.items() if count > 1 and rows and rows % count == 0]
        """The positions of the arguments that are split."""
        if count > 1 and inputs and not self.split:
            message = f"no input's first size is a multiple of {count}, so every device does all the work"
            warnings.warn_explicit(message, BridgeWarning, *(user_line() or (__file__, 0)))
        super().__init__(module)

    def _lender(self, position: int, shape: Sequence[Any], dtype: Any) -> Callable[..., Any]:
        return distributor(self._devices, is_split=position in self.split)

    def _compiled(self, module: ir.Operation) -> PartitionedProgram:
        if any(op.name == "stablehlo.custom_call" for op in walk(module)):
            raise BridgeError("only StableHLO alone runs on JAX's devices", fix="leave out allow_custom_calls")
        module = module.clone(ip=False).operation
        main, count = main_function(module), len(self._devices)
        arguments, results = signature.roles(main)
        for roles in (*arguments, *results):
            roles[_SHARDING] = _WHOLE
        for position in self.split:
            tiles = [count] + [1] * (len(self.parameters[position].shape) - 1)
            arguments[position][_SHARDING] = f"{{devices=[{','.join(map(str, tiles))}]<=[{count}]}}"
        if count > 1:
            signature.declare(main, arguments, results)
        try:
            return PartitionedProgram(portable_artifact(module), self._devices)
        except (XlaError, ValueError) as error:
            raise BridgeError(f"XLA cannot compile the program: {summary(error)}") from None
