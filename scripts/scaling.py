"""How compile time and memory grow: the figures under "Scaling" in docs/benchmarks.md."""

import gc
import os
import resource
from collections.abc import Callable

import psutil
import torch

import bridge
from bridge.support.timing import timing
from dialects import quantum as qu

Tensor = torch.Tensor
MIB = 1 << 20


def layer(q: Tensor, theta: Tensor, qubits: int) -> Tensor:
    for wire in range(qubits):
        q = qu.rz(qu.ry(qu.rx(q, theta[3 * wire], wire), theta[3 * wire + 1], wire), theta[3 * wire + 2], wire)
    for wire in range(qubits):
        q = qu.cnot(q, wire, (wire + 1) % qubits)
    return q


def unrolled(theta: Tensor) -> Tensor:
    q = qu.alloc(10)
    for i in range(len(theta)):
        q = layer(q, theta[i], 10)
    return qu.expval_z(q)


def looped(theta: Tensor) -> Tensor:
    qubits = theta.shape[1] // 3
    return qu.expval_z(bridge.for_loop(len(theta), lambda i, q: layer(q, theta[i], qubits), qu.alloc(qubits)))


def compile_time(name: str, circuit: Callable[[Tensor], Tensor], layers: int) -> None:
    with timing() as clock:
        bridge.export(circuit, (torch.ones(layers, 30),)).compile()
    capture = clock.seconds.pop("capture")
    print(f"{name}, {40 * layers} gates: capture {capture:.1f} s, the other stages {sum(clock.seconds.values()):.1f} s")


def growth(name: str, work: Callable[[int], object], count: int) -> None:
    sizes = []
    for numbers in (range(-count // 4, 0), range(count)):
        for number in numbers:
            work(number)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    print(f"memory after {count} more {name}: {(sizes[1] - sizes[0]) / MIB:+.1f} MiB")


def main() -> None:
    os.environ["HLO_BRIDGE_CACHE_BYTES"] = "0"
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
    for name, circuit in (("a loop", looped), ("unrolled", unrolled)):
        for layers in (50, 500):
            compile_time(name, circuit, layers)


if __name__ == "__main__":
    main()
