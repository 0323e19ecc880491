"""StableHLO alone, compiled for JAX's own devices and callable on flat tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec
from torch_mlir import ir

from bridge.adapters.jax import XlaError, require_own_threads
from bridge.adapters.jax_mesh import compile_partitioned
from bridge.adapters.torch_deferred import Deferred
from bridge.capture.adopt import require_dense_cpu
from bridge.errors import BridgeError, summary, warn
from bridge.ir.dtypes import numpy_dtype
from bridge.ir.walk import main_function, walk
from bridge.ops.splitting import SPLIT
from bridge.ops.verifier import tensor_of
from bridge.runtime.exchange import exchanging_with, to_jax, to_torch
from bridge.runtime.executable import Executable, Signature, portable_artifact
from bridge.runtime.memory import require_memory
from bridge.runtime.mesh import Mesh
from bridge.support.timing import stage

_AXIS = "devices"
_CPU = torch.device("cpu")


def _warn_unsplit(reason: str) -> None:
    warn(f"{reason}, so every device does all the work")


class MeshExecutable(Executable):
    """Results from the position `saves_from` on are for a backward program, and stay on the devices as they are."""

    def __init__(self, module: ir.Operation, mesh: Mesh, saves_from: int | None = None) -> None:
        require_own_threads()
        super().__init__(Signature.of(module))
        if any(op.name == "stablehlo.custom_call" for op in walk(module)):
            raise BridgeError("only StableHLO alone runs on JAX's devices", fix="leave out allow_custom_calls")
        self._mesh = jax.sharding.Mesh(np.array(mesh.devices), (_AXIS,))
        self._takes_cuda = mesh.devices[0].platform == "gpu"
        kind = main_function(module).attributes["function_type"].value
        inputs, results = ([tensor_of(each) for each in types] for types in (kind.inputs, kind.results))
        self._dtypes = [dtype for _, dtype in results]
        self._saved = range(
            len(results) if saves_from is None else saves_from, len(results) - self.signature.has_status
        )
        shardings = self._for_state(module, len(inputs)) if mesh.splits_state else self._for_batch(len(inputs))
        arguments = [
            jax.ShapeDtypeStruct(shape, numpy_dtype(dtype), sharding=sharding)
            for (shape, dtype), sharding in zip(inputs, shardings, strict=True)
        ]
        returned = [jax.ShapeDtypeStruct(shape, numpy_dtype(dtype)) for shape, dtype in results]
        try:
            with stage("XLA"):
                self.partitioned = compile_partitioned(
                    portable_artifact(module), SPLIT, self._mesh, arguments, returned
                )
                """As JAX has it, with `memory_analysis()` and `as_text()`."""
        except (XlaError, ValueError) as error:
            raise BridgeError(f"XLA cannot compile the program: {summary(error)}") from None
        self._shardings = self.partitioned.input_shardings[0]
        memory: Any = self.partitioned.memory_analysis()
        self.bytes_needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
        """On each device, for results and intermediate values, by XLA's own account."""
        if mesh.devices[0].platform == "cpu":
            total = self.bytes_needed * len(self._mesh.local_devices)
            require_memory(total, "the program", "use smaller tensors, or the devices of more machines")

    def _for_state(self, module: ir.Operation, count: int) -> list[Any]:
        if not any(SPLIT in op.attributes for op in walk(module)):
            _warn_unsplit("the program has no state that is large enough to split")
        return [None] * count

    def _for_batch(self, count: int) -> list[Any]:
        devices = self._mesh.size
        inputs = {k: p.shape[0] for k, p in enumerate(self.parameters) if p.shape and not p.is_weight}
        split = {k for k, rows in inputs.items() if devices > 1 and rows and rows % devices == 0}
        if devices > 1 and inputs and not split:
            _warn_unsplit(f"no input's first size is a multiple of {devices}")
        return [
            NamedSharding(self._mesh, PartitionSpec(_AXIS) if k in split else PartitionSpec()) for k in range(count)
        ]

    def accept(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            if not (self._takes_cuda and torch.is_tensor(tensor) and tensor.is_cuda and tensor.layout is torch.strided):
                require_dense_cpu(parameter.name, tensor)
            parameter.check_type(tensor)
        return tensors

    def execute(self, inputs: Sequence[torch.Tensor], seed: torch.Tensor | None) -> list[Any]:
        require_own_threads()
        gpus = {tensor.device for tensor in inputs if tensor.is_cuda}
        if len(gpus) > 1:
            raise BridgeError("the inputs and weights are on more than one GPU", fix="move them to one with .to()")
        if gpus and torch.is_autocast_enabled("cuda"):
            raise BridgeError("a compiled program does not follow CUDA's autocast", fix="convert dtypes with .to()")
        home = gpus.pop() if gpus else _CPU  # The results go to the GPU that has some of the inputs.
        try:
            with exchanging_with(home):
                # XLA reads the inputs where they lie, so it must be done before the caller can change them.
                arrays = jax.block_until_ready(self.partitioned(*map(to_jax, inputs, self._shardings)))
            return [self._result(position, array, home) for position, array in enumerate(arrays)]
        except XlaError as error:
            raise BridgeError(f"XLA failed while running the program: {summary(error)}") from None

    def _result(self, position: int, array: jax.Array, home: torch.device) -> torch.Tensor:
        dtype = self._dtypes[position]

        def fetch(array: jax.Array) -> torch.Tensor:
            with exchanging_with(home):
                return to_torch(array, dtype, home, self._mesh)

        return Deferred.of(array, dtype, home, fetch) if position in self._saved else fetch(array)
