"""Iterative phase estimation: one ancilla reads a phase bit by bit, each round corrected by the bits before it."""

import math

import torch
from tqdm import tqdm

import bridge
from dialects import quantum as qu

BITS, ANCILLA, TARGET = 10, 0, 1


def estimate(phase: torch.Tensor) -> torch.Tensor:
    """`phase` is in turns. The least significant bit comes first."""

    def one_bit(i: torch.Tensor, carry: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        q, known = carry
        q = qu.cphase(qu.h(q, ANCILLA), 2 * math.pi * phase * 2 ** (BITS - 1 - i), ANCILLA, TARGET)
        q = qu.h(qu.phase(q, -math.pi * known, ANCILLA), ANCILLA)
        q, bit = qu.measure(q, ANCILLA, reset=True)
        return q, (known + bit) / 2

    return bridge.for_loop(BITS, one_bit, (qu.x(qu.alloc(2), TARGET), torch.zeros_like(phase)))[1]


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
