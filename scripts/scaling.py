"""How compile time and memory grow: the figures under "Scaling" in docs/benchmarks.md."""

import gc
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import bridge
from dialects import quantum as qu

Tensor = torch.Tensor
MIB = 1 << 20


def layer(q: Tensor, theta: Tensor, qubits: int) -> Tensor:
    for wire in range(qubits):
        q = qu.rz(qu.ry(qu.rx(q, theta[3 * wire], wire), theta[3 * wire + 1], wire), theta[3 * wire + 2], wire)
    for wire in range(qubits):
        q = qu.cnot(q, wire, (wire + 1) % qubits)
    return q


def layers_on(q: Tensor, theta: Tensor) -> Tensor:
    for i in range(len(theta)):
        q = layer(q, theta[i], 10)
    return q


def unrolled(theta: Tensor) -> Tensor:
    return qu.expval_z(layers_on(qu.alloc(10), theta))


def batched(theta: Tensor) -> Tensor:
    return qu.expval_z(layers_on(qu.alloc(10, batch=4), theta[..., None] * torch.arange(4)))


def modified(theta: Tensor) -> Tensor:
    return qu.expval_z(qu.ctrl(qu.adjoint(layers_on), [10])(qu.alloc(11), theta))


def in_a_loop(theta: Tensor) -> Tensor:
    return qu.expval_z(bridge.for_loop(2, lambda _, q: layers_on(q, theta), qu.alloc(10)))


def looped(theta: Tensor) -> Tensor:
    qubits = theta.shape[1] // 3
    return qu.expval_z(bridge.for_loop(len(theta), lambda i, q: layer(q, theta[i], qubits), qu.alloc(qubits)))


def first_result(circuit: Callable[[Tensor], Tensor], layers: int, gradient: bool) -> None:
    theta = torch.rand(layers, 30, requires_grad=gradient)
    result = bridge.compile(circuit)(theta)
    if gradient:
        result.sum().backward()


def cost_of_a_gate(circuit: Callable[[Tensor], Tensor], gates: int, gradient: bool) -> str:
    """The time to the first result and the growth of the peak memory, for each gate. Run it in a new process."""
    first_result(circuit, 2, gradient)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    first_result(circuit, gates // 40, gradient)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{seconds / gates * 1e6:.0f} µs, {(peak - before) / gates / 1024:.1f} KiB"


def growth(name: str, work: Callable[[int], object], count: int) -> None:
    sizes = []
    for numbers in (range(-count // 4, 0), range(count)):
        for number in numbers:
            work(number)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    print(f"memory after {count} more {name}: {(sizes[1] - sizes[0]) / MIB:+.1f} MiB")


CIRCUITS = {
    "unrolled": (unrolled, False),
    "with a gradient": (unrolled, True),
    "a batch of 4": (batched, False),
    "under `adjoint` and `ctrl`": (modified, False),
    "the body of a loop": (in_a_loop, False),
}


def main() -> None:
    os.environ["HLO_BRIDGE_CACHE_BYTES"] = "0"
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, (circuit, gradient) in CIRCUITS.items():
            costs = (pool.submit(cost_of_a_gate, circuit, gates, gradient) for gates in (2000, 20_000, 200_000))
            print(f"| {name} | {' | '.join(cost.result() for cost in costs)} |", flush=True)
    small, theta = bridge.compile(looped), torch.ones(2, 6)
    growth("calls", lambda _: small(theta), 100_000)
    growth(
        "compiles", lambda k: bridge.compile(lambda x: qu.expval(qu.rx(qu.alloc(2), x * k, 0), "ZI"))(theta[0, 0]), 200
    )
    large = bridge.export(looped, (torch.ones(1, 84),)).compile()
    before = psutil.Process().memory_info().rss
    large(torch.ones(1, 84))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"28 qubits: a peak of {peak / (16 << 28):.3f} states")


if __name__ == "__main__":
    main()
