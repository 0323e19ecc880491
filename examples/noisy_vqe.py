"""VQE for H2 on a noisy register, and zero-noise extrapolation of its energy."""

import json
from pathlib import Path

import torch

import bridge
from dialects import quantum as qu

H2 = json.loads((Path(__file__).parent / "data" / "h2.json").read_text())
NOISE = qu.noise_model({"cnot": lambda q, a, b: qu.depolarize2(q, 0.01, a, b)})


def ansatz(q: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    """cos(angle / 2) |1100⟩ + sin(angle / 2) |0011⟩."""
    q = qu.cnot(qu.ry(qu.basis_state(q, "1100"), angle, 2), 2, 3)
    return qu.cnot(qu.cnot(q, 2, 0), 3, 1)


def energy(angle: torch.Tensor, scale: int = 1) -> torch.Tensor:
    return qu.expval(qu.fold(ansatz, scale)(qu.alloc(4, mixed=True), angle), H2["terms"])


def main() -> dict[str, float]:
    noisy = bridge.compile(energy, passes=[NOISE])
    angle = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([angle], lr=0.8)
    for _ in range(30):
        optimizer.zero_grad()
        noisy(angle).backward()
        optimizer.step()

    energies = {f"noise × {scale}": noisy(angle.detach(), scale) for scale in (5, 3, 1)}
    energies["extrapolated"] = qu.zne(lambda scale: energies[f"noise × {scale}"])
    errors = {name: value.item() - H2["ground_energy"] for name, value in energies.items()}
    print("              energy, Ha  error, mHa")
    for name, value in energies.items():
        print(f"{name:12}  {value:10.6f}  {1000 * errors[name]:10.3f}")
    return errors


if __name__ == "__main__":
    raise SystemExit(abs(main()["extrapolated"]) > 1.6e-3)  # Chemical accuracy.
