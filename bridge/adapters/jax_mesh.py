"""Compiling for several of JAX's devices at once, through jaxlib's private modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import _jax, xla_client

from bridge.adapters.jax import buffer_maker


class PartitionedProgram:
    """Portable StableHLO with `mhlo.sharding` on its arguments, whose results every device holds whole."""

    def __init__(self, artifact: bytes, devices: Sequence[Any]) -> None:
        options = xla_client.CompileOptions()
        build = options.executable_build_options
        build.num_replicas, build.num_partitions, build.use_spmd_partitioning = 1, len(devices), len(devices) > 1
        build.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id for device in devices]]))
        self._loaded = devices[0].client.compile_and_load(artifact, xla_client.DeviceList(tuple(devices)), options)

    def bytes_needed(self) -> int:
        """On each device, by XLA's own analysis."""
        statistics = self._loaded.get_compiled_memory_stats()
        return statistics.temp_size_in_bytes + statistics.output_size_in_bytes

    def __call__(self, buffers: Sequence[Any]) -> list[Any]:
        """The results on the host, as DLPack capsules."""
        results = self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays()
        arrays = [np.array(shards[0]) for shards in results]
        return [_jax.buffer_to_dlpack_managed_tensor(buffer_maker(x.shape, x.dtype)(x)) for x in arrays]


def distributor(devices: Sequence[Any], *, is_split: bool) -> Callable[[np.ndarray], Any]:
    """A function that gives each device of this process its rows of an array, or all of it."""
    rows = jax.sharding.PartitionSpec("batch") if is_split else jax.sharding.PartitionSpec()
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(np.array(devices), ("batch",)), rows)

    def distribute(array: np.ndarray) -> Any:
        with jax.enable_x64(True):
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return distribute
