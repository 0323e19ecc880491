"""Time a Hessian-vector product beside a gradient, and count the states that each needs: `make second-order`."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable
from typing import Any

import torch

import bridge
from dialects import quantum as qu

SIZES = [(10, 4), (18, 4), (18, 16)]


def energy(theta: torch.Tensor) -> torch.Tensor:
    q = qu.alloc(qubits := theta.shape[1])
    for layer in theta:
        for wire, (first, second) in enumerate(layer):
            q = qu.rz(qu.ry(q, first, wire), second, wire)
        for wire in range(qubits - 1):
            q = qu.cnot(q, wire, wire + 1)
    return qu.expval_z(q).sum()


def product(theta: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    return torch.func.jvp(torch.func.grad(energy), (theta,), (direction,))[1]


def measure(function: Callable[..., Any], *inputs: torch.Tensor) -> tuple[float, float]:
    """The milliseconds of the quickest of 9 calls, and XLA's memory in states."""
    program = bridge.export(function, inputs).compile()
    seconds = min(timeit.repeat(functools.partial(program, *inputs), number=1, repeat=9))
    return 1e3 * seconds, program.executable.program.bytes_needed() / (16 << inputs[0].shape[1])


def main() -> None:
    print("| qubits | angles | gradient | product | ratio | states |\n|--:|--:|--:|--:|--:|--:|")
    for qubits, layers in SIZES:
        theta, direction = torch.rand(2, layers, qubits, 2, dtype=torch.float64)
        (first, few), (second, many) = measure(torch.func.grad(energy), theta), measure(product, theta, direction)
        times = f"{first:.3g} ms | {second:.3g} ms | {second / first:.1f}"
        print(f"| {qubits} | {theta.numel()} | {times} | {few:.0f} and {many:.0f} |")


if __name__ == "__main__":
    main()
