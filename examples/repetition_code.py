"""Keep a qubit safe from bit flips: three data qubits, two parity measurements, and a correction that they choose."""

import torch
from tqdm import tqdm

import bridge
from dialects import quantum as qu

ANGLE, ROUNDS, SHOTS, ANCILLA = 0.8, 5, 4000, 3


def parity(q: torch.Tensor, a: int, b: int) -> tuple[torch.Tensor, torch.Tensor]:
    return qu.measure(qu.cnot(qu.cnot(q, a, ANCILLA), b, ANCILLA), ANCILLA, reset=True)


def survives(chance: torch.Tensor, rounds: torch.Tensor) -> torch.Tensor:
    q = qu.cnot(qu.cnot(qu.ry(qu.alloc(4), ANGLE, 0), 0, 1), 0, 2)
    for _ in range(rounds):
        for wire in range(3):
            if torch.rand(()) < chance:
                q = qu.x(q, wire)
        q, left = parity(q, 0, 1)
        q, right = parity(q, 1, 2)
        if left or right:
            q = qu.x(q, 1 if left and right else 0 if left else 2)
    return qu.expval(q, "ZIII") > 0


def flipped_after_all_rounds(chance: float) -> float:
    return (1 - (1 - 2 * chance) ** ROUNDS) / 2


def main() -> list[tuple[float, float, float]]:
    torch.manual_seed(0)
    experiment = bridge.compile(qu.shots(survives, SHOTS))
    rows = []
    for p in tqdm([0.01, 0.02, 0.05, 0.1, 0.2], desc="error rates"):
        survived = experiment(torch.tensor(p), torch.tensor(ROUNDS))
        rows.append((p, 1 - survived.float().mean().item(), flipped_after_all_rounds(3 * p**2 - 2 * p**3)))
    print("flip chance  bare qubit  with the code  expected")
    for p, measured, expected in rows:
        print(f"{p:11.2f}  {flipped_after_all_rounds(p):10.4f}  {measured:13.4f}  {expected:8.4f}")
    return rows


if __name__ == "__main__":
    main()
