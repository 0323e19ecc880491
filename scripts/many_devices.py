"""The figures of docs/many-devices.md. Times are CPU seconds of the whole process."""

import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import torch

import bridge
from dialects import quantum as qu
from dialects.quantum.simulators.statevector.stablehlo import blocks
from scripts.scaling import Tensor, layer, looped

QUBITS = 20


def unrolled(theta: Tensor) -> Tensor:
    q = qu.alloc(QUBITS)
    for i in range(len(theta)):
        q = layer(q, theta[i], QUBITS)
    return qu.expval_z(q, [0])


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def compile_times() -> None:
    for gates in (2_000, 20_000):
        exported = bridge.export(unrolled, (torch.ones(gates // (4 * QUBITS), 3 * QUBITS),))
        exported.mlir("optimized")
        _, lowering = timed(exported.mlir, "stablehlo")
        _, xla = timed(exported.compile, "xla")
        print(f"{gates} gates: lowering {lowering:.1f} s, XLA {xla:.1f} s")


def run_time(name: str) -> None:
    theta = torch.rand(5, 3 * QUBITS, dtype=torch.float64, requires_grad=True)
    compiled = bridge.compile(unrolled, target="xla")
    compiled(theta).backward()
    value, forward = timed(compiled, theta)
    print(f"400 gates, {name}: forward {forward:.2f} s, backward {timed(value.backward)[1]:.2f} s")


def memory(qubits: int = 24) -> None:
    exported = bridge.export(looped, (torch.ones(2, 3 * qubits),))
    derivative = exported.differentiate()
    for count in (1, 4, 16):
        mesh, states = bridge.Mesh(jax.devices()[:count], split="state"), []
        for program in (exported, derivative.backward):
            used = program.compile(mesh).executable.partitioned.memory_analysis()
            total = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
            states.append(total / (16 << qubits))
        print(f"{count} devices: each holds {states[0]:.2f} states forward, {states[1]:.2f} backward")


def main() -> None:
    os.environ["HLO_BRIDGE_CACHE_BYTES"] = "0"
    jax.config.update("jax_num_cpu_devices", 16)
    memory()
    run_time("fused")
    with mock.patch.object(blocks, "blocks_of", return_value=[]):
        run_time("step by step")
    compile_times()


if __name__ == "__main__":
    main()
