"""Entanglement grows in an Ising chain after a quench: Trotter steps, against the matrix exponential."""

import functools

import torch

import bridge
from dialects import quantum as qu

QUBITS, STEPS = 6, 40
ISING = qu.observable({f"Z{k} Z{k + 1}": -1.0 for k in range(QUBITS - 1)} | {f"X{k}": -1.0 for k in range(QUBITS)})
PAULIS = {"I": [[1, 0], [0, 1]], "X": [[0, 1], [1, 0]], "Z": [[1, 0], [0, -1]]}


@bridge.compile
def entropies(times: torch.Tensor) -> torch.Tensor:
    """Of half the chain. Each time is one copy in a batch."""
    q = qu.trotter(qu.alloc(QUBITS, batch=len(times)), ISING, times, STEPS, order=2)
    return qu.entropy(q, range(QUBITS // 2))


def exact_entropies(times: torch.Tensor) -> torch.Tensor:
    matrix = sum(
        c * functools.reduce(torch.kron, [torch.tensor(PAULIS[x]).double() for x in word]) for word, c in ISING
    )
    states = torch.linalg.matrix_exp(-1j * times[:, None, None] * matrix)[..., 0]
    return torch.special.entr(torch.linalg.svdvals(states.view(len(times), 2 ** (QUBITS // 2), -1)) ** 2).sum(1)


def main() -> float:
    times = torch.linspace(0, 2, 9, dtype=torch.float64)
    found, exact = entropies(times), exact_entropies(times)
    print("time  Trotter    exact")
    for time, value, reference in zip(times, found, exact, strict=True):
        print(f"{time:4.2f}  {value:7.4f}  {reference:7.4f}  {'█' * int(30 * value)}")
    return (found - exact).abs().max().item()


if __name__ == "__main__":
    raise SystemExit(main() > 5e-3)  # A second-order formula errs by about the square of its step, 0.05.
