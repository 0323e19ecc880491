"""The ground energies of H2 and LiH, by a variational circuit of single and double excitations."""

import itertools
import json
from pathlib import Path

import torch
from tqdm import trange

import bridge
from dialects import quantum as qu


def excitations(qubits: int, electrons: int) -> list[tuple[int, ...]]:
    """Moves of two electrons, then of one, that keep the spin. Even wires have spin up."""
    full, empty = range(electrons), range(electrons, qubits)
    return [
        (*old, *new)
        for count in (2, 1)
        for old, new in itertools.product(itertools.combinations(full, count), itertools.combinations(empty, count))
        if sum(wire % 2 for wire in old) == sum(wire % 2 for wire in new)
    ]


def excite(q: torch.Tensor, angle: torch.Tensor, wires: tuple[int, ...]) -> torch.Tensor:
    """Rotate between the state with the first half of `wires` full and the one with the second half full."""
    first, *others = wires

    def align(q: torch.Tensor) -> torch.Tensor:
        # Afterwards the two states differ on the first wire alone, and have 1 on all the others.
        for place, wire in enumerate(others, 1):
            q = qu.cnot(q, first, wire)
            q = qu.x(q, wire) if place < len(wires) // 2 else q
        return q

    return qu.adjoint(align)(qu.ctrl(qu.ry, others)(align(q), angle, first))


def solve(name: str, steps: int) -> tuple[float, float]:
    molecule = json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())
    moves = excitations(molecule["qubits"], molecule["electrons"])

    @bridge.compile
    def energy(angles: torch.Tensor) -> torch.Tensor:
        q = qu.alloc(molecule["qubits"])
        for wire in range(molecule["electrons"]):
            q = qu.x(q, wire)
        for angle, wires in zip(angles, moves, strict=True):
            q = excite(q, angle, wires)
        return qu.expval(q, molecule["terms"])

    angles = torch.zeros(len(moves), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([angles], max_iter=5, line_search_fn="strong_wolfe", tolerance_change=1e-13)

    def evaluate() -> torch.Tensor:
        optimizer.zero_grad()
        value = energy(angles)
        value.backward()
        return value

    for _ in trange(steps, desc=name):
        optimizer.step(evaluate)
    return evaluate().item(), molecule["ground_energy"]


def main() -> dict[str, float]:
    results = {name: solve(name, steps=10) for name in ("h2", "lih")}
    print(f"{'molecule':10}{'VQE (Ha)':>16}{'exact (Ha)':>16}{'error':>10}")
    for name, (found, exact) in results.items():
        print(f"{name:10}{found:16.9f}{exact:16.9f}{found - exact:10.1e}")
    return {name: found - exact for name, (found, exact) in results.items()}


if __name__ == "__main__":
    main()
