"""Iterative phase estimation: one ancilla reads a phase bit by bit, each round corrected by the bits before it."""

import math

import torch
from tqdm import tqdm

import bridge
from dialects import quantum as qu

BITS, ANCILLA, TARGET = 10, 0, 1


def estimate(phase: torch.Tensor) -> torch.Tensor:
    """`phase` is in turns. The least significant bit comes first."""
    q, known = qu.x(qu.alloc(2), TARGET), torch.zeros_like(phase)
    for power in reversed(range(BITS)):
        q = qu.cphase(qu.h(q, ANCILLA), 2 * math.pi * phase * 2**power, ANCILLA, TARGET)
        q = qu.h(qu.phase(q, -math.pi * known, ANCILLA), ANCILLA)
        q, bit = qu.measure(q, ANCILLA, reset=True)
        known = (known + bit) / 2
    return known


def main() -> list[tuple[float, float]]:
    torch.manual_seed(0)
    estimates = bridge.compile(qu.shots(estimate, 200))
    phases = tqdm([0.125, 0.3, 1 / 3, 693 / 1024, 0.9], desc="phases")
    rows = [(phase, estimates(torch.tensor(phase, dtype=torch.float64)).mode().values.item()) for phase in phases]
    print("   phase  most frequent estimate")
    for phase, found in rows:
        print(f"{phase:8.6f}  {found:22.6f}")
    return rows


if __name__ == "__main__":
    main()
